"""Silences: patterns of jobs whose alerts are held back until a set time."""

from fnmatch import fnmatchcase
from typing import Any

import msgspec
from redis.asyncio import Redis

from rankwatch.errors import RankwatchError
from rankwatch.settings import Settings
from rankwatch.sinks.redis import layout
from rankwatch.sinks.redis.connection import service_errors
from rankwatch.units import SECOND, to_ns

MAX_SILENCES = 1000
MAX_TEXT_CHARS = 512
LONGEST_DAYS = 90

_LONGEST_S = LONGEST_DAYS * 86_400


def matches(pattern: str, job: str) -> bool:
    """A name such as `sweep[3]` matches itself, although as a glob it would not."""
    return job == pattern or fnmatchcase(job, pattern)


class Silence(msgspec.Struct, frozen=True):
    jobs: str
    """A job's name, or a glob pattern."""
    until_ns: int
    reason: str = ""
    v: int = layout.VERSION

    def matches(self, job: str) -> bool:
        return matches(self.jobs, job)


class Silences:
    """Raises ServiceError while Redis is unreachable, and FormatError for unreadable state."""

    def __init__(self, client: Redis, settings: Settings) -> None:
        self._client = client
        self._key = layout.Keys(settings).silences

    async def active(self) -> list[Silence]:
        """The one that ends soonest first."""
        now_ns, stored = await self._read()
        return sorted((s for s in stored if s.until_ns > now_ns), key=lambda s: s.until_ns)

    async def add(self, jobs: str, seconds: float, reason: str = "") -> Silence:
        """Replaces a silence of the same pattern."""
        _check(jobs, seconds, reason)
        now_ns, stored = await self._read()
        others = [silence for silence in stored if silence.jobs != jobs]
        ended = [silence.jobs for silence in others if silence.until_ns <= now_ns]
        if len(others) - len(ended) >= MAX_SILENCES:
            raise RankwatchError(
                f"there are already {MAX_SILENCES:,} silences: lift some, and use a pattern"
            )
        silence = Silence(jobs, now_ns + to_ns(seconds), reason)
        with service_errors(self._client):
            async with self._client.pipeline() as pipe:
                if ended:
                    pipe.hdel(self._key, *ended)
                pipe.hset(self._key, jobs, layout.encode(silence))
                pipe.expire(self._key, _LONGEST_S)
                await pipe.execute()
        return silence

    async def lift(self, jobs: str) -> bool:
        """False if no active silence has exactly this pattern."""
        if all(silence.jobs != jobs for silence in await self.active()):
            return False
        with service_errors(self._client):
            return bool(await self._client.hdel(self._key, jobs))

    async def _read(self) -> tuple[int, list[Silence]]:
        """With the time on Redis's clock, the one that all workers share."""
        with service_errors(self._client):
            async with self._client.pipeline(transaction=False) as pipe:
                pipe.time()
                pipe.hvals(self._key)
                reply: Any = await pipe.execute()
        (seconds, micros), rows = reply
        stored = [layout.decode(row, Silence, self._key) for row in rows]
        for silence in stored:
            layout.check_version(b"%d" % silence.v, self._key)
        return seconds * SECOND + micros * 1000, stored


def _check(jobs: str, seconds: float, reason: str) -> None:
    if not jobs:
        raise RankwatchError("the job is empty: give its name, or '*' for every job")
    if not 0 < seconds <= _LONGEST_S:
        raise RankwatchError(f"a silence lasts between a moment and {LONGEST_DAYS} days")
    if max(len(jobs), len(reason)) > MAX_TEXT_CHARS:
        raise RankwatchError(f"shorten the pattern and the reason to {MAX_TEXT_CHARS} characters")
    try:
        (jobs + reason).encode()
    except UnicodeEncodeError:
        raise RankwatchError("the pattern or the reason is not UTF-8: retype it") from None
