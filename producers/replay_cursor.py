"""A replay's position in a stream of segments, which it hands out by time but never reorders."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.events import Event, Meta

_NEVER = 1 << 64


class Run(NamedTuple):
    """What consecutive events of one process in one file have in common."""

    job: str
    meta: Meta
    process: str
    file: str
    offset_ns: int
    """How far the process's clock is ahead of the replay's."""


class Cursor:
    def __init__(self, parts: Iterator[tuple[Run, list[Event]]]) -> None:
        self.run: Run | None = None
        """What comes next; None at the end."""
        self.due_ns = _NEVER
        """When it comes, on the replay's clock."""
        self._parts = parts
        self._following: tuple[Run, list[Event]] | None = None
        self._events: list[Event] = []
        self._at = 0
        self._complete = False
        """The run has no events beyond those held."""
        self._enter(next(parts, None))

    def take(self, end_ns: int, most: int) -> Iterator[tuple[Run, list[Event]]]:
        """The events due by `end_ns`, up to about `most`. A run's first list may be empty."""
        while self.run and self.due_ns <= end_ns and most > 0:
            run, start = self.run, self._at
            # The last event held waits for its successor, which tells whether its time is sane.
            stop = len(self._events) - (not self._complete)
            until_ns = end_ns + run.offset_ns
            if start < stop and self._time(stop - 1) > until_ns:
                stop = start if self._time(start) > until_ns else self._find(until_ns, start, stop)
            self._at = stop
            most -= stop - start + 1
            yield run, self._events[start:stop]
            self._fill()
            if self._at < len(self._events):
                self.due_ns = self._time(self._at) - run.offset_ns
            else:
                self._enter(self._following)

    def _find(self, until_ns: int, start: int, stop: int) -> int:
        return bisect_right(range(stop), until_ns, start + 1, stop, key=self._time)

    def _time(self, index: int) -> int:
        """The median time of an event and its neighbours: one absurd time holds nothing up."""
        events = self._events
        before = events[index - 1].ts if index else 0
        after = events[index + 1].ts if index + 1 < len(events) else _NEVER
        own = events[index].ts
        return own if before <= own <= after else sorted((before, own, after))[1]

    def _enter(self, part: tuple[Run, list[Event]] | None) -> None:
        self._following = None
        if part is None:
            self.run, self._events, self.due_ns = None, [], _NEVER
            return
        self.run, self._events = part
        self._at, self._complete = 0, False
        self._fill()
        first_ns = self._time(0) if self._events else _NEVER
        self.due_ns = min(self.run.meta.ts, first_ns) - self.run.offset_ns

    def _fill(self) -> None:
        while not self._complete and len(self._events) - self._at < 2:
            part = next(self._parts, None)
            if part is None or part[0] != self.run:
                self._following, self._complete = part, True
            else:
                dropped = max(self._at - 1, 0)
                self._events = self._events[dropped:] + part[1]
                self._at -= dropped
