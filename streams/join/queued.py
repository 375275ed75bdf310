"""A process's open calls as a table, so that those enqueued far ahead need no object each."""

from collections.abc import Iterator

import msgspec
import numpy as np

from rankwatch.columns import NUMBER_BYTES
from rankwatch.events import Begin
from rankwatch.streams.join.calls import AT, KIND, SEQ, begin_like
from rankwatch.streams.join.lanes import LaneKey, LaneState, lane_key
from rankwatch.streams.tables.arrays import Ints

_FIELDS = SEQ + 1


class Queued(msgspec.Struct, gc=False):
    kinds: list[Begin]
    rows: bytes
    """A table of begins, in the order of their ids."""

    def __post_init__(self) -> None:
        if len(self.rows) % (_FIELDS * NUMBER_BYTES):
            raise ValueError("a table of open calls is cut short")

    @classmethod
    def of_table(cls, kinds: list[Begin], table: Ints) -> "Queued":
        """Keeps only the kinds that are in use, and changes `table` to match."""
        used = np.bincount(table[KIND]).nonzero()[0]
        table[AT], table[KIND] = -1, used.searchsorted(table[KIND])
        return cls([kinds[kind] for kind in used.tolist()], np.asarray(table, "<i8").tobytes())

    @classmethod
    def of_events(cls, calls: dict[int, tuple[Begin, LaneKey]]) -> "Queued":
        numbers: dict[tuple[object, ...], int] = {}
        kinds: list[Begin] = []
        rows: list[int] = []
        for call, key in calls.values():
            like = key, call.name, call.group, call.peer, call.bytes, call.dtype
            if (kind := numbers.setdefault(like, len(kinds))) == len(kinds):
                kinds.append(call)
            rows += -1, kind, call.ts, call.id, call.seq or 0
        return cls(kinds, np.array(rows, "<i8").reshape(-1, _FIELDS).T.tobytes())

    @property
    def count(self) -> int:
        return len(self.rows) // (_FIELDS * NUMBER_BYTES)

    def table(self) -> Ints:
        table: Ints = np.ndarray((_FIELDS, self.count), "<i8", self.rows)
        return table

    def as_events(self) -> dict[int, tuple[Begin, LaneKey]]:
        kinds, times, ids, seqs = self.table()[KIND:].tolist()
        begins = map(begin_like, map(self.kinds.__getitem__, kinds), times, ids, seqs)
        keys = map([lane_key(kind) for kind in self.kinds].__getitem__, kinds)
        return dict(zip(ids, zip(begins, keys, strict=True), strict=True))

    def oldest(self, lanes: dict[LaneKey, LaneState], most: int) -> Iterator[tuple[Begin, LaneKey]]:
        """The first few calls of each lane, among those that no completed call has passed."""
        table, keys = self.table(), [lane_key(kind) for kind in self.kinds]
        room = dict.fromkeys(keys, most)
        for row, kind in enumerate(table[KIND].tolist()):
            if (key := keys[kind]) in room and table.item(SEQ, row) >= lanes[key].done:
                yield begin_like(self.kinds[kind], *table[KIND + 1 :, row].tolist()), key
                room[key] -= 1
                if not room[key]:
                    del room[key]
                    if not room:
                        return
