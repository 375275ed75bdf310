"""A short cut for the commonest pair of events: a call that ends before anything else happens.

Such a call never needs a place among the open ones, which halves its cost. The result is exactly
that of `Process.apply`, and whatever is at all unusual is left to it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rankwatch.events import Begin, End, Event, Heartbeat

if TYPE_CHECKING:
    from rankwatch.streams.join.process import Process


def take_blocking_calls(process: "Process", events: Iterator[Event]) -> Iterator[Event]:
    """Apply those calls, and yield the other events. Each must be applied before reading on."""
    calls, early_ends = process.calls, process.early_ends
    lanes, operations, marker = process.lanes, process.operations, process.marker
    pending, overlaps = marker.pending, marker.overlaps
    ended_ns = 0
    for begin in events:
        if type(begin) is not Begin or calls or early_ends or pending or overlaps:
            yield begin
            continue
        if begin.cat == "coll":
            lane = lanes.get(begin.group or "")
        elif begin.cat == "p2p":
            lane = lanes.get((begin.name, begin.peer or 0, begin.group))
        else:
            lane = None
        if lane is None or begin.seq != lane.done or begin.id - process.last_id != 1:
            yield begin
            continue
        end = next(events, None)
        if type(end) is Heartbeat:  # It has no bearing on the call.
            yield end
            end = next(events, None)
        if (
            type(end) is not End
            or end.id != begin.id
            or end.error is not None
            or end.dur_ns is not None
            or lane.entered != lane.done
            or (took_ns := end.ts - begin.ts) < 0
            or (own_ns := begin.ts - marker.busy_until) < 0
            or (totals := operations.get(begin.name)) is None
        ):
            yield from (begin,) if end is None else (begin, end)
            continue

        process.last_id = process.last_done_id = begin.id
        process.last_call = begin
        totals[0] += 1
        totals[1] += took_ns
        if took_ns > totals[2]:
            totals[2] = took_ns

        lane.entered = lane.done = lane.done + 1
        lane.wait_ns += took_ns
        if lane.peer is None:
            model = lane.model
            if (
                model is not None
                and begin.bytes == model.bytes
                and begin.name == model.name
                and begin.dtype == model.dtype
            ):
                lane.recent.append(lane.model_code)
            else:
                lane.note(begin)
        elif not marker.saw_p2p:
            marker.saw_p2p = True
            marker.upstream = lane.peer if lane.op == "recv" else None

        marker.busy_until = ended_ns = end.ts
        marker.wait_ns += took_ns
        if took_ns > marker.longest_wait_ns:
            marker.longest_wait_ns = took_ns
        if own_ns > marker.longest_own_ns:
            marker.longest_own_ns = own_ns
    if ended_ns > process.progress_ns:
        process.progress_ns = ended_ns
