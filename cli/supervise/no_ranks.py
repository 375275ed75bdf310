"""Says why a command has no rank to trace, and what to use instead."""

import contextlib
import os
import re
import select
import time
from collections.abc import Callable

from rankwatch.cli.supervise import processes
from rankwatch.cli.supervise.traces import OwnTraces, Run

PATIENCE_S = 180.0
_EAGER_S = 10.0
_PYTHON = re.compile(r"python[\d.]*")
_ISOLATING_FLAG = re.compile(r"-[bBdOPqsuvx]*[IES][A-Za-z]*")
_NCCL_LOG = "set NCCL_DEBUG=INFO and give NCCL's log to `rankwatch watch` (docs/sources/logs.md)"
# The first that was seen is told.
_REASONS = {
    "jax": f"It uses JAX, and the capture traces only torch.distributed. Instead, {_NCCL_LOG}.",
    "isolated": (
        "Its Python runs with -I, -E or -S, and so does not load the capture from PYTHONPATH. "
        "Remove that flag."
    ),
    "path": (
        "Its Python was started without the PYTHONPATH or RANKWATCH_TRACE_DIR that load the "
        "capture. Extend PYTHONPATH where you now replace it, and pass both variables on."
    ),
    "torch": (
        "It uses PyTorch, but has not called torch.distributed.init_process_group. A single "
        "process has no peers to compare: start a distributed job with torchrun."
    ),
    "unknown": (
        "A rank is a Python process that keeps PYTHONPATH and calls "
        "torch.distributed.init_process_group. Pass PYTHONPATH and RANKWATCH_TRACE_DIR into any "
        f"container or ssh. For JAX and other frameworks, {_NCCL_LOG}."
    ),
}


def await_rank(run: Run, traces: OwnTraces, has_ended: Callable[[float], bool]) -> bool:
    """Waits for the command's first rank, and says once why there is none.

    `has_ended(seconds)` waits up to that long for the command's end. False if no rank came.
    """
    began = time.monotonic()
    seen = {"unknown"}
    told = not processes.is_first_task()
    ended = False
    while not traces.scan():
        age = time.monotonic() - began
        if not told and (ended or age >= PATIENCE_S):
            told = True
            what = "ended" if ended else f"has run for {PATIENCE_S / 60:g} minutes"
            reason = next(text for key, text in _REASONS.items() if key in seen)
            processes.say(f"the command {what} without any rank to trace. {reason}")
        if ended:
            return False
        seen.update(_sign(pid, run) for pid in traces.note_processes())
        ended = has_ended(0.2 if age < _EAGER_S else 1.0)
    return True


def explain_aside(run: Run) -> int:
    """For a command that is about to replace this process: leaves a process that awaits a rank.

    Returns a descriptor that closes on exec. Writing to it calls the process off.
    """
    pid = os.getpid()
    called_off, call_off = os.pipe()

    def work() -> int:
        ends = []
        with contextlib.suppress(OSError, AttributeError):  # Linux has this from 5.3.
            ends.append(os.pidfd_open(pid))

        def has_ended(seconds: float) -> bool:
            return bool(select.select(ends, [], [], seconds)[0]) or processes.parent_of(pid) is None

        if not os.read(called_off, 1):
            await_rank(run, OwnTraces(run, pid), has_ended)
        return 0

    # As an orphan it is never in the way of a command that waits for all its children.
    if (child := os.fork()) == 0:
        processes.live_aside("rankwatch-wait", lambda: os.fork() or work(), keep=[called_off])
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
        os.waitpid(child, 0)
    return call_off


def _sign(pid: int, run: Run) -> str:
    """The key in `_REASONS` that a process gives evidence for."""
    program, *arguments = processes.read(pid, "cmdline").split("\0")
    environ = processes.read(pid, "environ")
    if not _PYTHON.fullmatch(os.path.basename(program)) or not environ:
        return "unknown"
    libraries = processes.read(pid, "maps")
    if "/jaxlib/" in libraries:
        return "jax"
    for argument in arguments:
        if _ISOLATING_FLAG.fullmatch(argument):
            return "isolated"
        if not argument.startswith("-") or argument in ("-c", "-m"):
            break
    capture = run.env["PYTHONPATH"].split(os.pathsep)[0]
    if capture not in environ or "RANKWATCH_TRACE_DIR=" not in environ:
        return "path"
    return "torch" if "/libtorch" in libraries else "unknown"
