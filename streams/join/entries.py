"""The begins of a stretch: which of them are ordinary, and what they do to their lanes."""

import numpy as np

from rankwatch.events import Begin
from rankwatch.limits import MAX_OPEN_SPANS
from rankwatch.streams.join.calls import AT, ID, KIND, SEQ, TS
from rankwatch.streams.join.lanes import LaneState
from rankwatch.streams.join.repeats import Repeats
from rankwatch.streams.join.state import ProcessState
from rankwatch.streams.tables.arrays import Ints, largest, leading

_UNKNOWN = -1


class Entries:
    def __init__(
        self, process: ProcessState, kinds: list[Begin], lanes: list[LaneState | None], table: Ints
    ) -> None:
        """`lanes` has the lane of each kind, if the process has shown it."""
        self._process, self._kinds, self._lanes, self._table = process, kinds, lanes, table
        self._numbers = numbers = [lane.index if lane else _UNKNOWN for lane in lanes]
        self._order = np.array(numbers, np.int16).take(table[KIND]).argsort(kind="stable")
        """The rows, lane by lane. Those of unknown lanes come first."""
        self._by_lane = sorted(range(len(kinds)), key=numbers.__getitem__)
        self._counts: list[int] = np.bincount(table[KIND], minlength=len(kinds)).tolist()
        self.repeats: Repeats | None = None
        self.eventful: list[int] = []
        """The rows that may end a repeat of the call pattern, or change it."""

    def count_ordinary(self, spans_at: list[int]) -> int:
        """How many come before the first that is not. Each span begun between them takes an id."""
        process, ids = self._process, self._table[ID]
        expected = np.arange(process.last_id + 1, process.last_id + 1 + len(ids))
        for place in spans_at:
            expected[self._table[AT].searchsorted(place) :] += 1
        count = min(leading(ids == expected), MAX_OPEN_SPANS - process.open_calls)
        for span_id in process.early_ends:  # Such an end must be applied with its begin.
            if span_id > process.last_id:
                count = min(count, int(expected.searchsorted(span_id)))
        if count > 0:
            count = min(count, self._count_in_sequence())
        if count <= 0 or process.pattern is None:
            return max(count, 0)
        if process.pattern.anchor is None:
            return 0
        kinds = zip(self._numbers, self._kinds, strict=True)
        calls = [(lane, kind.name, kind.bytes) for lane, kind in kinds]
        self.repeats = Repeats(process.pattern, calls, self._table[:, :count])
        count, self.eventful = self.repeats.foresee()
        return count

    def _count_in_sequence(self) -> int:
        """How many come before the first that is not the next of its lane."""
        offsets, counts, rows = [], [], 0
        previous, offset = None, -len(self._order)  # No call of an unknown lane is in sequence.
        for kind in self._by_lane:
            if (lane := self._lanes[kind]) and lane is not previous:
                previous, offset = lane, lane.entered - rows
            offsets.append(offset)
            counts.append(self._counts[kind])
            rows += counts[-1]
        expected = np.array(offsets).repeat(counts) + np.arange(rows)
        in_sequence = self._table[SEQ].take(self._order) == expected
        return rows if leading(in_sequence) == rows else int(self._order[~in_sequence].min())

    def apply(self, count: int) -> None:
        """Enters the first `count` in their lanes."""
        process, kinds, kind_of = self._process, self._kinds, self._table[KIND]
        order, counts = self._order, self._counts
        if count < len(order):
            order = order[order < count]
            counts = np.bincount(kind_of[:count], minlength=len(kinds)).tolist()
        codes = [0] * len(kinds)
        used = [(k, lane) for k in self._by_lane if counts[k] and (lane := self._lanes[k])]
        ends: dict[int, tuple[LaneState, int]] = {}
        rows = 0
        for kind, lane in used:
            rows += counts[kind]
            ends[lane.index] = lane, rows
            if lane.peer is None:
                codes[kind] = lane.code(kinds[kind])
        kind_of = kind_of.take(order)
        recent, first = np.array(codes).take(kind_of), 0
        for lane, end in ends.values():
            lane.entered += end - first
            if lane.peer is None:
                lane.recent += recent[first:end].tolist()
                lane.model, lane.model_code = kinds[kind_of.item(end - 1)], lane.recent[-1]
            first = end
        process.progress_ns = max(process.progress_ns, largest(self._table[TS, :count]))
        if self.repeats:
            self.repeats.note(count)
