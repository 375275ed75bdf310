"""Carries changes from the outbox to the sinks, each sink at its own pace."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import TypeVar

from redis.asyncio import Redis

from rankwatch.errors import FormatError, ServiceError
from rankwatch.incidents import Change
from rankwatch.settings import Settings
from rankwatch.sinks import outbox
from rankwatch.sinks.delivery import Outcome, Refused, RetryAfter, Sink
from rankwatch.sinks.layout import DeliveryError
from rankwatch.sinks.slack import SlackWebhook
from rankwatch.text import printable
from rankwatch.units import SECOND, counted, duration

log = logging.getLogger(__name__)

T = TypeVar("T")

STANDBY_POLL_S = 0.5
FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 15.0
GIVE_UP_S = 6 * 3600

_RELEASE_TIMEOUT_S = 1.0


def configured_sinks(settings: Settings) -> list[Sink]:
    """Raises SettingsError for a sink whose settings cannot work."""
    return [SlackWebhook(settings.slack_webhook)] if settings.slack_webhook else []


async def run_notifiers(
    client: Redis, settings: Settings, sinks: Sequence[Sink] | None = None
) -> None:
    """Delivers announced changes until cancelled, whatever befalls Redis or a sink."""
    if sinks is None:
        sinks = configured_sinks(settings)
    async with asyncio.TaskGroup() as group:
        for sink in sinks:
            group.create_task(_Notifier(client, settings, sink).run(), name=f"notify {sink.name}")
        await asyncio.Event().wait()


class _TurnLostError(Exception):
    """Another worker is sending to this sink."""


class _Notifier:
    """Sends one sink its changes in the outbox's order, while this worker has the turn."""

    def __init__(self, client: Redis, settings: Settings, sink: Sink) -> None:
        self._sink = sink
        self._outbox = outbox.OutboxReader(client, settings, sink.name)
        self._trouble: str | None = None

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._lead()
                except _TurnLostError:
                    pass
                except Exception as error:
                    self._complain(f"alerts to {self._sink.name} are held up: {error}")
                await asyncio.sleep(STANDBY_POLL_S)
        finally:
            # Spares the next worker the wait for the turn to lapse.
            with suppress(ServiceError, TimeoutError):
                await asyncio.wait_for(self._outbox.release(), _RELEASE_TIMEOUT_S)

    async def _lead(self) -> None:
        while True:
            await self._hold()
            for entry in await self._outbox.read():
                await self._handle(entry)
                # Dying here repeats the message; the reverse order would lose it.
                self._outbox.finish(entry)
            self._trouble = None

    async def _hold(self) -> None:
        if not await self._outbox.hold():
            raise _TurnLostError

    async def _handle(self, entry: outbox.Entry) -> None:
        if missed := self._outbox.missed_before(entry):
            await self._give_up(f"the outbox dropped {counted(missed, 'change')} unread")
        try:
            change = self._outbox.change_of(entry)
        except FormatError as error:
            await self._give_up(str(error))
            return
        if change.announce:
            await self._deliver(entry, change)

    async def _deliver(self, entry: outbox.Entry, change: Change) -> None:
        backoff, reason = FIRST_BACKOFF_S, "earlier alerts or an outage held it up"
        while True:
            await self._hold()
            if self._outbox.is_done(entry):  # By a worker that had the turn while we were frozen.
                return
            if self._outbox.age_s(entry) > GIVE_UP_S:
                await self._give_up(f"unsent for {duration(GIVE_UP_S * SECOND)}: {reason}", change)
                return
            outcome = await self._keeping_turn(self._send(change))
            if isinstance(outcome, Refused):
                await self._give_up(outcome.reason, change)
            if not isinstance(outcome, RetryAfter):
                return
            reason = outcome.reason
            self._complain(f"cannot send to {self._sink.name}, and will keep trying: {reason}")
            await self._keeping_turn(asyncio.sleep(max(outcome.seconds, backoff)))
            backoff = min(2 * backoff, LONGEST_BACKOFF_S)

    async def _send(self, change: Change) -> Outcome:
        try:
            return await self._sink.send(change)
        except Exception as error:
            # One change must not block those behind it. The error's text may hold a secret.
            return Refused(f"internal error ({type(error).__name__}): please report it")

    async def _keeping_turn(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=outbox.RENEW_S))[0]:
                # Breaking off a send because Redis is away would only repeat it later.
                with suppress(ServiceError):
                    await self._hold()
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _give_up(self, reason: str, change: Change | None = None) -> None:
        error = DeliveryError(sink=self._sink.name, reason=reason, at_ns=time.time_ns())
        if change:
            error.job, error.incident = change.incident.job, change.incident.id
            error.event = change.event
        log.error("%s", printable(str(error)))
        await self._outbox.record(error)

    def _complain(self, trouble: str) -> None:
        """Logs a lasting trouble once."""
        if trouble != self._trouble:
            log.warning("%s", printable(trouble))
        self._trouble = trouble
