"""Joins begins with their ends by correlation ID, on arrays.

A stretch is a run of ordinary calls: ids and sequence numbers count up, each end has its begin, and
no step closes. It leaves a process exactly as `ProcessState.apply` would. Any other event ends the
stretch, and goes through that method.
"""

from functools import cached_property

import numpy as np

from rankwatch.columns import FEWEST_EVENTS, NO_DURATION, in_columns, suit_columns
from rankwatch.events import LARGEST_NUMBER, Begin, Event, Heartbeat
from rankwatch.limits import MAX_OPEN_SPANS
from rankwatch.streams.arrays import Ints, leading
from rankwatch.streams.join.calls import Calls
from rankwatch.streams.join.lanes import LaneKey, lane_key
from rankwatch.streams.join.repeats import Repeats
from rankwatch.streams.join.state import ProcessState
from rankwatch.streams.rows import packed

_MOST_EVENTS = 8192
_LONGEST_NS = 1 << 49
"""Six days. So many calls of that length still add up within 64 bits."""
_NEW = -1
"""The tally of a call whose lane or operation the process has yet to show."""


def join_events(process: ProcessState, events: list[Event]) -> None:
    """For events that did not come as columns, as from an older producer."""
    if suit_columns(events):
        join_calls(process, Calls(*in_columns(events)))
    else:
        process.apply(events)


