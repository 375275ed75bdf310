"""Reads the columns of a chunk as arrays, and gives any part of them back as events."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwatch.columns import (
    BEGIN,
    BEGIN_FIELDS,
    END,
    END_FIELDS,
    NO_DURATION,
    NUMBER_BYTES,
    OTHER,
    Columns,
)
from rankwatch.errors import FormatError
from rankwatch.events import LARGEST_NUMBER, Begin, End, Event
from rankwatch.streams.arrays import Ints


class Begins(NamedTuple):
    at: Ints
    """Each one's place among the chunk's events."""
    kind: Ints
    ts: Ints
    id: Ints
    seq: Ints

    def first(self, count: int) -> "Begins":
        return Begins(*(column[:count] for column in self))


class Ends(NamedTuple):
    at: Ints
    ts: Ints
    id: Ints
    dur_ns: Ints

    def first(self, count: int) -> "Ends":
        return Ends(*(column[:count] for column in self))


class Calls:
    """The events of one chunk. Raises FormatError for a number that no event could hold."""

    def __init__(self, columns: Columns, others: list[Event]) -> None:
        order = np.frombuffer(columns.order, np.uint8)
        self.kinds, self.others = columns.kinds, others
        self.others_at: list[int] = (order == OTHER).nonzero()[0].tolist()
        self._order = columns.order
        self._begins = _table((order == BEGIN).nonzero()[0], columns.begins, len(BEGIN_FIELDS))
        self._ends = _table((order == END).nonzero()[0], columns.ends, len(END_FIELDS))
        begins, ends = self._begins, self._ends
        # Without a sign, a negative number is a very large one.
        largest = begins.view(np.uint64).max(axis=1, initial=0).tolist()
        largest += ends[1:-1].view(np.uint64).max(axis=1, initial=0).tolist()
        largest.append(int((ends[-1] - NO_DURATION).view(np.uint64).max(initial=0)) + NO_DURATION)
        if max(largest) > LARGEST_NUMBER or (begins.size and largest[1] >= len(self.kinds)):
            raise FormatError("damaged events message: a number in its columns is out of range")

    def __len__(self) -> int:
        return len(self._order)

    @property
    def newest_ns(self) -> int:
        """The time of the last event."""
        return self.events(len(self) - 1, len(self))[0].ts

    def between(self, start: int, stop: int) -> tuple[Begins, Ends]:
        begins, ends = self._rows(start, stop)
        return Begins(*begins), Ends(*ends)

    def first_end_from(self, span_id: int, start: int, stop: int) -> int:
        """The place of the first end of that span or a later one, or else `stop`."""
        ends = Ends(*self._rows(start, stop)[1])
        return int(ends.at[ends.id >= span_id].min(initial=stop))

    def others_between(self, start: int, stop: int) -> list[Event]:
        return self.others[bisect_left(self.others_at, start) : bisect_left(self.others_at, stop)]

    def begin(self, kind: int, ts: int, span_id: int, seq: int) -> Begin:
        like = self.kinds[kind]
        return Begin(
            ts, span_id, like.cat, like.name, like.group, seq, like.peer, like.bytes, like.dtype
        )

    def events(self, start: int, stop: int) -> list[Event]:
        begins, ends = self._rows(start, stop)
        sources: dict[int, Iterator[Event]] = {
            BEGIN: map(self.begin, *begins[1:].tolist()),
            END: map(_end, *ends[1:].tolist()),
            OTHER: iter(self.others_between(start, stop)),
        }
        return [next(sources[code]) for code in self._order[start:stop]]

    def _rows(self, start: int, stop: int) -> tuple[Ints, Ints]:
        first_begin, last_begin = self._begins[0].searchsorted((start, stop)).tolist()
        first_end, last_end = self._ends[0].searchsorted((start, stop)).tolist()
        return self._begins[:, first_begin:last_begin], self._ends[:, first_end:last_end]


def _table(places: Ints, packed: bytes, fields: int) -> Ints:
    """A row for the places, and one for each field."""
    planes = np.frombuffer(packed, np.uint8).reshape(fields, NUMBER_BYTES, len(places))
    table = np.empty((fields + 1, len(places)), "<i8")
    table[0] = places
    digits = table.view(np.uint8).reshape(fields + 1, len(places), NUMBER_BYTES)[1:]
    for byte in range(NUMBER_BYTES):
        digits[:, :, byte] = planes[:, byte]
    return table


def _end(ts: int, span_id: int, dur_ns: int) -> End:
    return End(ts, span_id, None, None if dur_ns == NO_DURATION else dur_ns)
