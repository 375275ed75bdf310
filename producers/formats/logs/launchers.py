"""How launchers and schedulers report that a process or a job has ended."""

import re
from collections.abc import Callable
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGKILL, SIGSEGV, SIGTERM, Signals
from typing import NamedTuple

SPAWN = "spawn"
_HOST = r"[\w.-]{1,253}"
_MAX_TASKS = 1024
_SIGNALS = {
    "Killed": SIGKILL,
    "Out Of Memory": SIGKILL,
    "Segmentation fault": SIGSEGV,
    "Aborted": SIGABRT,
    "Bus error": SIGBUS,
    "Illegal instruction": SIGILL,
    "Floating point exception": SIGFPE,
    "Terminated": SIGTERM,
    "Interrupt": SIGINT,
}
_SLURM_STOPS = {
    None: "Slurm cancelled it",
    "TIME LIMIT": "it reached Slurm's time limit",
    "PREEMPTION": "Slurm preempted it",
    "JOB REQUEUE": "Slurm requeued it",
}


class Ended(NamedTuple):
    """Processes have ended."""

    code: int
    """Negative for a signal."""
    ranks: tuple[int, ...] = ()
    tasks: tuple[int, ...] = ()
    """Slurm's numbers, which are ranks only where each task is one."""
    local_rank: int | None = None
    host: str | None = None
    error: str | None = None
    by_the_shell: bool = False
    """The process may be a launcher, which some frameworks kill once a rank has failed."""


class Signalled(NamedTuple):
    """A launcher is ending one of its workers, or with no pid all of them."""

    pid: int | None
    launcher: str = ""


class Stopped(NamedTuple):
    """The job was stopped from outside."""

    reason: str


class Failed(NamedTuple):
    """The launcher itself names a fault."""

    error: str
    host: str | None = None


class Launched(NamedTuple):
    """A launcher starts its workers."""


Report = Ended | Signalled | Stopped | Failed | Launched


def _tasks(found: re.Match[str]) -> Report:
    tasks: list[int] = []
    for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", found[2]):
        tasks += range(int(first), int(last or first) + 1)[: _MAX_TASKS - len(tasks)]
    code = int(found[4]) if found[4] else -_SIGNALS[found[3]]
    error = found[0] if found[3] == "Out Of Memory" else None
    return Ended(code, tasks=tuple(tasks), host=found[1], error=error)


def _worker_failed(found: re.Match[str]) -> Report:
    # torchrun reports here the worker that ended by itself, and never one that it has stopped.
    code = int(found[1])
    return Ended(code, local_rank=int(found[2]), error=found[0] if code == -SIGTERM else None)


def _slurm_cancelled(found: re.Match[str]) -> Report:
    if found[1] == "TASK FAILURE":
        return Signalled(None)
    # The host in this line is the one that wrote it, and not the one that failed.
    return Failed(found[0]) if found[1] == "NODE FAILURE" else Stopped(_SLURM_STOPS[found[1]])


def _spawned(found: re.Match[str]) -> Report:
    signal = Signals.__members__.get(found[2] or "")
    return Ended(-signal if signal else int(found[3] or 1), (int(found[1]),))


def _launcher_signalled(found: re.Match[str]) -> Report:
    number = found[1] or found[2]
    names = {str(signal.value): signal.name for signal in Signals}
    return Stopped(f"its launcher got {names.get(number, number)}")


