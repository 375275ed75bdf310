"""Adds the ended calls of a stretch to a process's totals, its lanes and its mark in progress."""

from collections.abc import Iterable

import numpy as np

from rankwatch.events import Begin
from rankwatch.streams.join.lanes import LaneState
from rankwatch.streams.join.pairs import Pairs
from rankwatch.streams.join.state import ProcessState
from rankwatch.streams.tables.arrays import largest, leading

_FEW_ENDS = 12
"""Fewer are added up faster without arrays."""


class Tally:
    def __init__(
        self, process: ProcessState, kinds: list[Begin], lanes: list[LaneState | None], pairs: Pairs
    ) -> None:
        self._process, self._pairs, self._lanes = process, pairs, lanes
        self._totals = [process.operations.get(kind.name) for kind in kinds]
        self.done = 0
        """How many ends have been added."""

    def count_ordinary(self) -> int:
        """How many ends come before the first that is unpaired, or of a new operation."""
        if None not in self._totals:
            return self._pairs.count
        known = np.array([totals is not None for totals in self._totals])
        return leading(known.take(self._pairs.kind[: self._pairs.count]))

    def add_until(self, stop: int) -> None:
        if stop == self.done:
            return
        process, pairs, marker = self._process, self._pairs, self._process.marker
        part, self.done = slice(self.done, stop), stop
        kind, took_ns, seq = pairs.kind[part], pairs.took_ns[part], pairs.seq[part]
        starts, ends, oldest_ns = pairs.start_ns[part], pairs.ts[part], pairs.oldest_ns[part]
        if len(kind) < _FEW_ENDS:
            took = took_ns.tolist()
            self._add(zip(kind.tolist(), [1] * len(took), took, took, seq.tolist(), strict=True))
            for wait in zip(starts.tolist(), ends.tolist(), took, oldest_ns.tolist(), strict=True):
                marker.waited(*wait)
        else:
            kinds = len(self._lanes)
            sums = np.zeros((3, kinds), np.int64)
            np.add.at(sums[0], kind, took_ns)
            np.maximum.at(sums[1], kind, took_ns)
            np.maximum.at(sums[2], kind, seq)
            counts = np.bincount(kind, minlength=kinds).tolist()
            self._add(zip(range(kinds), counts, *sums.tolist(), strict=True))
            marker.waited_all(starts, ends, oldest_ns)
        process.last_done_id = max(process.last_done_id, largest(pairs.id[part]))
        if not marker.saw_p2p:
            collective = [not lane or lane.peer is None for lane in self._lanes]
            first = len(kind) if all(collective) else leading(np.array(collective).take(kind))
            if first < len(kind) and (lane := self._lanes[kind[first]]):
                marker.first_p2p(lane)

    def _add(self, sums: Iterable[tuple[int, ...]]) -> None:
        for kind, count, total_ns, longest_ns, last_seq in sums:
            if count and (totals := self._totals[kind]) and (lane := self._lanes[kind]):
                totals[0] += count
                totals[1] += total_ns
                if longest_ns > totals[2]:
                    totals[2] = longest_ns
                if last_seq >= lane.done:
                    lane.missed += last_seq + 1 - lane.done
                    lane.done = last_seq + 1
                lane.missed -= count
                lane.wait_ns += total_ns

    def finish(self) -> None:
        process, pairs = self._process, self._pairs
        if self.done:
            process.enqueues = process.enqueues or largest(pairs.timed[: self.done]) > 0
            process.progress_ns = max(process.progress_ns, largest(pairs.ts[: self.done]))
