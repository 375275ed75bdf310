"""Holds one sink's changes back during a silence or shadow mode, and lets them out afterwards."""

from typing import Literal

import msgspec
from redis.asyncio import Redis

from rankwatch.incidents import Change
from rankwatch.settings import Settings
from rankwatch.sinks.redis.incident_map import IncidentMap
from rankwatch.sinks.redis.silences import Silence

Mute = Literal["silenced", "shadow"]


class Held(msgspec.Struct):
    """What a sink has missed of an open incident. An `open` means that it has missed it all."""

    change: Change
    why: Mute


def merge(earlier: Change, later: Change) -> Change:
    """One change that tells what two of the same incident would."""
    if later.event == "update" and earlier.event != "resolve":
        return msgspec.structs.replace(later, event=earlier.event)
    if later.event == "escalate" and earlier.event == "open":
        return msgspec.structs.replace(later, event="open")
    return later


class Gate:
    def __init__(self, client: Redis, settings: Settings, sink: str) -> None:
        self._held = IncidentMap(client, settings, sink, "held", Held)
        self._shadow = settings.shadow
        self._silences: list[Silence] = []
        self._may_be_due = True
        self._passing: set[str] = set()
        self.evicted = 0
        """Held incidents that were dropped to make room, until the caller resets it."""

    def take_over(self) -> None:
        """Another worker, or other settings, may have held changes back."""
        self._may_be_due = True

    def use(self, silences: list[Silence]) -> None:
        self._may_be_due |= bool({s.jobs for s in self._silences} - {s.jobs for s in silences})
        self._silences = silences

    def unexpired(self, now_ns: int) -> list[Silence]:
        return [silence for silence in self._silences if silence.until_ns > now_ns]

    def mute(self, job: str) -> Mute | None:
        if any(silence.matches(job) for silence in self._silences):
            return "silenced"
        return "shadow" if self._shadow else None

    async def admit(self, change: Change) -> tuple[Change, Mute | None]:
        """The change as this sink should hear it, and why it must not. Else `settle` it later."""
        incident = change.incident.id
        why, held = self.mute(change.incident.job), await self._held.get(incident)
        if change.event == "resolve":
            if held and held.change.event == "open":
                why = why or held.why
            elif why:  # The sink heard it open, so a silence lets it hear the end.
                why = "shadow" if self._shadow else None
            if held:
                await self._held.remove(incident)
            return change, why
        merged = merge(held.change, change) if held else change
        if why:
            self.evicted += await self._held.put(incident, Held(merged, why))
            return change, why
        if held:
            self._passing.add(incident)
        return merged, None

    async def settle(self, change: Change) -> None:
        """Forgets what was held back of an incident, now that the sink is up to date."""
        if change.incident.id in self._passing:
            self._passing.remove(change.incident.id)
            await self._held.remove(change.incident.id)

    async def due(self) -> list[Change]:
        """Held changes whose silence or shadow has ended, to be admitted again."""
        if not self._may_be_due:
            return []
        self._may_be_due = False
        held = await self._held.values()
        due = [
            h.change for h in held if self.mute(h.change.incident.job) not in (h.why, "silenced")
        ]
        return sorted(due, key=lambda change: change.incident.detected_ns)
