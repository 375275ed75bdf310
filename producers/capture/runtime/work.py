"""In the companion: looks for signs that a rank works while it begins and ends no span.

They come from /proc, which also shows a rank that holds the GIL, and from the views that the
rank's heartbeat sends (`quiet.py`).
"""

from __future__ import annotations

import re
from typing import Any

from . import usage

_INTERVAL_S = 1.0
_HEARTBEAT_LOST_S = 1.5
_BUSY_SHARE = 0.1
"""Of one core. Polling loops, loggers and idle workers stay below it."""
_BUSY_BYTES_PER_S = 128 << 10
_REUSE_AFTER_S = 60.0
_LIBRARY_THREAD = re.compile("nccl|gloo|^cuda|tcpstore", re.IGNORECASE)


class _Sample:
    def __init__(self, pid: int, family: usage.Family, now: float) -> None:
        self.at = now
        self.rank = usage.usage(f"/proc/{pid}")
        self.threads = usage.threads(pid)
        self.children = family.descendants()
        self.transferred = {each: usage.transferred(each) for each in (pid, *self.children)}

    def children_cpu_s(self) -> dict[int, float]:
        """By pid. Under 0 is that of the rank's children that have ended."""
        used = {pid: child.cpu_s + child.reaped_cpu_s for pid, child in self.children.items()}
        return {**used, 0: self.rank.reaped_cpu_s if self.rank else 0.0}


class WorkWatch:
    def __init__(self, pid: int, now: float) -> None:
        self.training_thread = pid
        self._pid, self._family = pid, usage.Family(pid)
        self._sample: _Sample | None = None
        self._due, self._heard, self._forgotten = now + _INTERVAL_S, now, now
        self._view: dict[str, Any] = {}
        self._moved = self._device = self._spins = False
        self._earlier: set[str] = set()

    def progressed(self, now: float) -> None:
        self._sample, self._due, self._heard = None, now + _INTERVAL_S, now
        self._moved = self._device = self._spins = False
        self._earlier = set()

    def viewed(self, view: dict[str, Any], now: float) -> None:
        self._view, self._heard, self._spins = view, now, view["spins"]
        self._moved = self._moved or view["moved"]
        self._device = self._device or view["device"]

    def signs(self, now: float) -> list[str]:
        """The signs of the last second, once a second. At other times there are none."""
        if now < self._due:
            return []
        self._due = now + _INTERVAL_S
        if now - self._forgotten > _REUSE_AFTER_S:
            self._forgotten = now
            self._family.forget()
        before, after = self._sample, _Sample(self._pid, self._family, now)
        self._sample = after
        seen = {"a stack that moves": self._moved, "device work that completes": self._device}
        self._moved = self._device = False
        if before is None or after.rank is None or after.rank.state in "TtZ":
            return []
        beats = now - self._heard < _HEARTBEAT_LOST_S
        busy_threads = self._busy_threads(before, after, beats)
        seen["CPU time"] = self.training_thread in busy_threads
        # A logger works in bursts, so these count only from their second interval in a row.
        lasting = self._transfers(before, after, beats)
        if busy_threads - {self.training_thread}:
            lasting.add("CPU time of other threads")
        if beats and self._children_are_busy(before, after):
            lasting.add("CPU time of its children")
        signs = {sign for sign, shown in seen.items() if shown} | (lasting & self._earlier)
        self._earlier = lasting
        return sorted(signs, key=str.lower)

    def _busy_threads(self, before: _Sample, after: _Sample, beats: bool) -> set[int]:
        if self._spins:
            return set()
        least_s = _BUSY_SHARE * (after.at - before.at)
        busy = set()
        for tid, thread in after.threads.items():
            earlier = before.threads.get(tid)
            used_s = thread.cpu_s - (earlier.cpu_s if earlier else 0.0)
            # On a crowded host, a thread that is always ready to run may get little time.
            ready = earlier is not None and earlier.state == thread.state == "R"
            if used_s >= (least_s / 3 if ready else least_s):
                busy.add(tid)
        busy.difference_update(self._view.get("capture_threads", ()))
        python = busy & {self.training_thread, *self._view.get("python_threads", ())}
        if not beats:  # Only a Python thread can be the one that holds the GIL.
            return python
        return python | {tid for tid in busy if not _LIBRARY_THREAD.search(after.threads[tid].name)}

    def _children_are_busy(self, before: _Sample, after: _Sample) -> bool:
        least_s, earlier = _BUSY_SHARE * (after.at - before.at), before.children_cpu_s()
        return any(
            cpu_s - earlier.get(pid, 0.0) >= least_s and self._family.belongs(pid)
            for pid, cpu_s in after.children_cpu_s().items()
        )

    def _transfers(self, before: _Sample, after: _Sample, with_children: bool) -> set[str]:
        least = _BUSY_BYTES_PER_S * (after.at - before.at)
        signs = set()
        for pid, counts in after.transferred.items():
            if with_children or pid == self._pid:
                earlier = before.transferred.get(pid, (0, 0))
                for at, sign in enumerate(("bytes read", "bytes written")):
                    if counts[at] - earlier[at] >= least and self._family.belongs(pid):
                        signs.add(sign)
        return signs
