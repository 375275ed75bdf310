"""One sink's place in the outbox, and the turn that lets one worker at a time advance it."""

import uuid
from dataclasses import dataclass
from typing import Any

from redis.asyncio import Redis

from rankwatch.incidents import Change
from rankwatch.settings import Settings
from rankwatch.sinks.redis import layout
from rankwatch.sinks.redis.connection import service_errors

TURN_S = 5.0
"""How long a turn outlives its last renewal, and so how long a dead worker delays alerts."""
RENEW_S = 1.0
LOOK_BACK_S = 600
"""A new sink starts this far back: it hears what was queued during start-up, but no history."""

ENTRIES_PER_READ = 200

# Moves the stored place up to the caller's, whether or not the turn is still the caller's: what
# was sent was sent. That also restores the place after a wipe. A `turn_ms` of 0 ends the turn.
_HOLD = """
local place, turn = KEYS[1], KEYS[2]
local owner, turn_ms, retention, look_back, version, id, n = unpack(ARGV)
local function split(entry)
    local ms, count = string.match(entry, '^(%d+)-(%d+)$')
    return tonumber(ms) or 0, tonumber(count) or 0
end
local stored = redis.call('HGET', place, 'id')
local ms, count = split(id)
local stored_ms, stored_count = split(stored or '')
if not stored and (ms == 0 or ms > now_ms) then
    redis.call('HSET', place, 'v', version, 'id', digits(now_ms - look_back) .. '-0', 'n', 0)
elseif ms > stored_ms or (ms == stored_ms and count > stored_count) then
    redis.call('HSET', place, 'v', version, 'id', id, 'n', n)
end
redis.call('PEXPIRE', place, retention)
local held = (redis.call('GET', turn) or owner) == owner
if held and turn_ms == '0' then redis.call('DEL', turn)
elseif held then redis.call('SET', turn, owner, 'PX', turn_ms) end
local now = redis.call('HMGET', place, 'id', 'n')
return {held and 1 or 0, now[1], now[2], digits(now_ms)}
"""

EntryId = tuple[int, int]
"""Milliseconds on Redis's clock, and a count within them."""


@dataclass(frozen=True, slots=True)
class Entry:
    id: EntryId
    number: int
    """Counts the outbox's entries, so that a jump shows how many were trimmed unread."""
    fields: dict[bytes, bytes]


class OutboxReader:
    def __init__(self, client: Redis, settings: Settings, sink: str) -> None:
        self._client = client
        self._keys = layout.Keys(settings)
        self._place = self._keys.sink(sink)
        self._owner = uuid.uuid4().hex
        self._hold = client.register_script(layout.LUA_CLOCK + _HOLD)
        self._done: tuple[EntryId, int] = ((0, 0), 0)
        self._now_ms = 0

    async def hold(self) -> bool:
        """Stores our place, and takes or renews the turn. False while another worker has it."""
        return await self._exchange(TURN_S)

    async def release(self) -> None:
        await self._exchange(0)

    async def read(self) -> list[Entry]:
        """The entries after our place. Waits for one, but not past the turn's next renewal."""
        after = _spell(self._done[0])
        with service_errors(self._client):
            reply: Any = await self._client.xread(
                {self._keys.outbox: after}, count=ENTRIES_PER_READ, block=int(RENEW_S * 1000)
            )
        if not reply:
            return []
        # The reply's shape depends on the protocol that the URL asks for.
        rows = next(iter(reply.values()))[0] if isinstance(reply, dict) else reply[0][1]
        return [Entry(_parse(id_), _number(fields.get(b"n")), fields) for id_, fields in rows]

    def change_of(self, entry: Entry) -> Change:
        """Raises FormatError for an entry that this release cannot read."""
        where = f"{self._keys.outbox} (entry {_spell(entry.id)})"
        layout.check_version(entry.fields.get(b"v"), where)
        return layout.decode(entry.fields.get(b"change"), Change, where)

    def is_done(self, entry: Entry) -> bool:
        return entry.id <= self._done[0]

    def missed_before(self, entry: Entry) -> int:
        last = self._done[1]
        return max(0, entry.number - last - 1) if last else 0

    def age_s(self, entry: Entry) -> float:
        """As of the last `hold`."""
        return (self._now_ms - entry.id[0]) / 1000

    def finish(self, entry: Entry) -> None:
        """Moves our place past `entry`. Other workers learn of it at the next `hold`."""
        self._done = max(self._done, (entry.id, entry.number or self._done[1]))

    async def _exchange(self, turn_s: float) -> bool:
        times = [int(turn_s * 1000), self._keys.retention_ms, LOOK_BACK_S * 1000]
        with service_errors(self._client):
            held, id_, number, now_ms = await self._hold(
                [self._place, f"{self._place}:turn"],
                [self._owner, *times, layout.VERSION, _spell(self._done[0]), self._done[1]],
            )
        self._done, self._now_ms = (_parse(id_), _number(number)), int(now_ms)
        return bool(held)


def _parse(entry_id: bytes) -> EntryId:
    ms, count = entry_id.split(b"-")
    return int(ms), int(count)


def _spell(entry_id: EntryId) -> str:
    return f"{entry_id[0]}-{entry_id[1]}"


def _number(field: bytes | None) -> int:
    return int(field) if field and field.isdigit() else 0
