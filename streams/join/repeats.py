"""Follows a job's call pattern through a stretch of calls, on arrays.

Most pairs of calls recur far more often than the anchor, and so cannot replace it. For those,
`Pattern.observe` would only note where the pair was last seen, and so does this. The other calls
are eventful, and go through that method.
"""

import numpy as np

from rankwatch.streams.join.calls import KIND, SEQ, TS
from rankwatch.streams.join.pattern import ANCHOR_EXPIRES_NS, Call, Pattern
from rankwatch.streams.tables.arrays import Ints, leading, run_starts

_CALLS_PER_EVENTFUL = 16
"""Where eventful calls are more frequent, all are joined faster one by one."""


class Repeats:
    def __init__(self, pattern: Pattern, kinds: list[Call], begins: Ints) -> None:
        self._pattern, self._kinds, self._begins = pattern, kinds, begins
        self._position, self._noted = pattern.position, 0
        self._anchor, self._anchor_ts = (pattern.anchor, pattern.length), pattern.anchor_ts
        numbers: dict[Call, int] = {}
        known = [*kinds, pattern.previous]
        spelled = [
            [numbers.setdefault((call[0], call[1], None), len(numbers)) for call in known],
            [numbers.setdefault(call, len(numbers)) for call in known],
        ]
        # numpy sorts short numbers far faster.
        codes = np.array(spelled, np.min_scalar_type(len(numbers) ** 2))
        calls = codes.take(np.concatenate(([len(kinds)], begins[KIND])), axis=1)
        plain, sized = calls[:, :-1] * len(numbers) + calls[:, 1:]
        has_size = (sized != plain).nonzero()[0]
        pairs = np.concatenate((plain, sized.take(has_size)))
        order = pairs.argsort(kind="stable")
        pairs = pairs.take(order).astype(np.int64)
        self._rows: Ints = np.concatenate((np.arange(len(plain)), has_size)).take(order)
        """For each time that a pair occurs, the index of its second call. Pair by pair."""
        self._firsts = run_starts(pairs)
        """Where each pair's rows begin."""
        self._keys = pairs * len(plain) + self._rows
        self._bases = pairs.take(self._firsts) * len(plain)
        listed = list(numbers)
        halves = (divmod(pair, len(listed)) for pair in pairs.take(self._firsts).tolist())
        self._pairs = [(listed[first], listed[second]) for first, second in halves]

    def foresee(self) -> tuple[int, list[int]]:
        """How many of the calls can be followed here, and the eventful ones among them."""
        pattern, rows = self._pattern, self._rows
        count = leading(self._begins[TS] - pattern.anchor_ts <= ANCHOR_EXPIRES_NS)
        lengths = rows.copy()
        lengths[1:] -= rows[:-1]
        firsts = self._firsts.tolist()
        for pair, first, end in zip(self._pairs, firsts, [*firsts[1:], None], strict=True):
            if (seen := pattern.pairs.get(pair)) is None:
                count = min(count, rows.item(first))
            elif pair == pattern.anchor:
                lengths[first:end] = pattern.shortest_rival
            else:
                lengths[first] = pattern.position + rows.item(first) + 1 - seen.position
        eventful = sorted({*rows[lengths >= pattern.shortest_rival].tolist()})
        if len(eventful) > len(self._begins[TS]) // _CALLS_PER_EVENTFUL + 1:
            count = min(count, eventful[0])
        return count, [row for row in eventful if row < count]

    def observe(self, row: int) -> int | None:
        """Takes in the calls up to an eventful one. Returns what `Pattern.observe` does."""
        self.note(row)
        self._noted = row + 1
        _, kind, ts, _, seq = self._begins[:, row].tolist()
        lane, name, size = self._kinds[int(kind)]
        return self._pattern.observe(lane, name, size, seq, ts)

    @property
    def is_outdated(self) -> bool:
        """Whether the anchor has changed, so that `foresee` no longer holds."""
        pattern = self._pattern
        anchor = pattern.anchor, pattern.length
        return anchor != self._anchor or pattern.anchor_ts < self._anchor_ts

    def note(self, stop: int) -> None:
        """Takes in the calls before `stop`, of which those that are left are uneventful."""
        if stop <= self._noted:
            return
        pattern, begins = self._pattern, self._begins
        firsts = self._keys.searchsorted(self._bases + self._noted).tolist()
        ends = self._keys.searchsorted(self._bases + stop).tolist()
        for pair, first, end in zip(self._pairs, firsts, ends, strict=True):
            for at in range(max(first, end - 2), end):
                row = self._rows.item(at)
                position = self._position + row + 1
                pattern.pairs[pair].recur(begins.item(SEQ, row), position, begins.item(TS, row))
        pattern.position, self._noted = self._position + stop, stop
        pattern.previous = self._kinds[begins.item(KIND, stop - 1)]
