"""Tells when a channel is getting more alerts than people can read."""

from collections import deque

MOST_ALERTS = 10
WINDOW_S = 60.0
GATHER_S = 10.0
"""In a storm, the time between two messages, and so the most that an alert is delayed."""


class Storm:
    def __init__(self) -> None:
        self._sent: deque[float] = deque(maxlen=MOST_ALERTS)

    def count(self, alerts: int, now_s: float) -> None:
        self._sent.extend([now_s] * min(alerts, MOST_ALERTS))

    def breaks_with(self, alerts: int, now_s: float) -> bool:
        """Whether this many more would be too many."""
        return alerts + sum(now_s - at < WINDOW_S for at in self._sent) > MOST_ALERTS

    def wait_s(self, now_s: float) -> float:
        """How long to gather alerts before the next message."""
        return max(0.0, self._sent[-1] + GATHER_S - now_s) if self.breaks_with(1, now_s) else 0.0
