"""Tells from a rank's memory cgroup, v1 or v2, whether the OOM killer ended it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import NamedTuple

_USAGE_EVERY_S = 0.5
_NO_LIMIT = 2**60
"""v1 shows a missing limit as a number above this, and v2 as `max`."""


class _Files(NamedTuple):
    events: str
    limit: str
    usage: str
    peak: str


_V1 = _Files(
    "memory.oom_control",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.max_usage_in_bytes",
)
_V2 = _Files("memory.events", "memory.max", "memory.current", "memory.peak")


class MemoryWatch:
    """A cgroup counts its OOM kills and names no victim.

    So a kill is put down to the rank only if the count rose after the rank was last seen alive.
    """

    def __init__(self, proc: str) -> None:
        """`proc` is the rank's folder in /proc."""
        self._files, self._folders = _cgroups(proc)
        self._used: dict[str, int] = {}
        self._peaks: dict[str, int] = {}
        self._usage_at = 0.0
        self._kills_at_death: int | None = None
        self._survived = self.sample()

    def sample(self, dying: bool = False) -> int:
        """The count of OOM kills. The figures of a `dying` rank are read once, before they drop."""
        if self._kills_at_death is not None:
            return self._kills_at_death
        if dying or time.monotonic() - self._usage_at >= _USAGE_EVERY_S:
            self._read_usage(keep_higher=dying)
        kills = self._kills()
        if dying:
            self._kills_at_death = kills
        return kills

    def survived(self, kills: int) -> None:
        self._survived, self._kills_at_death = kills, None

    def oom_figures(self, resident_bytes: int) -> str | None:
        """The text of the note for a rank that has been killed, if the OOM killer did it."""
        if self.sample(dying=True) <= self._survived:
            return None
        limits = {folder: _number(folder, self._files.limit) for folder in self._folders}
        limited = [folder for folder, limit in limits.items() if 0 < limit < _NO_LIMIT]
        if limited:
            fullest = max(limited, key=lambda folder: self._used[folder] / limits[folder])
            used, limit = _size(self._used[fullest]), _size(limits[fullest])
            text = f"its cgroup used {used} of a limit of {limit}"
        else:
            text = f"its cgroup used {_size(self._used[self._folders[0]])} and has no limit"
        if resident_bytes:
            text += f", and the rank itself was last seen with {_size(resident_bytes)}"
        return text

    def _kills(self) -> int:
        for line in _text(self._folders[0], self._files.events) if self._folders else ():
            name, _, count = line.partition(" ")
            if name == "oom_kill" and count.isdecimal():
                return int(count)
        return 0

    def _read_usage(self, keep_higher: bool) -> None:
        self._usage_at = time.monotonic()
        for folder in self._folders:
            used, peak = _number(folder, self._files.usage), _number(folder, self._files.peak)
            if keep_higher:
                # A peak that is new since the last reading was reached just before the death.
                new_peak = peak if peak > self._peaks.get(folder, peak) else 0
                used = max(used, new_peak, self._used.get(folder, 0))
            self._used[folder], self._peaks[folder] = used, peak


def _cgroups(proc: str) -> tuple[_Files, list[str]]:
    """The folders of the process's memory cgroup and its visible ancestors, innermost first."""
    paths = {}
    for line in _text(proc, "cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        paths.update(dict.fromkeys(controllers.split(","), path))
    files, path = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get("", ""))
    for line in _text(proc, "mountinfo") if path else ():
        mount, _, source = line.partition(" - ")
        kind, options = source.split(" ")[0], source.split(" ")[-1].split(",")
        if kind == "cgroup2" if files is _V2 else kind == "cgroup" and "memory" in options:
            root, top = mount.split(" ")[3:5]
            parts = [part for part in os.path.relpath(path, root).split("/") if part != "."]
            if ".." not in parts:
                folders = [os.path.join(top, *parts[:n]) for n in range(len(parts), -1, -1)]
                # In v2 the innermost cgroups may lack the memory controller.
                return files, [folder for folder in folders if _text(folder, files.events)]
    return files, []


def _text(folder: str, name: str) -> list[str]:
    with suppress(OSError), open(os.path.join(folder, name), "rb") as file:
        return os.fsdecode(file.read()).splitlines()
    return []


def _number(folder: str, name: str) -> int:
    text = "".join(_text(folder, name))
    return int(text) if text.isdecimal() else 0


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
