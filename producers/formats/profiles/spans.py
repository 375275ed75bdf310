"""Turns the timed records of a profile or dump into events, and reads ranks and groups."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec

from rankwatch.events import Begin, End, Event
from rankwatch.limits import MAX_NAME_CHARS, MAX_WORLD

T = TypeVar("T")

WORLD = "world"
MAX_TIME_NS = 2**62 - 2**32  # Leaves room for ids that count on from a time.
_RANK = re.compile(r"(?<![a-z])(?<!local.)(?<!node.)rank[-_=.]?(\d{1,7})(?!\d)", re.IGNORECASE)


class Span(NamedTuple):
    begin: Begin
    """Its id is set by `in_time_order`."""
    end: int | None
    dur_ns: int | None = None


def in_time_order(spans: Iterable[Span], first_id: int = 0) -> list[Event]:
    """Begins and ends, with ids that increase. Spans that begin together keep their order."""
    events: list[Event] = []
    for number, span in enumerate(sorted(spans, key=attrgetter("begin.ts")), first_id):
        span.begin.id = number
        events.append(span.begin)
        if span.end is not None:
            events.append(End(max(span.end, span.begin.ts), number, dur_ns=span.dur_ns))
    events.sort(key=attrgetter("ts"))  # Stable, so an end never passes its begin.
    return events


class Intervals(Generic[T]):
    """Finds what was going on at a time, among intervals that do not overlap."""

    def __init__(self, intervals: Iterable[tuple[int, int, T]]) -> None:
        self._intervals = sorted(intervals, key=lambda interval: interval[:2])
        self._starts = [interval[0] for interval in self._intervals]

    def at(self, time: int) -> T | None:
        index = bisect_right(self._starts, time) - 1
        if index < 0 or time > self._intervals[index][1]:
            return None
        return self._intervals[index][2]


def rank_in(path: Path) -> int | None:
    """The rank in a name such as `rank3/node-1/41_rccl_api_trace.csv`."""
    for part in reversed(path.parts[-3:]):
        if (match := _RANK.search(part)) and int(match[1]) < MAX_WORLD:
            return int(match[1])
    return None


def members_in(value: object) -> Sequence[int]:
    """The ranks in a list or in its text, in their order. Empty if they cannot be read."""
    try:
        if isinstance(value, str):
            ranks = msgspec.json.decode(value, type=list[int])
        else:
            ranks = msgspec.convert(value, list[int])
    except (msgspec.MsgspecError, UnicodeError):
        return ()
    return ranks if ranks and min(ranks) >= 0 and max(ranks) < MAX_WORLD else ()


def group_name(name: str, description: str) -> str:
    """What a PyTorch process group is called in events. Its `name` is the same on every rank."""
    if description == "default_pg" or name == "0":
        return WORLD
    if description not in ("", "undefined"):
        name = f"{name[:MAX_NAME_CHARS]} ({description[:MAX_NAME_CHARS]})"
    return name[:MAX_NAME_CHARS]
