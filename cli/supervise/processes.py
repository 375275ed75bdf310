"""The processes of a command on this machine, as /proc shows them."""

import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn

from rankwatch.cli import output

TOKEN = "_RANKWATCH_RUN"
"""A variable whose value is unique to one `rankwatch run`, and which its ranks inherit."""

_NICENESS = 5
"""Any nicer, and a job that fills every core would delay its own verdicts."""
_TASK_NUMBERS = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")


def read(pid: int, name: str) -> str:
    """A file of /proc/PID, or "" if the process has ended or is another user's."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def parent_of(pid: int) -> int | None:
    """None if the process has ended."""
    fields = read(pid, "stat").rpartition(")")[2].split()
    return int(fields[1]) if fields and fields[0] != "Z" else None


def family(root: int) -> list[int]:
    """`root` and its live descendants."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        children[parent_of(pid)].append(pid)
    members = [root]
    for pid in members:  # Grows as children are found.
        members += children.pop(pid, [])
    return members


def belongs(pid: int, root: int, token: str) -> bool | None:
    """Whether the command `root` started the process. None if the process has ended."""
    if f"{TOKEN}={token}" in read(pid, "environ").split("\0"):
        return True
    ancestor: int | None = pid
    while ancestor and ancestor != root:
        ancestor = parent_of(ancestor)
    return ancestor == root or (None if parent_of(pid) is None else False)


def is_first_task() -> bool:
    """Of the tasks that srun or mpirun starts together, the one that says what holds for all."""
    return next((os.environ[name] for name in _TASK_NUMBERS if name in os.environ), "0") == "0"


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The job may have no stderr.
        output.note(text)


def live_aside(name: str, work: Callable[[], int], keep: Collection[int] = ()) -> NoReturn:
    """Runs `work` in a forked child, out of the command's way, and exits with its result.

    The child gives up stdin, stdout and every descriptor but stderr and `keep`. It ignores the
    signals that Slurm sends to all processes of a job, and is the OOM killer's first choice.
    """
    code = 1
    try:
        os.setpgid(0, 0)
        for signal_name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "TTOU"):
            signal.signal(signal.Signals[f"SIG{signal_name}"], signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *keep}:
            with contextlib.suppress(OSError):
                os.close(fd)
        os.nice(_NICENESS)
        for file, value in (("comm", name), ("oom_score_adj", "1000")):
            with contextlib.suppress(OSError):
                Path("/proc/self", file).write_text(value)
        code = work()
    finally:
        os._exit(code)
