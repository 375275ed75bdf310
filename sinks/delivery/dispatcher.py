"""Carries changes from the outbox to one sink, in order, while this worker has its turn."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from redis.asyncio import Redis

from rankwatch.errors import FormatError, RankwatchError, ServiceError
from rankwatch.incidents import Change
from rankwatch.settings import Settings
from rankwatch.sinks.delivery.muting import Gate, merge
from rankwatch.sinks.delivery.sink import (
    Chat,
    Firing,
    Maintained,
    Outcome,
    Refused,
    RetryAfter,
    Sent,
    Sink,
)
from rankwatch.sinks.delivery.storm import Storm
from rankwatch.sinks.redis import outbox
from rankwatch.sinks.redis.alert_log import AlertLog, Fate
from rankwatch.sinks.redis.layout import DeliveryError
from rankwatch.sinks.redis.queries import Queries
from rankwatch.sinks.redis.silences import Silences
from rankwatch.text import printable
from rankwatch.units import SECOND, counted, duration

log = logging.getLogger(__name__)

T = TypeVar("T")

STANDBY_POLL_S = 0.5
FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 15.0
GIVE_UP_S = 6 * 3600

_RELEASE_TIMEOUT_S = 1.0
_ASIDE_TIMEOUT_S = 2.0
_REMEMBERED_TROUBLES = 32


class _TurnLostError(Exception):
    """Another worker is sending to this sink, or has done so while this one was frozen."""


class Courier:
    """`shared` holds the silences and takes the records. Alerts go out even while it is away."""

    def __init__(self, client: Redis, shared: Redis, settings: Settings, sink: Sink) -> None:
        self._sink = sink
        self._chat = sink if isinstance(sink, Chat) else None
        self._firing = sink if isinstance(sink, Firing) else None
        self._shadow = settings.shadow
        self._outbox = outbox.OutboxReader(client, settings, sink.name)
        self._gate = Gate(client, settings, sink.name)
        self._silences = Silences(shared, settings)
        self._queries = Queries(shared, settings)
        self._log = AlertLog(shared, settings, sink.name)
        self._records: list[tuple[Change, Fate]] = []
        self._storm = Storm()
        self._troubles: set[str] = set()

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
        await self._hold()
        self._gate.take_over()
        self._records.clear()  # Their entries are unfinished, and will be handled again.
        await self._read_silences()  # Or the upkeep would fire what is silenced.
        upkeep = asyncio.create_task(self._maintain())
        try:
            while True:
                await self._round()
                await self._hold()
        finally:
            upkeep.cancel()
            await asyncio.wait([upkeep])

    async def _maintain(self) -> None:
        while isinstance(self._sink, Maintained) and not self._shadow:
            try:
                await self._sink.maintain()
            except Exception as error:
                self._complain(f"cannot keep {self._sink.name} up to date: {_harmless(error)}")
            await asyncio.sleep(LONGEST_BACKOFF_S)

    async def _round(self) -> None:
        entries = await self._outbox.read()
        caught_up = len(entries) < outbox.ENTRIES_PER_READ
        if entries and caught_up and (wait_s := self._storm.wait_s(time.monotonic())):
            await self._keeping_turn(asyncio.sleep(wait_s))
            return
        if entries and (missed := self._outbox.missed_before(entries[0])):
            await self._give_up(f"the outbox dropped {counted(missed, 'change')} unread")
        await self._read_silences()
        if entries and self._chat and self._storm.breaks_with(len(entries), time.monotonic()):
            await self._handle(entries)
        else:
            for entry in entries:
                await self._handle([entry])
        if caught_up:  # Otherwise a held incident's resolve may still be ahead.
            await self._announce([await self._refreshed(c) for c in await self._gate.due()], [])
        if evicted := self._gate.evicted:
            self._gate.evicted = 0
            await self._give_up(f"forgot {counted(evicted, 'held incident')}: there are too many")

    async def _handle(self, entries: Sequence[outbox.Entry]) -> None:
        await self._hold(entries[0])
        changes = [change for entry in entries if (change := await self._change_in(entry))]
        await self._announce(changes, entries)

    async def _change_in(self, entry: outbox.Entry) -> Change | None:
        """None if there is nothing in it for this sink."""
        try:
            change = self._outbox.change_of(entry)
        except FormatError as error:
            await self._give_up(str(error))
            return None
        if not change.announce or change.incident.severity == "info":
            return None
        if self._chat and not self._chat.serves(change.incident.job):
            return None
        if self._outbox.age_s(entry) > GIVE_UP_S:
            await self._give_up(_too_late("earlier alerts or an outage held it up"), [change])
            return None
        return change

    async def _announce(self, changes: Sequence[Change], entries: Sequence[outbox.Entry]) -> None:
        first, chat = next(iter(entries), None), self._chat
        due = await self._keeping_turn(self._admit(changes)) if changes else []
        if chat and len(due) > 1 and self._storm.breaks_with(len(due), time.monotonic()):
            await self._deliver(partial(chat.send_digest, due), due, first)
            for change in due:
                outcome = await self._persist(partial(chat.amend, change), first)
                if isinstance(outcome, Refused):
                    await self._give_up(f"its message was not edited: {outcome.reason}", [change])
        else:
            for change in due:
                await self._deliver(partial(self._sink.send, change), [change], first)
        await self._finish(entries)

    async def _finish(self, entries: Sequence[outbox.Entry]) -> None:
        # Dying here repeats the message; the reverse order would lose it.
        if entries:
            self._outbox.finish(entries[-1])
        records, self._records = self._records, []
        if records:
            await self._aside(self._log.record(records), "record alerts")

    async def _admit(self, changes: Sequence[Change]) -> list[Change]:
        """What the sink should hear now. Of several changes to an incident, that is their sum."""
        latest: dict[str, Change] = {}
        muted = []
        for change in changes:
            incident = change.incident
            if self._gate.mute(incident.job):
                muted.append(change)
            else:
                latest[incident.id] = merge(latest.get(incident.id, change), change)
        due = []
        for candidate in [*muted, *latest.values()]:
            change, why = await self._gate.admit(candidate)
            if self._chat and not await self._chat.wants(change):
                await self._gate.settle(change)
            elif why:
                self._records.append((change, why))
            else:
                due.append(change)
        return due

    async def _refreshed(self, change: Change) -> Change:
        """With today's cost and evidence, since a silence may have lasted hours."""
        await self._hold()
        job = await self._aside(self._queries.job(change.incident.job), "read job state")
        for incident in job.incidents if job else []:
            if incident.id == change.incident.id and incident.is_open:
                return msgspec.structs.replace(change, incident=incident)
        return change

    async def _deliver(
        self,
        attempt: Callable[[], Awaitable[Outcome]],
        changes: Sequence[Change],
        entry: outbox.Entry | None,
    ) -> None:
        outcome = await self._persist(attempt, entry)
        if isinstance(outcome, Refused):
            await self._give_up(outcome.reason, changes)
        else:
            self._troubles.clear()
            if self._chat:
                self._storm.count(len(changes), time.monotonic())
            self._records += [(change, "sent") for change in changes]
        for change in changes:
            await self._gate.settle(change)

    async def _persist(
        self, attempt: Callable[[], Awaitable[Outcome]], entry: outbox.Entry | None
    ) -> Sent | Refused:
        backoff = FIRST_BACKOFF_S
        deadline = time.monotonic() + GIVE_UP_S - (self._outbox.age_s(entry) if entry else 0)
        while True:
            await self._hold(entry)
            outcome = await self._keeping_turn(safely(attempt))
            if not isinstance(outcome, RetryAfter):
                return outcome
            self._complain(
                f"cannot send to {self._sink.name}, and will keep trying: {outcome.reason}"
            )
            await self._keeping_turn(asyncio.sleep(max(outcome.seconds, backoff)))
            backoff = min(2 * backoff, LONGEST_BACKOFF_S)
            if time.monotonic() > deadline:
                return Refused(_too_late(outcome.reason))

    async def _hold(self, entry: outbox.Entry | None = None) -> None:
        if not await self._outbox.hold() or (entry and self._outbox.is_done(entry)):
            raise _TurnLostError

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

    async def _read_silences(self) -> None:
        """While they cannot be read, the last known ones run out."""
        silences = await self._aside(self._silences.active(), "read silences")
        if silences is None:
            silences = self._gate.unexpired(time.time_ns())
        self._gate.use(silences)
        if self._firing:
            self._firing.heed(silences)

    async def _aside(self, work: Awaitable[T], what: str) -> T | None:
        """Work whose failure must neither hold an alert up nor repeat it."""
        try:
            async with asyncio.timeout(_ASIDE_TIMEOUT_S):
                return await work
        except (RankwatchError, TimeoutError) as error:
            self._complain(f"cannot {what}: {str(error) or 'Redis does not answer'}")
            return None

    async def _give_up(self, reason: str, changes: Sequence[Change] = ()) -> None:
        error = partial(DeliveryError, sink=self._sink.name, reason=reason, at_ns=time.time_ns())
        errors = [error(job=c.incident.job, incident=c.incident.id, event=c.event) for c in changes]
        for lost in errors or [error()]:
            log.error("%s", printable(str(lost)))
        await self._aside(self._log.record_errors(errors or [error()]), "record alerts")
        self._records += [(change, "failed") for change in changes]

    def _complain(self, trouble: str) -> None:
        """Logs a lasting trouble once."""
        if trouble not in self._troubles:
            log.warning("%s", printable(trouble))
            if len(self._troubles) >= _REMEMBERED_TROUBLES:
                self._troubles.clear()
            self._troubles.add(trouble)


async def safely(attempt: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """One change must not block those behind it."""
    try:
        return await attempt()
    except ServiceError as error:
        return RetryAfter(str(error))
    except Exception as error:
        return Refused(_harmless(error))


def _harmless(error: Exception) -> str:
    """The text of an error that is not ours may hold a secret."""
    if isinstance(error, RankwatchError):
        return str(error)
    return f"internal error ({type(error).__name__}): please report it"


def _too_late(reason: str) -> str:
    return f"unsent for {duration(GIVE_UP_S * SECOND)}: {reason}"
