"""Finds the begin of each end by its correlation ID, on arrays."""

import numpy as np

from rankwatch.events import LARGEST_NUMBER
from rankwatch.streams.join.calls import AT, ID, KIND, SEQ, TS
from rankwatch.streams.tables.arrays import Ints, largest, leading, smallest

_LONGEST_NS = 1 << 49
"""Six days. A stretch's calls of that length still add up within 64 bits."""
_LAST_ROW = np.array([[LARGEST_NUMBER], [0], [LARGEST_NUMBER], [LARGEST_NUMBER + 1], [0]])
"""A call that never begins, with an id above all others."""


class Pairs:
    """The arrays have an item for each end, and hold good for the first `count` of them."""

    def __init__(self, queued: Ints, begins: Ints, ends: Ints) -> None:
        """The ids of `queued` and then `begins` must rise."""
        self.table = table = np.concatenate((queued, begins, _LAST_ROW), axis=1)
        self.at, self.ts, self.id, self.timed = ends[0], ends[1], ends[2], ends[3]
        count = len(self.at)
        if table[ID, :count].tobytes() == self.id.tobytes():  # They end as they began.
            self.turns = self.oldest = np.arange(table.shape[1])
            begun, oldest = table[:, :count], table[:, 1 : count + 1]
        else:
            rows = self._search()
            count = len(rows)
            begun, oldest = table.take(rows, axis=1), table[: TS + 1].take(self.oldest[1:], axis=1)
        at, ts, timed = self.at[:count], self.ts[:count], self.timed[:count]
        self.kind, self.seq = begun[KIND], begun[SEQ]
        took_ns = timed - 1
        if count and smallest(took_ns) < 0:
            took_ns = np.where(timed, took_ns, np.maximum(ts - begun[TS], 0))
        self.took_ns: Ints = np.minimum(took_ns, ts)
        self.start_ns: Ints = ts - self.took_ns
        self.oldest_ns: Ints = np.where(oldest[AT] < at, oldest[TS], LARGEST_NUMBER)
        """When the oldest call that is open after this end began."""
        self.count = leading(begun[AT] < at)
        if count and largest(self.took_ns) >= _LONGEST_NS:
            self.count = min(self.count, leading(self.took_ns < _LONGEST_NS))

    def _search(self) -> Ints:
        """The row of each end, up to the first that has none, or repeats another."""
        ids = self.table[ID]
        rows: Ints = ids.searchsorted(self.id)
        turn = np.arange(len(rows))
        self.turns = np.full(len(ids), len(rows))
        """For each row, how many ends come before its own."""
        np.minimum.at(self.turns, rows, turn)
        rows = rows[: leading((ids.take(rows) == self.id) & (self.turns.take(rows) == turn))]
        later = np.concatenate((rows, [leading(self.turns < len(rows))]))
        self.oldest = np.minimum.accumulate(later[::-1])[::-1]
        """For each number of ends, the first row that is not among them."""
        return rows
