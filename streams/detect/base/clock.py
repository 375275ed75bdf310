"""How a process's clock relates to ours, which tells a live trace from an old one.

A record dated an hour ago may be an hour old, or come from a host whose clock is an hour slow. Only
a live process writes new records as fast as our own clock runs, so that is how an offset is
learned. It dates incidents and decides what is announced. It never decides blame.
"""

import msgspec
import numpy as np

from rankwatch.streams.tables.arrays import Flags, Ints
from rankwatch.streams.tables.rows import Rows
from rankwatch.units import DATES_FROM_NS, SECOND
from rankwatch.windows import Window

_JITTER_NS = 2 * SECOND
"""How much the time that a window takes to reach us may vary."""
_STEADY_WINDOWS = 3
_DRIFT_WINDOWS = 120
_LOCAL_TIME_NS = 26 * 3600 * SECOND
"""Logs give local times with no zone, which may be this far from ours."""


class HostClock(msgspec.Struct, gc=False):
    offset_ns: int | None = None
    """Our clock minus the process's, once it has been seen to write live."""
    candidate_ns: int = 0
    steady: int = 0
    """How many windows with new records have shown the candidate in a row."""

    def observe(self, window: Window, now_ns: int) -> None:
        """Take in a window that holds new records."""
        offset_ns = now_ns - window.now_ns
        if window.behind or abs(offset_ns - self.candidate_ns) > _JITTER_NS:
            self.candidate_ns, self.steady = offset_ns, 0
        elif self.steady < _DRIFT_WINDOWS:
            self.steady += 1
            # A queue that drains slowly looks steady too, so a later offset takes longer to trust.
            later = self.offset_ns is not None and self.candidate_ns > self.offset_ns
            if self.steady == (_DRIFT_WINDOWS if later else _STEADY_WINDOWS):
                self.offset_ns = self.candidate_ns

    def lag_ns(self, window: Window, heard_ns: int) -> int:
        """How long before `heard_ns` the process was as `window` shows it."""
        if self.offset_ns is not None:
            return heard_ns - self.offset_ns - window.now_ns
        by_date_ns = heard_ns - window.now_ns if window.now_ns > DATES_FROM_NS else None
        if by_date_ns is not None and (not window.meta.gaps or by_date_ns > _LOCAL_TIME_NS):
            return by_date_ns
        # Only the file's time of modification is left, which a copy resets.
        return window.age_ns - (window.now_ns - window.last_ns)


def observe_all(clocks: Rows, has_news: Flags, offset_ns: Ints, behind: Flags) -> None:
    """`HostClock.observe` for many clocks, whose fields are columns."""
    candidate_ns, steady = clocks["candidate_ns"], clocks["steady"]
    jumps = has_news & (behind | (abs(offset_ns - candidate_ns) > _JITTER_NS))
    holds = has_news & ~jumps & (steady < _DRIFT_WINDOWS)
    candidate_ns[jumps], steady[jumps] = offset_ns[jumps], 0
    steady += holds
    later = (clocks["has_offset"] == 1) & (candidate_ns > clocks["offset_ns"])
    trusted = holds & (steady == np.where(later, _DRIFT_WINDOWS, _STEADY_WINDOWS))
    clocks["has_offset"][trusted], clocks["offset_ns"][trusted] = 1, candidate_ns[trusted]
