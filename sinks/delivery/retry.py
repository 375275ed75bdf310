"""The retry stage: repeats a send, with backoff, until it succeeds, is refused or is too old."""

import asyncio
import time

from rankwatch.errors import ServiceError
from rankwatch.sinks.delivery.sink import Attempt, Outcome, Refused, RetryAfter, Sent
from rankwatch.sinks.delivery.troubles import Troubles, without_secrets
from rankwatch.sinks.delivery.turn import TurnStage
from rankwatch.sinks.redis.outbox import Entry, OutboxReader
from rankwatch.units import SECOND, duration

FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 15.0
GIVE_UP_S = 6 * 3600


class RetryStage:
    def __init__(
        self, sink: str, reader: OutboxReader, turn: TurnStage, troubles: Troubles
    ) -> None:
        self._sink = sink
        self._reader = reader
        self._turn = turn
        self._troubles = troubles

    async def send(self, attempt: Attempt, entry: Entry | None) -> Sent | Refused:
        """The time limit counts from when `entry` was queued, or from now if there is none."""
        backoff_s = FIRST_BACKOFF_S
        deadline = time.monotonic() + GIVE_UP_S - (self._reader.age_s(entry) if entry else 0)
        while True:
            await self._turn.hold(entry)
            outcome = await self._turn.hold_during(try_once(attempt))
            if not isinstance(outcome, RetryAfter):
                return outcome
            self._troubles.warn_once(
                f"cannot send to {self._sink}, and will keep trying: {outcome.reason}"
            )
            await self._turn.hold_during(asyncio.sleep(max(outcome.seconds, backoff_s)))
            backoff_s = min(2 * backoff_s, LONGEST_BACKOFF_S)
            if time.monotonic() > deadline:
                return Refused(too_late(outcome.reason))


async def try_once(attempt: Attempt) -> Outcome:
    """Turns an exception into an outcome, or one bad change would block all later ones."""
    try:
        return await attempt()
    except ServiceError as error:
        return RetryAfter(str(error))
    except Exception as error:
        return Refused(without_secrets(error))


def too_late(reason: str) -> str:
    return f"unsent for {duration(GIVE_UP_S * SECOND)}: {reason}"
