"""What the notifier needs from a place that alerts go to."""

from dataclasses import dataclass
from typing import Protocol

from rankwatch.incidents import Change


@dataclass(frozen=True, slots=True)
class Sent:
    """Go on to the next change."""


@dataclass(frozen=True, slots=True)
class RetryAfter:
    """Send the same change again, no sooner than `seconds` from now."""

    reason: str
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Refused:
    """Give the change up: sending it again would not help."""

    reason: str


Outcome = Sent | RetryAfter | Refused


class Sink(Protocol):
    name: str
    """Names its place in the outbox: the same on every worker and in every release."""

    async def send(self, change: Change) -> Outcome:
        """Try once, within a timeout. Reasons are logged and stored, so they hold no secret."""
