"""Reads the columns of a chunk as arrays, and gives any part of them back as events."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from rankwatch.columns import BEGIN, END, NUMBER_BYTES, OTHER, Column, Columns
from rankwatch.errors import FormatError
from rankwatch.events import LARGEST_NUMBER, Begin, End, Event
from rankwatch.streams.tables.arrays import Flags, Ints, largest, smallest

AT, KIND, TS, ID, SEQ = range(5)
"""The fields of a table of begins."""


class Calls:
    """The events of one chunk. Raises FormatError for a number that no event could hold."""

    def __init__(self, columns: Columns, others: list[Event]) -> None:
        order = np.frombuffer(columns.order, np.uint8)
        self.kinds, self.others = columns.kinds, others
        self.others_at: list[int] = (order == OTHER).nonzero()[0].tolist()
        self._order = columns.order
        most = LARGEST_NUMBER
        self._begins = _table(order == BEGIN, columns.begins, len(self.kinds) - 1, most, most, most)
        self._ends = _table(order == END, columns.ends, most, most, most + 1)

    def __len__(self) -> int:
        return len(self._order)

    @property
    def newest_ns(self) -> int:
        """The time of the last event."""
        if self._order[-1] == OTHER:
            return self.others[-1].ts
        return self._begins.item(TS, -1) if self._order[-1] == BEGIN else self._ends.item(1, -1)

    def between(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The tables of begins and of ends. The first field of each is the events' places."""
        if stop - start == len(self._order):
            return self._begins, self._ends
        first_begin, last_begin = self._begins[AT].searchsorted((start, stop)).tolist()
        first_end, last_end = self._ends[AT].searchsorted((start, stop)).tolist()
        return self._begins[:, first_begin:last_begin], self._ends[:, first_end:last_end]

    def others_between(self, start: int, stop: int) -> list[tuple[int, Event]]:
        """Each with its place."""
        part = slice(bisect_left(self.others_at, start), bisect_left(self.others_at, stop))
        return list(zip(self.others_at[part], self.others[part], strict=True))

    def events(self, start: int, stop: int) -> list[Event]:
        begins, ends = self.between(start, stop)
        kinds, *numbers = begins[KIND:].tolist()
        sources: dict[int, Iterator[Event]] = {
            BEGIN: map(begin_like, map(self.kinds.__getitem__, kinds), *numbers),
            END: map(end_of, *ends[1:].tolist()),
            OTHER: (event for _, event in self.others_between(start, stop)),
        }
        return [next(sources[code]) for code in self._order[start:stop]]


def begin_like(like: Begin, ts: int, span_id: int, seq: int) -> Begin:
    return Begin(
        ts, span_id, like.cat, like.name, like.group, seq, like.peer, like.bytes, like.dtype
    )


def end_of(ts: int, span_id: int, timed: int) -> End:
    return End(ts, span_id, None, timed - 1 if timed else None)


def _table(is_row: Flags, columns: list[Column], *limits: int) -> Ints:
    """The places of the rows, and then the numbers of each column."""
    places = is_row.nonzero()[0]
    count = len(places)
    if not count:
        return np.empty((len(columns) + 1, 0), np.int64)
    fields = [bytearray(count * NUMBER_BYTES)]
    for column in columns:
        data, planes = bytearray(column.shared.rjust(NUMBER_BYTES, b"\0")) * count, column.planes
        for byte in range(NUMBER_BYTES - len(column.shared)):
            data[byte::NUMBER_BYTES] = planes[byte * count : (byte + 1) * count]
        fields.append(data)
    table: Ints = np.ndarray((len(fields), count), "<i8", bytearray().join(fields))
    table[AT] = places
    for field, (column, limit) in enumerate(zip(columns, limits, strict=True), 1):
        may_pass = int.from_bytes(column.shared.rjust(NUMBER_BYTES, b"\xff"), "little") > limit
        if may_pass and (largest(table[field]) > limit or smallest(table[field]) < 0):
            raise FormatError("damaged events message: a number in its columns is out of range")
    return table
