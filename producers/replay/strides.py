"""Finds the stretches in which every process plainly moves, so that many seconds go at once."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Protocol

from rankwatch.batches import Batch
from rankwatch.events import Begin, End, Event, Heartbeat
from rankwatch.producers.replay.batcher import Batcher
from rankwatch.producers.replay.cursor import Cursor, Part, Run
from rankwatch.units import SECOND

_SHORTEST_NS, _LONGEST_NS = 4 * SECOND, 32 * SECOND
_LONGEST_REST_NS = 128 * SECOND
_PROCESS_EVENTS = 320
"""A process that writes so many in the shortest stride fills ordinary slices well enough."""
_STRIDE_EVENTS = 500_000
_DISORDER_NS = SECOND
_TS = attrgetter("ts")


class Follower(Protocol):
    """Whoever judges the replay."""

    def harmless_gap_ns(self, jobs: Iterable[str]) -> int:
        """How long a rank of these jobs may stand still in a stride. 0 rules strides out."""

    def try_feed(self, now_ns: int, batches: list[Batch]) -> bool:
        """Takes in a stride, or stays as it was and returns False if something happened in it."""


class Strides:
    """A stride is whole seconds long, so the slices after it end where they would have anyway."""

    def __init__(self, follower: Follower, batcher: Batcher) -> None:
        self._follower = follower
        self._batcher = batcher
        self._refused_ns: int | None = None
        """The end of the last stride in which something happened."""
        self._resume_ns: int | None = None
        self._rest_ns = _SHORTEST_NS
        """Grows with each failure, so that a restless job pays for few tries."""

    def take(self, cursors: Sequence[Cursor], now_ns: int, before_ns: int | None) -> int | None:
        """Plays a stride that begins at `now_ns` and ends before `before_ns`. Returns its end."""
        if not cursors or (self._resume_ns is not None and now_ns < self._resume_ns):
            return None
        runs = [cursor.run for cursor in cursors if cursor.run]
        jobs = {run.job for run in runs}
        gap_ns = self._follower.harmless_gap_ns(jobs) if self._batcher.follows(runs) else 0
        length_ns = _LONGEST_NS if before_ns is None else min(_LONGEST_NS, before_ns - 1 - now_ns)
        if self._refused_ns is not None and now_ns < self._refused_ns:
            length_ns = min(length_ns, (self._refused_ns - now_ns) // 3)
            if length_ns < _SHORTEST_NS:
                self._rest(now_ns, at_least_ns=self._refused_ns - now_ns)
                return None
        ahead = _look_ahead(cursors, runs, now_ns, length_ns, gap_ns) if gap_ns else None
        if ahead is None:
            self._rest(now_ns)
            return None
        end_ns, parts = ahead
        times = [[event.ts for event in part.events] for part in parts]
        if self._follower.try_feed(end_ns, self._batcher.preview(parts, end_ns)):
            for cursor, part, its_times in zip(cursors, parts, times, strict=True):
                cursor.skip(len(its_times), its_times[-1])
                self._batcher.skip(part.run, len(its_times), its_times[-1])
            self._rest_ns = _SHORTEST_NS
            return end_ns
        _set_times(parts, times)
        self._refused_ns = end_ns
        return None

    def _rest(self, now_ns: int, at_least_ns: int = 0) -> None:
        self._resume_ns = now_ns + max(self._rest_ns, at_least_ns)
        self._rest_ns = min(2 * self._rest_ns, _LONGEST_REST_NS)


def _look_ahead(
    cursors: Sequence[Cursor], runs: list[Run], now_ns: int, length_ns: int, gap_ns: int
) -> tuple[int, list[Part]] | None:
    most = min(_PROCESS_EVENTS, _STRIDE_EVENTS // len(cursors))
    parts = []
    for cursor, run in zip(cursors, runs, strict=True):
        start_ns = now_ns + run.offset_ns
        events = cursor.peek(now_ns + length_ns, most)
        count, moved_ns = _plain_opening(events, start_ns, gap_ns)
        length_ns = min(length_ns, moved_ns - 1 - start_ns)
        if length_ns < _SHORTEST_NS:
            return None
        parts.append(Part(run, events[:count]))
    end_ns = now_ns + length_ns // SECOND * SECOND
    for run, events in parts:
        # One at least is left to the cursor, so a stride never ends a run.
        del events[bisect_right(events, end_ns + run.offset_ns, 1, len(events) - 1, key=_TS) :]
    return end_ns, parts


def _plain_opening(events: list[Event], moved_ns: int, gap_ns: int) -> tuple[int, int]:
    """How many of the first events are heartbeats, or spans without errors or long gaps, and
    the time of the last of those spans."""
    back_ns = -min(gap_ns, _DISORDER_NS)
    for count, event in enumerate(events):
        if not back_ns <= event.ts - moved_ns <= gap_ns:
            return count, moved_ns
        if type(event) is Begin or (type(event) is End and event.error is None):
            moved_ns = event.ts
        elif type(event) is not Heartbeat:
            return count, moved_ns
    return len(events), moved_ns


def _set_times(parts: list[Part], times: list[list[int]]) -> None:
    """The join rewrites the times of a process whose clock was stepped."""
    for part, its_times in zip(parts, times, strict=True):
        for event, ts in zip(part.events, its_times, strict=True):
            event.ts = ts
