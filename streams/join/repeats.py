"""Follows a job's call pattern through a stretch of calls, on arrays.

Most pairs of calls recur far more often than the anchor, and so cannot replace it. For those,
`Pattern.observe` would only note where the pair was last seen, and so does this.
"""

import numpy as np

from rankwatch.streams.arrays import leading, run_starts
from rankwatch.streams.join.calls import Begins
from rankwatch.streams.join.pattern import ANCHOR_EXPIRES_NS, Call, Pattern


class Repeats:
    def __init__(self, pattern: Pattern, kinds: list[Call], begins: Begins) -> None:
        self._pattern, self._kinds, self._begins = pattern, kinds, begins
        numbers: dict[Call, int] = {}
        spelled = [
            (
                numbers.setdefault((call[0], call[1], None), len(numbers)),
                numbers.setdefault(call, len(numbers)),
            )
            for call in (*kinds, pattern.previous)
        ]
        self._calls = list(numbers)
        calls = np.array(spelled, np.int64)[np.concatenate(([len(kinds)], begins.kind))].T
        plain, sized = calls[:, :-1] * len(numbers) + calls[:, 1:]
        has_size = (sized != plain).nonzero()[0]
        pairs = np.concatenate((plain, sized[has_size]))
        order = pairs.argsort(kind="stable")
        self._pairs = pairs[order]
        self._rows = np.concatenate((np.arange(len(plain)), has_size))[order]
        """For each time that a pair occurs, the index of its second call."""

    def count_uneventful(self) -> int:
        """How many calls come before the first that ends a repeat, or may change the anchor."""
        pattern, rows = self._pattern, self._rows
        if pattern.anchor is None:
            return 0
        count = leading(self._begins.ts - pattern.anchor_ts <= ANCHOR_EXPIRES_NS)
        lengths = np.diff(rows, prepend=0)
        firsts = run_starts(self._pairs)
        for at, number, row in zip(
            firsts.tolist(), self._pairs[firsts].tolist(), rows[firsts].tolist(), strict=True
        ):
            pair = self._pair(number)
            if pair == pattern.anchor or pair not in pattern.pairs:
                count = min(count, row)
            else:
                lengths[at] = pattern.position + row + 1 - pattern.pairs[pair].position
        return int(rows[lengths >= pattern.shortest_rival].min(initial=count))

    def note(self, count: int) -> None:
        """Take in the first `count` calls, which are uneventful."""
        pattern, begins = self._pattern, self._begins
        taken = self._rows < count
        pairs, rows = self._pairs[taken], self._rows[taken]
        firsts = run_starts(pairs).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(pairs)], strict=True):
            seen = pattern.pairs[self._pair(int(pairs[first]))]
            for row in rows[max(first, end - 2) : end].tolist():
                seen.recur(int(begins.seq[row]), pattern.position + row + 1, int(begins.ts[row]))
        pattern.position += count
        pattern.previous = self._kinds[begins.kind[count - 1]]

    def _pair(self, number: int) -> tuple[Call, Call]:
        first, second = divmod(number, len(self._calls))
        return self._calls[first], self._calls[second]
