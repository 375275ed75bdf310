"""Takes steps of a host's clock out of a process's records, so that its durations stay true.

A step back shows as a heartbeat from the past. A step forward shows as a gap in the records that
the producer did not sit through. Only processes with heartbeats are corrected.
"""

import msgspec

from rankwatch.events import Event, Heartbeat
from rankwatch.units import SECOND

_LEAST_STEP_NS = 3 * SECOND
"""Smaller ones cannot be told from the delays of writing and reading a file."""
_LATEST_NS = 2**62
"""The latest time that a record may carry."""


class ClockSteps(msgspec.Struct, gc=False):
    total_ns: int = 0
    """The sum of the steps so far, which is taken off every time."""

    def correct(self, events: list[Event], last_ns: int, usual_ns: int, gap_ns: int | None) -> None:
        """Rewrite the times of new `events`, which follow a record of the time `last_ns`.

        `usual_ns` is the time between heartbeats. `gap_ns` is the longest time that can really
        have passed between two records, or None where the producer was not watching.
        """
        reach_ns = None if gap_ns is None else gap_ns + _LEAST_STEP_NS
        span_ns = events[-1].ts - self.total_ns - last_ns
        in_step = span_ns > -_LEAST_STEP_NS and (reach_ns is None or span_ns < reach_ns)
        if in_step and not self.total_ns:
            return
        for event in events:
            jump_ns = event.ts - self.total_ns - last_ns
            # Only heartbeats are surely written in order: a rotated file repeats old records.
            back = jump_ns < -_LEAST_STEP_NS and type(event) is Heartbeat
            if back or (reach_ns is not None and jump_ns > reach_ns):
                self.total_ns += jump_ns - usual_ns // 2
            event.ts = min(max(event.ts - self.total_ns, 0), _LATEST_NS)
            last_ns = max(last_ns, event.ts)
