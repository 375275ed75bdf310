"""Infers who waits from a source that shows only enqueues."""

from collections.abc import Mapping

from msgspec.structs import replace

from rankwatch.events import UNKNOWN_CALL, Begin
from rankwatch.streams.detect.base.groups import Groups
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.windows import OPPOSITE, Lane, OpenCall


def with_inferred_calls(ranks: Mapping[int, Rank], groups: Groups) -> dict[int, Rank]:
    """Copies of the ranks, each inside the first call that one of its partners has not enqueued."""
    partners = _Partners(ranks, groups)
    copies = {}
    for number, rank in ranks.items():
        window = replace(rank.window, lanes=list(rank.window.lanes), calls=[])
        for index, lane in enumerate(window.lanes):
            if (reached := partners.reached(number, lane)) is None:
                continue
            seq, name = reached
            window.lanes[index] = replace(lane, done=min(seq, lane.entered))
            if lane.entered > seq:
                cat = "coll" if lane.peer is None else "p2p"
                begin = Begin(window.progress_ns, index, cat, name, lane.name, seq, lane.peer)
                window.calls.append(OpenCall(index, begin, passed=False))
        copies[number] = replace(rank, window=window)
    return copies


class _Partners:
    def __init__(self, ranks: Mapping[int, Rank], groups: Groups) -> None:
        self._ranks, self._groups = ranks, groups
        self._entered: dict[tuple[int, str, str, int | None], int] = {
            (number, lane.op, lane.name, lane.peer): lane.entered
            for number, rank in ranks.items()
            for lane in rank.window.lanes
        }
        self._by_group: dict[str, int] = {}

    def reached(self, number: int, lane: Lane) -> tuple[int, str] | None:
        """The number and name of the first call that not all partners have enqueued.

        None where the partners are unknown.
        """
        if lane.peer is not None:
            if lane.peer not in self._ranks:
                return None
            return self._entered.get((lane.peer, OPPOSITE[lane.op], lane.name, number), 0), lane.op
        digest = self._groups.find(lane, number)
        if digest is None:
            return None
        group = self._groups.by_digest[digest]
        if digest not in self._by_group:
            seen = (member for member in group.members if member in self._ranks)
            counts = (self._entered.get((member, "coll", lane.name, None), 0) for member in seen)
            self._by_group[digest] = min(counts, default=lane.entered)
        seq = self._by_group[digest]
        known = group.base <= seq < group.base + len(group.reference)
        return seq, (group.reference[seq - group.base][0] if known else None) or UNKNOWN_CALL
