"""What a sink remembers about each incident: a map in Redis with a bound and an expiry."""

from typing import Any, Generic, TypeVar

from redis.asyncio import Redis

from rankwatch.settings import Settings
from rankwatch.sinks.redis import layout
from rankwatch.sinks.redis.connection import service_errors

T = TypeVar("T")

MAX_ENTRIES = 10_000

_PUT = """
local entries, ages = KEYS[1], KEYS[2]
local id, value, retention, most = unpack(ARGV)
redis.call('HSET', entries, id, value)
redis.call('ZADD', ages, digits(now_us), id)
local evicted = redis.call('ZRANGE', ages, 0, digits(-most - 1))
for _, old in ipairs(evicted) do
    redis.call('HDEL', entries, old)
    redis.call('ZREM', ages, old)
end
redis.call('PEXPIRE', entries, retention)
redis.call('PEXPIRE', ages, retention)
return #evicted
"""


class IncidentMap(Generic[T]):
    """The version is part of the key, so a release never meets entries that it cannot read."""

    def __init__(self, client: Redis, settings: Settings, sink: str, name: str, shape: type[T]):
        keys = layout.Keys(settings)
        self._client = client
        self._key = f"{keys.sink(sink)}:{name}:v{layout.VERSION}"
        self._ages = f"{self._key}:ages"
        self._retention_ms = keys.retention_ms
        self._shape = shape
        self._put = client.register_script(layout.LUA_CLOCK + _PUT)

    async def get(self, incident: str) -> T | None:
        with service_errors(self._client):
            row: Any = await self._client.hget(self._key, incident)
        return None if row is None else layout.decode(row, self._shape, self._key)

    async def values(self) -> list[T]:
        with service_errors(self._client):
            rows: Any = await self._client.hvals(self._key)
        return [layout.decode(row, self._shape, self._key) for row in rows]

    async def put(self, incident: str, value: T) -> int:
        """Returns how many of the oldest entries had to make room."""
        with service_errors(self._client):
            evicted = await self._put(
                [self._key, self._ages],
                [incident, layout.encode(value), self._retention_ms, MAX_ENTRIES],
            )
        return int(evicted)

    async def remove(self, incident: str) -> None:
        with service_errors(self._client):
            async with self._client.pipeline() as pipe:
                pipe.hdel(self._key, incident)
                pipe.zrem(self._ages, incident)
                await pipe.execute()
