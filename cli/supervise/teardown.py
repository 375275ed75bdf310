"""Ends every process that a command has started on this machine, and no other.

The supervisor adopts the command's orphans, so all of them stay its descendants, whatever session
they move to. A name or an inherited variable would prove less: a job that the command has
submitted with `sbatch` has its variables too.
"""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from rankwatch.cli.supervise import processes

GRACE_S = 5.0
_RECORD_S = 2.0
"""For the companions to write how their ranks ended."""
_KILL_S = 10.0
_TICK_S = 0.05
_PR_SET_CHILD_SUBREAPER = 36
_COMPANION = ".companion import main"


class _Process(NamedTuple):
    pid: int
    started: str
    """Tells it from a later process with the same pid."""


class Teardown:
    """Create it before the command is started."""

    def __init__(self, token: str) -> None:
        self._token = f"{processes.TOKEN}={token}"
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # PID 1 adopts everyone's orphans, and `helper & exec rankwatch run` leaves us a child.
        self._adopts_strangers = os.getpid() == 1 or _has_children()

    def end(
        self, command: int | None, ours: Collection[int | None], grace_s: float = GRACE_S
    ) -> list[int]:
        """Asks with SIGTERM, and then kills. Returns the processes that even that did not end.

        `command` is None once it has been reaped. `ours` are children that are not the job's.
        """
        if not _proc_is_ours():
            if command:
                os.kill(command, signal.SIGKILL)
            return []
        known: set[_Process] = set()

        def members() -> list[_Process]:
            found = self._members(command, ours, known)
            known.update(found)
            return found

        def without_companions() -> list[_Process]:
            return [p for p in members() if _COMPANION not in processes.read(p.pid, "cmdline")]

        asked = members()
        _send(asked, signal.SIGTERM)
        _send(asked, signal.SIGCONT)
        _until_gone(members, grace_s)
        _until_gone(without_companions, _KILL_S, signal.SIGKILL)
        _until_gone(members, _RECORD_S)
        return [process.pid for process in _until_gone(members, _RECORD_S, signal.SIGKILL)]

    def _members(
        self, command: int | None, ours: Collection[int | None], known: Collection[_Process]
    ) -> list[_Process]:
        children = defaultdict(list)
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            if found := _look_up(pid):
                children[found[1]].append(found[0])
        members = [
            child
            for child in children.pop(os.getpid(), [])
            if child.pid not in ours
            and (child.pid == command or child in known or self._is_its_orphan(child.pid))
        ]
        for member in members:  # Grows as children are found.
            members += children.pop(member.pid, [])
        return members

    def _is_its_orphan(self, pid: int) -> bool:
        if not self._adopts_strangers:
            return True
        return self._token in processes.read(pid, "environ").split("\0")


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _proc_is_ours() -> bool:
    """The /proc of another PID namespace has numbers that mean other processes here."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def _look_up(pid: int) -> tuple[_Process, int] | None:
    """A live process and its parent. One whose first thread alone has ended looks like a zombie."""
    fields = processes.read(pid, "stat").rpartition(")")[2].split()
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return _Process(pid, fields[19]), int(fields[1])


def _until_gone(
    find: Callable[[], list[_Process]], seconds: float, number: int | None = None
) -> list[_Process]:
    """Returns those that are left. A process that forks and exits can slip past one look."""
    deadline = time.monotonic() + seconds
    while left := find() or find():
        if number:
            _send(left, number)
        if time.monotonic() > deadline:
            break
        time.sleep(_TICK_S)
    return left


def _send(targets: Iterable[_Process], number: int) -> None:
    for target in targets:
        handle = None
        with contextlib.suppress(OSError, AttributeError):  # Linux has this from 5.3.
            handle = os.pidfd_open(target.pid)
        with contextlib.suppress(OSError):
            if (found := _look_up(target.pid)) and found[0] == target:
                if handle is None:
                    os.kill(target.pid, number)
                else:
                    signal.pidfd_send_signal(handle, number)
        if handle is not None:
            os.close(handle)