_SHAPES: tuple[tuple[str, str, Callable[[re.Match[str]], Report]], ...] = (
    # torchrun. Its closing summary is read by torchrun.py.
    (
        "closing signal",
        r"(?:(\d{1,20}) \S{1,300}\] )?Sending process (\d{1,10}) closing signal",
        lambda m: Signalled(int(m[2]), m[1] or ""),
    ),
    (
        "failed (exitcode",
        r"failed \(exitcode: (-?\d{1,10})\) local_rank: (\d{1,6})",
        _worker_failed,
    ),
    (
        " signal",
        r"Received (?:Signals\.)?(\w{1,10}) death signal|SignalException: Process \d{1,10} got "
        r"signal: (\d{1,2})",
        _launcher_signalled,
    ),
    ("OMP_NUM_THREADS", r"Setting OMP_NUM_THREADS environment variable", lambda m: Launched()),
    ("will restart", r"will restart worker group", lambda m: Launched()),
    # DeepSpeed. The command in its last line is that of the last rank started, whichever failed.
    ("Killing subprocess", r"Killing subprocess (\d{1,10})", lambda m: Signalled(int(m[1]))),
    ("exits with", r"exits with return code = (-?\d{1,10})", lambda m: Ended(int(m[1]))),
    ("WORLD INFO DICT", r"WORLD INFO DICT", lambda m: Launched()),
    # torch.multiprocessing.spawn
    (
        "via signal",
        r"Terminating process (\d{1,10}) via signal",
        lambda m: Signalled(int(m[1]), SPAWN),
    ),
    ("ProcessRaised", r"\.ProcessRaisedException: ?$", lambda m: Ended(1)),
    (
        "terminated with",
        r"Exception: process (\d{1,6}) terminated with (?:signal (\w{1,12})|exit code (\d{1,10}))",
        _spawned,
    ),
    # Lightning. Its number is a local rank.
    (
        "Child process with PID",
        r"\[rank: (\d{1,6})\] Child process with PID \d{1,10} terminated with code (-?\d{1,10})",
        lambda m: Ended(int(m[2]), local_rank=int(m[1])),
    ),
    # Slurm
    (
        "srun: error",
        rf"srun: error: ({_HOST}): tasks? ([\d,-]{{1,2000}}): "
        rf"(?:({'|'.join(_SIGNALS)})|Exited with exit code (\d{{1,3}}))",
        _tasks,
    ),
    ("Node failure", rf"Node failure on ({_HOST})", lambda m: Failed(m[0], m[1])),
    ("kill event", r"Detected \d{1,9} oom[-_]kill event.{0,150}", lambda m: Failed(m[0])),
    ("memory limit", r"exceeded memory limit \(.{1,60}\), being killed", lambda m: Failed(m[0])),
    ("Terminating ", r"Terminating (?:StepId=|job step )", lambda m: Signalled(None)),
    (
        "CANCELLED AT",
        rf"(?:STEP|JOB) \S{{1,40}} ON {_HOST} CANCELLED AT \S{{1,40}}"
        r"(?: DUE TO (TIME LIMIT|PREEMPTION|JOB REQUEUE|NODE FAILURE|TASK FAILURE))?",
        _slurm_cancelled,
    ),
    # Open MPI, then MPICH and Intel MPI
    (
        "noticed that",
        rf"noticed that process rank (\d{{1,6}}) with PID \d{{1,10}} on node ({_HOST}) exited on "
        r"signal (\d{1,2})",
        lambda m: Ended(-int(m[3]), (int(m[1]),), host=m[2]),
    ),
    (
        "MPI_ABORT",
        r"MPI_ABORT was invoked on rank (\d{1,6})",
        lambda m: Ended(1, (int(m[1]),)),
    ),
    ("exited with non-zero", r"more processes exited with non-zero status", lambda m: Ended(1)),
    ("EXIT STRING", r"EXIT STRING: .{1,40}\(signal (\d{1,2})\)", lambda m: Ended(-int(m[1]))),
    ("KILLED BY", r"= {3}KILLED BY SIGNAL: (\d{1,2})", lambda m: Ended(-int(m[1]))),
    ("EXIT CODE", r"= {3}EXIT CODE: (\d{1,3})", lambda m: Ended(int(m[1]))),
    # bash, which reports a script's helpers in the same way.
    (
        ": line ",
        rf": line \d{{1,6}}: {{1,8}}\d{{1,10}} ({'|'.join(_SIGNALS)}) .{{0,300}}?"
        r"(?:python|torchrun|deepspeed|accelerate)",
        lambda m: Ended(-_SIGNALS[m[1]], by_the_shell=True),
    ),
    # Ray
    (
        "actor died",
        r"ray\.exceptions\.\w{1,40}: The actor died.{0,200}",
        lambda m: Failed(m[0]),
    ),
    ("low on memory", r"killed due to the node running low on memory", lambda m: Failed(m[0])),
)
"""Words that a line must hold, its pattern, and what it reports."""
_COMPILED = [(words, re.compile(pattern), make) for words, pattern, make in _SHAPES]


def report_in(text: str) -> Report | None:
    for words, pattern, make in _COMPILED:
        if words in text and (found := pattern.search(text)):
            return make(found)
    return None
