"""A short cut for the commonest pair of events: a call that ends before anything else happens.

Such a call never needs a place among the open ones, which halves its cost. The result is exactly
that of `ProcessState.apply`, and whatever is at all unusual is left to it. The loop here is a
quarter of the pipeline's time, so it repeats that method's sums rather than call shared code.
"""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from rankwatch.events import Begin, End, Event, Heartbeat

if TYPE_CHECKING:
    from rankwatch.streams.join.state import ProcessState


def take_blocking_calls(process: "ProcessState", events: Iterator[Event]) -> Iterator[Event]:
    """Apply those calls, and yield the other events. Each must be applied before reading on."""
    calls, early_ends, marker = process.calls, process.early_ends, process.marker
    for event in events:
        is_call = type(event) is Begin and event.seq is not None
        if is_call and not (calls or early_ends or marker.pending or marker.overlaps):
            yield from _take_run(process, chain((event,), events))
        else:
            yield event


def _take_run(process: "ProcessState", events: Iterator[Event]) -> tuple[Event, ...]:
    """Apply calls until something else comes. Returns what was read and not applied."""
    lanes, operations, marker = process.lanes, process.operations, process.marker
    busy_until, wait_ns = marker.busy_until, marker.wait_ns
    longest_wait_ns, longest_own_ns = marker.longest_wait_ns, marker.longest_own_ns
    last, next_id = None, process.last_id + 1
    left: tuple[Event, ...] = ()
    for begin in events:
        if type(begin) is not Begin:
            if type(begin) is not Heartbeat:
                left = (begin,)
                break
            process.beat(begin)  # A heartbeat does not interrupt the run of calls.
            continue
        if begin.cat == "coll":
            lane = lanes.get(begin.group or "")
        elif begin.cat == "p2p":
            lane = lanes.get((begin.name, begin.peer or 0, begin.group))
        else:
            lane = None
        end = next(events, None)
        if type(end) is not End:
            if type(end) is Heartbeat:
                process.beat(end)
                end = next(events, None)
            if type(end) is not End:
                left = (begin,) if end is None else (begin, end)
                break
        if (
            lane is None
            or begin.id != next_id
            or end.id != next_id
            or begin.seq != (seq := lane.done)
            or lane.entered != seq
            or end.error is not None
            or end.dur_ns is not None
            or (took_ns := end.ts - begin.ts) < 0
            or (own_ns := begin.ts - busy_until) < 0
        ):
            left = (begin, end)
            break
        model = lane.model
        same_name = begin.name == model.name
        try:
            # The model's string has its hash cached, and a newly decoded one does not.
            totals = operations[model.name if same_name else begin.name]
        except KeyError:
            left = (begin, end)
            break

        last, busy_until = begin, end.ts
        next_id += 1
        wait_ns += took_ns
        if took_ns > longest_wait_ns:
            longest_wait_ns = took_ns
        if own_ns > longest_own_ns:
            longest_own_ns = own_ns

        totals[0] += 1
        totals[1] += took_ns
        if took_ns > totals[2]:
            totals[2] = took_ns

        lane.entered = lane.done = seq + 1
        lane.wait_ns += took_ns
        if lane.peer is None:
            if same_name and begin.bytes == model.bytes and begin.dtype == model.dtype:
                lane.recent.append(lane.model_code)
            else:
                lane.note(begin)
        elif not marker.saw_p2p:
            marker.saw_p2p = True
            marker.upstream = lane.peer if lane.op == "recv" else None

    if last is not None:
        process.last_call = last
        process.last_id = process.last_done_id = last.id
        if busy_until > process.progress_ns:
            process.progress_ns = busy_until
        marker.busy_until, marker.wait_ns = busy_until, wait_ns
        marker.longest_wait_ns, marker.longest_own_ns = longest_wait_ns, longest_own_ns
    return left
