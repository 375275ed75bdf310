"""The readers' side of Redis. A query fetches little more than the rows that it returns."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from redis.asyncio import Redis

from rankwatch.settings import Settings
from rankwatch.sinks import layout
from rankwatch.sinks.connection import service_errors
from rankwatch.sinks.layout import DeliveryError
from rankwatch.status import JobStatus, RankStatus

T = TypeVar("T")

# Members of a sorted set do not expire. Workers remove them as they publish, but there may be no
# worker left. `pcall` lets a reader without the right to write go on.
_LIST_JOBS = """
local jobs, expiry, offset, limit = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
for _, id in ipairs(redis.call('ZRANGEBYSCORE', expiry, '-inf', digits(now_ms), 'LIMIT', 0, 1000))
do
    redis.pcall('ZREM', jobs, id)
    redis.pcall('ZREM', expiry, id)
end
local total = redis.call('ZCOUNT', expiry, '(' .. digits(now_ms), '+inf')
if tonumber(limit) == 0 then return {total, {}} end
return {total, redis.call('ZRANGE', jobs, offset, digits(offset + limit - 1))}
"""


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: list[T]
    total: int
    """How many there are over all pages."""


class Queries:
    """Raises ServiceError while Redis is unreachable, and FormatError for unreadable state."""

    def __init__(self, client: Redis, settings: Settings) -> None:
        self._client = client
        self._keys = layout.Keys(settings)
        self._list_jobs = client.register_script(layout.LUA_CLOCK + _LIST_JOBS)

    async def jobs(self, offset: int = 0, limit: int = 50) -> Page[JobStatus]:
        """Most urgent state first, and by name within a state."""
        _check_range(offset, limit)
        span = [min(offset, layout.MAX_STORED_JOBS), min(limit, layout.MAX_STORED_JOBS)]
        with service_errors(self._client):
            total, ids = await self._list_jobs([self._keys.jobs, self._keys.job_expiry], span)
            keys = [self._keys.job_stem + job_id.decode() for job_id in ids]
            async with self._client.pipeline(transaction=False) as pipe:
                for key in keys:
                    pipe.hmget(key, ["v", "status"])
                rows = await pipe.execute()
        statuses = [_status(key, row) for key, row in zip(keys, rows, strict=True)]
        return Page([status for status in statuses if status], total)

    async def job(self, name: str) -> JobStatus | None:
        key = self._keys.job(name)
        return _status(key, await self._read(key, ["v", "status"]))

    async def ranks(
        self, name: str, offset: int = 0, limit: int = layout.RANKS_PER_PAGE
    ) -> Page[RankStatus]:
        """By rank, with unknown ranks last. Empty for an unknown job."""
        _check_range(offset, limit)
        key, size = self._keys.job(name), layout.RANKS_PER_PAGE
        version, count = await self._read(key, ["v", "rank_count"])
        if count is None:
            return Page([], 0)
        layout.check_version(version, key)
        total = layout.decode(count, int, key)
        end = min(offset + limit, total)
        if offset >= end:
            return Page([], total)
        fields = [layout.rank_page(page) for page in range(offset // size, (end - 1) // size + 1)]
        pages = await self._read(key, fields)
        rows = [row for page in pages if page for row in layout.decode(page, list[RankStatus], key)]
        return Page(rows[offset % size :][: end - offset], total)

    async def notable_ranks(self, name: str, limit: int) -> list[RankStatus]:
        """Culprits first, then those most worth a look; at most MAX_NOTABLE_RANKS."""
        _check_range(0, limit)
        key = self._keys.job(name)
        version, notable = await self._read(key, ["v", "notable"])
        if notable is None:
            return []
        layout.check_version(version, key)
        return layout.decode(notable, list[RankStatus], key)[:limit]

    async def delivery_errors(self) -> list[DeliveryError]:
        """The notifications last given up, newest first."""
        key = self._keys.delivery_errors
        with service_errors(self._client):
            rows: Any = await self._client.lrange(key, 0, -1)
        return [layout.decode(row, DeliveryError, key) for row in rows]

    async def _read(self, key: str, fields: list[str]) -> Any:
        with service_errors(self._client):
            return await self._client.hmget(key, fields)


def _status(key: str, row: list[bytes | None]) -> JobStatus | None:
    version, status = row
    if status is None:
        return None
    layout.check_version(version, key)
    return layout.decode(status, JobStatus, key)


def _check_range(offset: int, limit: int) -> None:
    if offset < 0 or limit < 0:
        raise ValueError("offset and limit must not be negative")
