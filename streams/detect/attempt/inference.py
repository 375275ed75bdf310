"""Infers who waits from a source that shows only enqueues."""

from rankwatch.events import UNKNOWN_CALL, Begin
from rankwatch.streams.detect.attempt.attempt import Attempt
from rankwatch.windows import OPPOSITE, OpenCall


def infer_open_calls(attempt: Attempt) -> None:
    """Open, in each rank's window, the first call that one of its partners has yet to enqueue."""
    entered: dict[tuple[int, str, str, int | None], int] = {
        (number, lane.op, lane.name, lane.peer): lane.entered
        for number, rank in attempt.ranks.items()
        for lane in rank.window.lanes
    }
    floors: dict[str, int] = {}
    for number, rank in attempt.ranks.items():
        window = rank.window
        window.calls = []
        for index, lane in enumerate(window.lanes):
            name: str = lane.op
            if lane.peer is not None and lane.peer not in attempt.ranks:
                continue
            if lane.peer is not None:
                floor = entered.get((lane.peer, OPPOSITE[lane.op], lane.name, number), 0)
            elif digest := attempt.groups.find(lane, number):
                group = attempt.groups.by_digest[digest]
                if digest not in floors:
                    seen = (member for member in group.members if member in attempt.ranks)
                    counts = (entered.get((member, "coll", lane.name, None), 0) for member in seen)
                    floors[digest] = min(counts, default=lane.entered)
                floor = floors[digest]
                known = group.base <= floor < group.base + len(group.ledger)
                name = (group.ledger[floor - group.base][0] if known else None) or UNKNOWN_CALL
            else:
                continue
            lane.done = min(floor, lane.entered)
            if lane.entered > floor:
                cat = "coll" if lane.peer is None else "p2p"
                begin = Begin(window.progress_ns, index, cat, name, lane.name, floor, lane.peer)
                window.calls.append(OpenCall(index, begin, passed=False))
