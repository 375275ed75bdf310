"""Reads from /proc what a rank's threads and descendants have used."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_MUTEX = "/memfd:rankwatch "
"""The file that every rank holds open (`process.hold_mutex`)."""


class Usage(NamedTuple):
    """Of a thread or a process."""

    name: str
    state: str
    parent: int
    cpu_s: float
    reaped_cpu_s: float
    """Of the children that have ended."""


def usage(folder: str) -> Usage | None:
    with suppress(OSError, ValueError, IndexError), open(f"{folder}/stat", "rb") as file:
        head, _, tail = file.read().decode(errors="replace").rpartition(")")
        fields = tail.split()
        user, system, reaped_user, reaped_system = (int(n) / _TICKS_PER_S for n in fields[11:15])
        name = head.partition("(")[2]
        return Usage(name, fields[0], int(fields[1]), user + system, reaped_user + reaped_system)
    return None


def transferred(pid: int) -> tuple[int, int]:
    """Bytes read and written. Reads of a mapped file count only where they reach the disk."""
    with suppress(OSError, ValueError, KeyError), open(f"/proc/{pid}/io") as file:
        counts = {name: int(count) for name, count in (line.split(":") for line in file)}
        return counts["rchar"] + counts["read_bytes"], counts["wchar"] + counts["write_bytes"]
    return 0, 0


def threads(pid: int) -> dict[int, Usage]:
    found = ((tid, usage(f"/proc/{pid}/task/{tid}")) for tid in _numbers(f"/proc/{pid}/task"))
    return {tid: used for tid, used in found if used is not None}


class Family:
    """The descendants of a rank, except other ranks: Lightning's rank 0 starts its peers."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._parents: dict[int, int] = {}
        """Of every process, read once each. Many kernels do not list a process's children."""
        self._mutexes = _mutexes(pid)
        self._others = {os.getpid()}

    def forget(self) -> None:
        """Call it after a time without looks, in which process ids may have been reused."""
        self._parents = {}
        self._others = {os.getpid()}

    def descendants(self) -> dict[int, Usage]:
        known, self._parents = self._parents, {}
        children: dict[int, list[int]] = {}
        for pid in _numbers("/proc"):
            if pid not in known and (used := usage(f"/proc/{pid}")):
                known[pid] = used.parent
            if pid in known:
                self._parents[pid] = known[pid]
                children.setdefault(known[pid], []).append(pid)
        found, unvisited = {}, children.pop(self._pid, [])
        while unvisited:
            pid = unvisited.pop()
            if pid not in self._others and (used := usage(f"/proc/{pid}")):
                found[pid] = used
                unvisited += children.pop(pid, [])
        return found

    def belongs(self, pid: int) -> bool:
        """False for another rank and its descendants. It is slow, so ask only about busy ones."""
        while pid and pid != self._pid:
            if pid in self._others or _mutexes(pid) - self._mutexes:
                self._others.add(pid)
                return False
            pid = self._parents.get(pid, 0)
        return True


def _mutexes(pid: int) -> set[int]:
    inodes = set()
    for fd in _numbers(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{fd}").startswith(_MUTEX):
                inodes.add(os.stat(f"/proc/{pid}/fd/{fd}").st_ino)
    return inodes


def _numbers(folder: str) -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    return []
