"""A chunk's begins and ends as columns of numbers, which the join takes without an object for each.

Producers write them with the standard library alone. `streams/join/calls.py` reads them.
"""

import struct

import msgspec

from rankwatch.events import Begin, End, Event

OTHER, BEGIN, END = range(3)
BEGIN_FIELDS = ("kind", "ts", "id", "seq")
END_FIELDS = ("ts", "id", "timed")
"""`timed` is `dur_ns` plus one, or 0 without it."""
NUMBER_BYTES = 8
FEWEST_EVENTS = 128
"""Fewer are joined faster one by one."""

_MOST_SPANS = 3
"""Of steps, phases and the like among `FEWEST_EVENTS` events. Each interrupts the array join."""
_CALLS = frozenset({"coll", "p2p"})


class Column(msgspec.Struct, array_like=True, gc=False):
    """Numbers of 64 bits, as planes: the lowest byte of every number, then the next."""

    planes: bytes
    """Up to the highest byte in which the numbers differ."""
    shared: bytes
    """The bytes above that."""

    def __post_init__(self) -> None:
        if len(self.shared) > NUMBER_BYTES:
            raise ValueError("a column's numbers are too long")


class Columns(msgspec.Struct):
    """`begins` and `ends` are tables, with a column for each of their fields."""

    order: bytes
    """`BEGIN`, `END` or `OTHER` for each event. The others are in the chunk's `events`."""
    kinds: list[Begin]
    """One call of each kind. The others differ from it only in `ts`, `id` and `seq`."""
    begins: list[Column]
    """The begins of collectives, sends and receives."""
    ends: list[Column]
    """All ends without an error. Only the join knows which span each one closes."""

    def __post_init__(self) -> None:
        for table, code, fields in (
            (self.begins, BEGIN, BEGIN_FIELDS),
            (self.ends, END, END_FIELDS),
        ):
            rows = self.order.count(code)
            fitting = [c for c in table if len(c.planes) == rows * (NUMBER_BYTES - len(c.shared))]
            if not len(fitting) == len(table) == len(fields):
                raise ValueError("a table of columns does not fit their order")
        if any(kind.cat not in _CALLS for kind in self.kinds):
            raise ValueError("columns hold a begin that is no call")

    @property
    def rows(self) -> int:
        return self.order.count(BEGIN) + self.order.count(END)


def suit_columns(events: list[Event]) -> bool:
    """Whether the events are many, and mostly calls, to judge by the first of them."""
    if len(events) < FEWEST_EVENTS:
        return False
    spans = [e for e in events[:FEWEST_EVENTS] if type(e) is Begin and e.seq is None]
    return len(spans) <= _MOST_SPANS


def in_columns(events: list[Event]) -> tuple[Columns, list[Event]]:
    """The columns, and the events that have no place in them."""
    order: list[int] = []
    numbers: dict[tuple[object, ...], int] = {}
    kinds: list[Begin] = []
    begins: list[int] = []
    ends: list[int] = []
    others = []
    for event in events:
        if type(event) is End:
            if event.error is None:
                order.append(END)
                ends.append(event.ts)  # Three appends are faster than adding a tuple.
                ends.append(event.id)
                ends.append(0 if event.dur_ns is None else event.dur_ns + 1)
                continue
        elif type(event) is Begin and event.seq is not None and event.step is None:
            key = event.cat, event.name, event.group, event.peer, event.bytes, event.dtype
            kind = numbers.get(key)
            if kind is None and event.cat in _CALLS:
                kind = numbers[key] = len(kinds)
                kinds.append(event)
            if kind is not None:
                order.append(BEGIN)
                begins.append(kind)
                begins.append(event.ts)
                begins.append(event.id)
                begins.append(event.seq)
                continue
        order.append(OTHER)
        others.append(event)
    tables = _packed(begins, len(BEGIN_FIELDS)), _packed(ends, len(END_FIELDS))
    return Columns(bytes(order), kinds, *tables), others


def _packed(rows: list[int], fields: int) -> list[Column]:
    data = struct.pack(f"<{len(rows)}q", *rows)
    width, count = fields * NUMBER_BYTES, len(rows) // fields
    columns, zeros = [], bytes(count)
    for first in range(0, width, NUMBER_BYTES):
        end = first + NUMBER_BYTES
        while end > first and (
            (plane := data[end - 1 :: width]) == zeros or plane == plane[:1] * count
        ):
            end -= 1
        planes = [data[byte::width] for byte in range(first, end)]
        columns.append(Column(b"".join(planes), data[end : first + NUMBER_BYTES]))
    return columns