def join_calls(process: ProcessState, calls: Calls) -> None:
    others = zip(calls.others_at, calls.others, strict=True)
    breaks = [at for at, event in others if type(event) is not Heartbeat]
    applied = start = 0
    for stop in [*breaks, len(calls)]:
        while stop - start >= _worth_it(process):
            if applied < start:
                process.apply(calls.events(applied, start))
                applied = start
            until = min(stop, start + _MOST_EVENTS)
            if pending := process.marker.pending:
                until = calls.first_end_from(pending[0].fence, start, until)  # It closes a step.
            if until - start < _worth_it(process):
                start = until + 1
                continue
            applied = _Stretch(process, calls, start, until).join()
            # After a short stretch the next is likely short too, and not worth trying at once.
            start = applied + (1 if applied - start >= FEWEST_EVENTS // 2 else FEWEST_EVENTS)
        start = max(start, stop + 1)
    if applied < len(calls):
        process.apply(calls.events(applied, len(calls)))


def _worth_it(process: ProcessState) -> int:
    """The fewest events that are joined faster on arrays, where each open call takes a row."""
    return FEWEST_EVENTS + len(process.calls)


class _Stretch:
    def __init__(self, process: ProcessState, calls: Calls, start: int, stop: int) -> None:
        self._process, self._calls = process, calls
        self._start, self._stop = start, stop
        self._begins, self._ends = calls.between(start, stop)
        self._tallies: dict[tuple[str, LaneKey], int] = {}
        """Numbers the pairs of an operation and a lane, under which ended calls are added up."""
        self._keys = [lane_key(kind) for kind in calls.kinds]
        tallies = map(self._tally, calls.kinds, self._keys)
        self._tally_of_kind = np.fromiter(tallies, np.int64, len(self._keys))

    def join(self) -> int:
        """Applies the events up to the first that is not ordinary, and returns its place."""
        self._open_before = list(self._process.calls)
        if self._open_before != sorted(self._open_before):
            return self._start  # A begin came late.
        begins = self._begins
        if (count := self._count_ordinary_begins()) < len(begins.at):
            self._stop_at(int(begins.at[count]))
        if self._stop == self._start:
            return self._start
        self._pair()
        if len(self._begins.at):
            self._apply_begins()
        if len(self._ends.at):
            self._apply_ends()
        self._update_open_calls()
        self._process.apply(self._calls.others_between(self._start, self._stop))
        return self._stop

    def _tally(self, begin: Begin, key: LaneKey) -> int:
        if key not in self._process.lanes or begin.name not in self._process.operations:
            return _NEW
        return self._tallies.setdefault((begin.name, key), len(self._tallies))

    def _stop_at(self, stop: int) -> None:
        self._stop = stop
        self._begins = self._begins.first(int(self._begins.at.searchsorted(stop)))
        self._ends = self._ends.first(int(self._ends.at.searchsorted(stop)))

    def _count_ordinary_begins(self) -> int:
        process, begins = self._process, self._begins
        next_id = process.last_id + 1
        ordinary = begins.id == np.arange(next_id, next_id + len(begins.id))
        ordinary &= self._tally_of_kind[begins.kind] != _NEW
        # An end that came early must be applied with its begin.
        early = [span_id - next_id for span_id in process.early_ends if span_id >= next_id]
        count = min(leading(ordinary), MAX_OPEN_SPANS - len(process.calls), *early)
        if count > 0:
            count = min(count, self._count_in_sequence())
        if count > 0 and self._repeats:
            count = min(count, self._repeats.count_uneventful())
        return max(count, 0)

    @cached_property
    def _by_lane(self) -> tuple[list[LaneKey], Ints, Ints]:
        """The lanes, the lane of each begin, and the begins' indexes in the order of the lanes."""
        numbers: dict[LaneKey, int] = {}
        of_kind = [numbers.setdefault(key, len(numbers)) for key in self._keys]
        lane = np.array(of_kind, np.int64)[self._begins.kind]
        return list(numbers), lane, lane.argsort(kind="stable")

    def _count_in_sequence(self) -> int:
        """How many begins come before the first that is not the next of its lane."""
        keys, lane, order = self._by_lane
        lanes = self._process.lanes
        entered = np.array([lanes[key].entered if key in lanes else 0 for key in keys], np.int64)
        counts = np.bincount(lane, minlength=len(keys))
        expected = (entered - counts.cumsum() + counts).repeat(counts) + np.arange(len(lane))
        return int(order[self._begins.seq[order] != expected].min(initial=len(lane)))

    @cached_property
    def _repeats(self) -> Repeats | None:
        process = self._process
        if process.pattern is None:
            return None
        lanes = [process.lanes[key].index if key in process.lanes else _NEW for key in self._keys]
        kinds = zip(lanes, self._calls.kinds, strict=True)
        return Repeats(process.pattern, [(n, k.name, k.bytes) for n, k in kinds], self._begins)

    def _pair(self) -> None:
        """Finds each end's begin, among the calls that were open before and those begun here."""
        process, begins, ends = self._process, self._begins, self._ends
        tallies, before = self._tallies, len(process.calls)
        numbers: list[int] = []
        for span_id, (begin, key) in process.calls.items():
            known = tallies.get((begin.name, key))
            numbers += self._tally(begin, key) if known is None else known, begin.ts, span_id
            numbers.append(begin.seq or 0)
        # A row for each call, and a last one for the ends whose id is above all others.
        table = np.empty((5, before + len(begins.at) + 1), np.int64)
        table[0, :before] = -1
        table[1:, :before] = np.frombuffer(packed(numbers), "<i8").reshape(before, 4).T
        for field, column in enumerate((begins.at, self._tally_of_kind[begins.kind], *begins[2:])):
            table[field, before:-1] = column
        table[:, -1] = (0, _NEW, 0, LARGEST_NUMBER + 1, 0)

        row = table[3].searchsorted(ends.id)
        at, tally, begun_ns, span_id, seq = (column[row] for column in table)
        turn = np.arange(len(row))
        first_end = np.full(table.shape[1], len(row))
        np.minimum.at(first_end, row, turn)
        start_ns = np.where(ends.dur_ns == NO_DURATION, begun_ns, ends.ts - ends.dur_ns)
        start_ns = np.minimum(np.maximum(start_ns, 0), ends.ts)

        ordinary = (span_id == ends.id) & (at < ends.at) & (first_end[row] == turn)
        ordinary &= (tally != _NEW) & (ends.ts - start_ns < _LONGEST_NS)
        if (count := leading(ordinary)) < len(row):
            self._stop_at(int(ends.at[count]))
        rows = before + len(self._begins.at)
        self._is_open = first_end[:rows] >= count
        # After each end, the oldest open call is the first row that ends later, or not here.
        later = np.concatenate((row[1:count], [leading(~self._is_open)]))[:count]
        oldest = np.minimum.accumulate(later[::-1])[::-1]
        has_begun = (oldest < rows) & (table[0][oldest] < ends.at[:count])
        oldest_ns = np.where(has_begun, table[2][oldest], LARGEST_NUMBER)
        self._ended = tally[:count], start_ns[:count], seq[:count], oldest_ns

    def _apply_begins(self) -> None:
        process, begins, kinds = self._process, self._begins, self._calls.kinds
        keys, lane_of, order = self._by_lane
        count = len(begins.at)
        order = order[order < count]
        codes = np.zeros(len(kinds), np.int64)
        for kind in np.bincount(begins.kind).nonzero()[0].tolist():
            if kinds[kind].cat == "coll":
                codes[kind] = process.lanes[self._keys[kind]].code(kinds[kind])
        kind_of = begins.kind[order]
        recent, done = codes[kind_of].tolist(), 0
        for key, calls in zip(keys, np.bincount(lane_of[:count]).tolist(), strict=False):
            if calls:
                lane, done = process.lanes[key], done + calls
                lane.entered += calls
                if lane.peer is None:
                    lane.recent += recent[done - calls : done]
                    lane.model, lane.model_code = kinds[kind_of[done - 1]], recent[done - 1]
        process.last_call = self._calls.begin(*(int(column[-1]) for column in begins[1:]))
        process.last_id += count
        process.progress_ns = max(process.progress_ns, int(begins.ts.max()))
        if self._repeats:
            self._repeats.note(count)

    def _apply_ends(self) -> None:
        process, ends, marker = self._process, self._ends, self._process.marker
        tally, start_ns, seq, oldest_ns = self._ended
        took_ns = ends.ts - start_ns
        sums = np.zeros((4, len(self._tallies)), np.int64)
        sums[0] = np.bincount(tally, minlength=len(self._tallies))
        np.add.at(sums[1], tally, took_ns)
        np.maximum.at(sums[2], tally, took_ns)
        np.maximum.at(sums[3], tally, seq)
        for (name, key), row in zip(self._tallies, sums.T.tolist(), strict=True):
            count, total_ns, longest_ns, last_seq = row
            if count:
                totals, lane = process.operations[name], process.lanes[key]
                totals[:] = totals[0] + count, totals[1] + total_ns, max(totals[2], longest_ns)
                done = max(lane.done, last_seq + 1)
                lane.missed += done - lane.done - count
                lane.done = done
                lane.wait_ns += total_ns
        process.enqueues |= bool(ends.dur_ns.max() != NO_DURATION)
        process.last_done_id = max(process.last_done_id, int(ends.id.max()))
        process.progress_ns = max(process.progress_ns, int(ends.ts.max()))
        marker.waited_all(start_ns, ends.ts, oldest_ns)
        if not marker.saw_p2p:
            lanes = [process.lanes[key] for _, key in self._tallies]
            collective = np.array([lane.peer is None for lane in lanes])
            if (first := leading(collective[tally])) < len(tally):
                marker.first_p2p(lanes[tally[first]])

    def _update_open_calls(self) -> None:
        open_calls, before = self._process.calls, len(self._open_before)
        for span_id, is_open in zip(
            self._open_before, self._is_open[:before].tolist(), strict=True
        ):
            if not is_open:
                del open_calls[span_id]
        rows = self._is_open[before:].nonzero()[0]
        kinds, times, ids, seqs = (column[rows].tolist() for column in self._begins[1:])
        begins = map(self._calls.begin, kinds, times, ids, seqs)
        keys = map(self._keys.__getitem__, kinds)
        open_calls.update(zip(ids, zip(begins, keys, strict=True), strict=True))
