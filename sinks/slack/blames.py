"""The culprits that a channel was last told of, so that it is told when they change."""

import hashlib
from contextlib import suppress

import msgspec
from redis.asyncio import Redis

from rankwatch.errors import FormatError, ServiceError
from rankwatch.incidents import Incident
from rankwatch.settings import Settings
from rankwatch.sinks.redis import layout
from rankwatch.sinks.redis.incident_map import IncidentMap


class _Blame(msgspec.Struct):
    place: str
    """A digest of the hosts, or of the ranks where no host is known: there may be thousands."""
    names_ranks: bool


class Blames:
    def __init__(self, client: Redis, settings: Settings, sink: str) -> None:
        self._told = IncidentMap(client, settings, sink, "blames", _Blame)

    async def is_news(self, incident: Incident) -> bool:
        """Whether it points to other machines than before, or to a rank for the first time."""
        try:
            before = await self._told.get(incident.id)
        except FormatError:
            before = None
        if before is None:
            return True  # This channel has yet to hear of it, as when its domain has changed.
        now = _blame(incident)
        return now.place != before.place or (now.names_ranks and not before.names_ranks)

    async def remember(self, incident: Incident) -> None:
        # The message is out, so a failure here must not repeat it.
        with suppress(ServiceError):
            if incident.is_open:
                await self._told.put(incident.id, _blame(incident))
            else:
                await self._told.remove(incident.id)


def _blame(incident: Incident) -> _Blame:
    place = layout.encode(sorted(incident.hosts) or sorted(incident.culprits))
    return _Blame(hashlib.blake2b(place, digest_size=8).hexdigest(), bool(incident.culprits))
