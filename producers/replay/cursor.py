"""A replay's position in a stream of segments, which it hands out by time but never reorders."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from rankwatch.events import Event, Meta

_NEVER = 1 << 64
_PIECE_EVENTS = 2048
_PEEKED_BEYOND = 8
_TS = attrgetter("ts")


class Run(NamedTuple):
    """What consecutive events of one process in one file have in common."""

    job: str
    meta: Meta
    process: str
    file: str
    offset_ns: int
    """How far the process's clock is ahead of the replay's."""


class Part(NamedTuple):
    run: Run
    events: list[Event]


class Cursor:
    def __init__(self, parts: Iterator[tuple[Run, list[Event]]]) -> None:
        self.run: Run | None = None
        """What comes next; None at the end."""
        self.due_ns = _NEVER
        """When it comes, on the replay's clock."""
        self._parts = _in_pieces(parts)
        self._following: tuple[Run, list[Event]] | None = None
        self._events: list[Event] = []
        """Those that are yet to be handed out."""
        self._before_ns = 0
        """The time of the one before them."""
        self._complete = False
        """The run has no events beyond those held."""
        self._enter(next(self._parts, None))

    def take(self, end_ns: int, most: int) -> Iterator[tuple[Run, list[Event]]]:
        """The events due by `end_ns`, up to about `most`. A run's first list may be empty."""
        while self.run and self.due_ns <= end_ns and most > 0:
            run, events = self.run, self._events
            until_ns = end_ns + run.offset_ns
            while not self._complete and len(events) < most and events[-1].ts <= until_ns:
                self._read_on()
            stop = self._find(until_ns)
            most -= stop + 1
            self._events = events[stop:]
            del events[stop:]
            if events:
                self._before_ns = events[-1].ts
            yield run, events
            self._fill()
            if self._events:
                self.due_ns = self._time(0) - run.offset_ns
            else:
                self._enter(self._following)

    def peek(self, end_ns: int, most: int) -> list[Event]:
        """What comes next in this run: to a little past `end_ns`, or about `most` events."""
        events, until_ns = self._events, end_ns + (self.run.offset_ns if self.run else 0)
        while not self._complete and len(events) < most and events[-1].ts <= until_ns:
            self._read_on()
        return events[: min(most, self._find(until_ns) + _PEEKED_BEYOND)]

    def skip(self, count: int, last_ns: int) -> None:
        """Passes some, and not all, of what `peek` gave. The last had the time `last_ns`."""
        del self._events[:count]
        self._before_ns = last_ns
        self._fill()
        self.due_ns = self._time(0) - (self.run.offset_ns if self.run else 0)

    def _find(self, until_ns: int) -> int:
        """How many of the events held are due."""
        # The last one waits for its successor, which tells whether its time is sane.
        sane = len(self._events) - (not self._complete)
        if not sane or self._time(0) > until_ns:
            return 0
        if self._time(sane - 1) <= until_ns:
            return sane
        stop = bisect_right(self._events, until_ns, 1, sane - 1, key=_TS)
        if self._time(stop - 1) <= until_ns < self._time(stop):
            return stop
        return bisect_right(range(sane), until_ns, 1, sane, key=self._time)

    def _time(self, index: int) -> int:
        """The median time of an event and its neighbours: one absurd time holds nothing up."""
        events = self._events
        before = events[index - 1].ts if index else self._before_ns
        after = events[index + 1].ts if index + 1 < len(events) else _NEVER
        own = events[index].ts
        return own if before <= own <= after else sorted((before, own, after))[1]

    def _enter(self, part: tuple[Run, list[Event]] | None) -> None:
        self._following = None
        if part is None:
            self.run, self._events, self.due_ns = None, [], _NEVER
            return
        self.run, self._events = part[0], list(part[1])  # The segments may be played again.
        self._before_ns, self._complete = 0, False
        self._fill()
        first_ns = self._time(0) if self._events else _NEVER
        self.due_ns = min(self.run.meta.ts, first_ns) - self.run.offset_ns

    def _fill(self) -> None:
        while not self._complete and len(self._events) < 2:
            self._read_on()

    def _read_on(self) -> None:
        part = next(self._parts, None)
        if part is None or part[0] != self.run:
            self._following, self._complete = part, True
        else:
            self._events += part[1]


def _in_pieces(parts: Iterator[tuple[Run, list[Event]]]) -> Iterator[tuple[Run, list[Event]]]:
    """A cursor moves what it holds with each slice, and a file may come whole."""
    for run, events in parts:
        if len(events) <= _PIECE_EVENTS:
            yield run, events
            continue
        for at in range(0, len(events), _PIECE_EVENTS):
            yield run, events[at : at + _PIECE_EVENTS]
