"""Takes steps of a host's clock out of a process's records, so that its durations stay true.

A step back shows as a heartbeat from the past. A step forward shows as a gap in the records that
the producer did not sit through. Only processes with heartbeats are corrected.
"""

import msgspec

from rankwatch.events import LARGEST_NUMBER, Event, Heartbeat
from rankwatch.units import SECOND

_LEAST_STEP_NS = 3 * SECOND
"""Smaller ones cannot be told from the delays of writing and reading a file."""


class ClockSteps(msgspec.Struct, gc=False):
    total_ns: int = 0
    """The sum of the steps so far, which is taken off every time."""

    def may_correct(self, newest_ns: int, last_ns: int, gap_ns: int | None) -> bool:
        """Whether `correct` could change events, the last of which has the time `newest_ns`."""
        span_ns = newest_ns - last_ns
        too_far = gap_ns is not None and span_ns >= gap_ns + _LEAST_STEP_NS
        return bool(self.total_ns) or too_far or span_ns <= -_LEAST_STEP_NS

    def correct(self, events: list[Event], last_ns: int, usual_ns: int, gap_ns: int | None) -> None:
        """Rewrite the times of new `events`, which follow a record of the time `last_ns`.

        `usual_ns` is the time between heartbeats. `gap_ns` is the longest time that can really
        have passed between two records, or None where the producer was not watching.
        """
        if not self.may_correct(events[-1].ts, last_ns, gap_ns):
            return
        reach_ns = None if gap_ns is None else gap_ns + _LEAST_STEP_NS
        for event in events:
            jump_ns = event.ts - self.total_ns - last_ns
            # Only heartbeats are surely written in order: a rotated file repeats old records.
            back = jump_ns < -_LEAST_STEP_NS and type(event) is Heartbeat
            if back or (reach_ns is not None and jump_ns > reach_ns):
                self.total_ns += jump_ns - usual_ns // 2
            event.ts = min(max(event.ts - self.total_ns, 0), LARGEST_NUMBER)
            last_ns = max(last_ns, event.ts)
