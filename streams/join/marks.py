"""Splits a process's time into steps, and each step into own time and waiting."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass, field

import msgspec

from rankwatch.streams.join.lanes import LaneState
from rankwatch.windows import Mark

_MAX_PENDING = 256
_MAX_OVERLAPS = 1024
_CALLS_PER_TOLERATED_LOSS = 8


class Boundary(msgspec.Struct, gc=False):
    """The end of a step on the host, which may run far ahead of the device."""

    index: int
    ts: int
    fence: int
    """The step is over once this call, or a later one, has ended."""
    data_ns: int
    excused: bool


@dataclass(slots=True)
class Marker:
    """The mark in progress. The process updates the totals as calls end."""

    start_ns: int
    busy_until: int
    """When communication last ended."""
    at_steps: bool = False
    """Marks begin where steps do. If not, only the process's first receive shows its upstream."""
    wait_ns: int = 0
    longest_own_ns: int = 0
    longest_wait_ns: int = 0
    upstream: int | None = None
    saw_p2p: bool = False
    data_ns: int = 0
    excused: bool = False
    overlaps: list[tuple[int, int]] = field(default_factory=list)
    """Disjoint stretches of waiting that a call which is still open may turn out to cover."""
    pending: list[Boundary] = field(default_factory=list)
    unsent: list[Mark] = field(default_factory=list)
    count: int = 0

    def waited(self, start: int, end: int, wait_ns: int, others_open: Sized) -> None:
        """Count the `wait_ns` from `start` to `end` as waiting, unless counted already."""
        own_ns = start - self.busy_until
        if own_ns < 0:
            start, end = self._merge(start, end)
            wait_ns = end - start
        elif own_ns > self.longest_own_ns:
            self.longest_own_ns = own_ns
        self.wait_ns += wait_ns
        if wait_ns > self.longest_wait_ns:
            self.longest_wait_ns = wait_ns
        self.busy_until = end
        if others_open and len(self.overlaps) < _MAX_OVERLAPS:
            self.overlaps.append((start, end))
        elif self.overlaps:
            self.overlaps.clear()

    def _merge(self, start: int, end: int) -> tuple[int, int]:
        if not self.overlaps:
            return self.busy_until, max(end, self.busy_until)
        start = max(start, self.start_ns)
        while self.overlaps and self.overlaps[-1][1] > start:
            earlier_start, earlier_end = self.overlaps.pop()
            self.wait_ns -= earlier_end - earlier_start
            start = min(start, earlier_start)
        return start, max(end, self.busy_until)

    def end_step(self, index: int, ts: int, fence: int) -> None:
        self.pending.append(Boundary(index, ts, fence, self.data_ns, self.excused))
        if len(self.pending) > _MAX_PENDING:
            del self.pending[0]
        self.data_ns, self.excused = 0, False

    def close(self, ended: int, lanes: Iterable[LaneState]) -> None:
        """Close the steps whose calls are over, now that the call `ended` is."""
        running = self.data_ns, self.excused
        while self.pending and self.pending[0].fence <= ended:
            boundary = self.pending.pop(0)
            self.data_ns, self.excused = boundary.data_ns, boundary.excused
            self.close_now(boundary.index, boundary.ts, lanes)
        self.data_ns, self.excused = running

    def close_now(self, index: int, ts: int, lanes: Iterable[LaneState]) -> None:
        """Close a step that has no call left, and begin the next mark."""
        own_ns = ts - self.busy_until
        if own_ns < 0:
            ts, own_ns = self.busy_until, 0
        waits, calls, lossy = [], [], False
        for lane in lanes:
            calls.append(lane.done - lane.marked)
            waits.append(lane.wait_ns)
            lane.marked, lane.wait_ns = lane.done, 0
            if lane.missed:
                lossy |= lane.missed * _CALLS_PER_TOLERATED_LOSS > calls[-1] - lane.missed
                lane.missed = 0
        self.unsent.append(
            Mark(
                index,
                ts,
                ts - self.start_ns,
                self.wait_ns,
                own_ns if own_ns > self.longest_own_ns else self.longest_own_ns,
                self.longest_wait_ns,
                waits,
                calls,
                self.upstream,
                self.data_ns,
                self.excused,
                lossy,
            )
        )
        self.count += 1
        self.start_ns = self.busy_until = ts
        self.wait_ns = self.longest_own_ns = self.longest_wait_ns = self.data_ns = 0
        self.excused = False
        if self.at_steps:
            self.upstream, self.saw_p2p = None, False
        if self.overlaps:
            self.overlaps.clear()
