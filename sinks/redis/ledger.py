"""The record of actions, and the breaker that limits them."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from redis.asyncio import Redis

from rankwatch.incidents import BREAKER, Action, Incident
from rankwatch.settings import Settings
from rankwatch.sinks.redis import layout
from rankwatch.sinks.redis.connection import service_errors
from rankwatch.units import counted, duration, to_ns

MAX_ACTIONS = 10_000
"""Of marks on nodes, and as many of the rest: a flood of refusals pushes no mark out."""
MAX_JOB_ACTIONS = 1000

_MOST_NAMES = 8
_TRIPPED = "the breaker is tripped"

_WRITE = """
local marks, others, of_job, breaker, tally, tallies = unpack(KEYS)
local stem, version, keep_ms, most, most_of_job, incident, revision, id = unpack(ARGV, 1, 8)
local function write(name, state, action, is_mark)
    local index = is_mark and marks or others
    redis.call('HSET', stem .. name, 'v', version, 'state', state, 'action', action,
        'incident', incident, 'revision', revision)
    redis.call('ZREM', is_mark and others or marks, name)
    redis.call('ZADD', index, digits(now_us), name)
    redis.call('ZADD', of_job, 'NX', digits(now_us), name)
    redis.call('ZREMRANGEBYRANK', of_job, 0, digits(-most_of_job - 1))
    for _, old in ipairs(redis.call('ZRANGE', index, 0, digits(-most - 1))) do
        redis.call('UNLINK', stem .. old)
        redis.call('ZREM', index, old)
    end
    for _, key in ipairs({stem .. name, index, of_job}) do redis.call('PEXPIRE', key, keep_ms) end
end
local before, judged = unpack(redis.call('HMGET', stem .. id, 'state', 'revision'))
"""

# Counts the action and records it in one step, so that no two workers pass the limit together.
# Only a refusal is judged again, and only once its incident has changed.
_ADMIT = """
local state, action, scope, member, limit, period_ms, refusal, trip_id, trip_state, trip =
    unpack(ARGV, 9)
if before and (before ~= 'refused' or tonumber(judged) >= tonumber(revision)) then return end
if scope ~= 'note' and (state == 'begun' or state == 'dry_run') then
    redis.call('ZREMRANGEBYSCORE', tally, '-inf', digits(now_ms - period_ms))
    if redis.call('EXISTS', breaker) == 0 and not redis.call('ZSCORE', tally, member)
        and redis.call('ZCARD', tally) >= tonumber(limit) then
        redis.call('SET', breaker, trip)
        write(trip_id, trip_state, trip, trip_state == 'done')
    end
    if redis.call('EXISTS', breaker) == 1 then
        state, action = 'refused', refusal
    else
        redis.call('ZADD', tally, digits(now_ms), member)
        redis.call('ZREMRANGEBYSCORE', tallies, '-inf', digits(now_ms - period_ms))
        redis.call('ZADD', tallies, digits(now_ms), tally)
        for _, key in ipairs({tally, tallies}) do redis.call('PEXPIRE', key, period_ms) end
    end
end
write(id, state, action, scope == 'node' and state == 'begun')
"""

_MOVE = """
local expected, state, action = unpack(ARGV, 9)
if before ~= expected then return 0 end
write(id, state, action, state ~= 'undone' and redis.call('ZSCORE', marks, id))
return 1
"""

_RESET = """
local tallies, breaker, dry_breaker = unpack(KEYS)
local trips = redis.call('MGET', breaker, dry_breaker)
for _, tally in ipairs(redis.call('ZRANGE', tallies, 0, -1)) do redis.call('UNLINK', tally) end
redis.call('UNLINK', tallies, breaker, dry_breaker)
return trips
"""


class Record(msgspec.Struct):
    action: Action
    incident: Incident
    """As much of it as an announcement needs."""
    revision: int


def action_id(incident: Incident, kind: str, target: str, dry_run: bool) -> str:
    """Every worker arrives at the same one. A dry run has its own, and so blocks nothing."""
    identity = layout.encode([incident.job, incident.id, kind, target, dry_run])
    return hashlib.blake2b(identity, digest_size=6).hexdigest()


class Ledger:
    """Raises ServiceError while Redis is unreachable, and FormatError for unreadable state."""

    def __init__(self, client: Redis, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._keys = layout.Keys(settings)
        self._stem = self._keys.action_stem
        self._indexes = [f"{self._keys.actions}:marks", f"{self._keys.actions}:others"]
        self._breakers = [f"{self._keys.actions}:breaker", f"{self._keys.actions}:dry:breaker"]
        self._tallies = f"{self._keys.actions}:tallies"
        self._admit = client.register_script(layout.LUA_CLOCK + _WRITE + _ADMIT)
        self._move = client.register_script(layout.LUA_CLOCK + _WRITE + _MOVE)
        self._reset = client.register_script(_RESET)

    async def admit(self, record: Record, scope: str) -> Record:
        """Stores a new action, unless the breaker refuses it. Returns what is stored for its ID."""
        action, settings = record.action, self._settings
        if scope == "node":
            tally, member, limit = "nodes", action.target, settings.act_max_nodes
            excess = f"more than {counted(limit, 'node')} to mark"
        else:
            tally = f"restarts:{layout.job_id(action.job)}"
            member, limit = action.incident, settings.act_max_restarts
            excess = f"more than {counted(limit, 'restart')} of job {action.job}"
        trip = replace(
            action,
            id=action_id(record.incident, BREAKER, f"{action.id}:{record.revision}", False),
            kind=BREAKER,
            target="",
            ref="",
            state="dry_run" if action.dry_run else "done",
            detail=f"{excess} in {duration(to_ns(settings.act_period_s))}",
        )
        refusal = replace(action, state="refused", detail=_TRIPPED)
        arguments = [action.state, layout.encode(action), scope, member, limit]
        arguments += [max(1, int(settings.act_period_s * 1000)), layout.encode(refusal)]
        arguments += [trip.id, trip.state, layout.encode(trip)]
        await self._run(self._admit, record, tally, arguments)
        return await self.get(action.id) or replace(record, action=refusal)

    async def move(self, record: Record, state: str, detail: str = "") -> Record | None:
        """Gives an action its next state. None if somebody else has moved it first."""
        action = replace(record.action, state=state, detail=detail)
        arguments = [record.action.state, state, layout.encode(action)]
        moved = await self._run(self._move, record, "nodes", arguments)
        return replace(record, action=action) if moved else None

    async def get(self, name: str) -> Record | None:
        return next(iter(await self._records([layout.job_id(name)])), None)

    async def of_incident(self, incident: Incident) -> list[Record]:
        (ids,) = await self._ids([incident.job])
        return [r for r in await self._records(ids) if r.action.incident == incident.id]

    async def recent(self, limit: int) -> list[Action]:
        """Newest first."""
        with service_errors(self._client):
            found: Any = [
                await self._client.zrevrange(index, 0, limit - 1) if limit else []
                for index in self._indexes
            ]
        actions = await self._actions(name.decode() for names in found for name in names)
        return sorted(actions, key=lambda action: -action.at_ns)[:limit]

    async def attach(self, incidents: Sequence[Incident]) -> None:
        """Fills in `actions`, which the detect stage knows nothing of."""
        by_job = await self._ids(list({incident.job for incident in incidents}))
        found: dict[tuple[str, str], list[Action]] = {}
        for action in await self._actions(name for ids in by_job for name in ids):
            found.setdefault((action.job, action.incident), []).append(action)
        for incident in incidents:
            incident.actions = found.get((incident.job, incident.id), incident.actions)

    async def trips(self) -> list[Action]:
        """What has tripped the breaker, and that of dry runs. Empty if nothing has."""
        with service_errors(self._client):
            return self._trips(await self._client.mget(self._breakers))

    async def reset(self) -> list[Action]:
        """Closes the breakers, and starts every count anew. Returns what had tripped them."""
        with service_errors(self._client):
            return self._trips(await self._reset([self._tallies, *self._breakers]))

    def _trips(self, rows: Any) -> list[Action]:
        pairs = zip(rows, self._breakers, strict=True)
        return [layout.decode(row, Action, key) for row, key in pairs if row]

    def _of_job(self, job: str) -> str:
        return f"{self._keys.actions}:job:{layout.job_id(job)}"

    async def _run(self, script: Any, record: Record, tally: str, own: Sequence[object]) -> Any:
        action = record.action
        tally = f"{self._keys.actions}:{'dry:' if action.dry_run else ''}{tally}"
        keys = [self._of_job(action.job), self._breakers[action.dry_run], tally, self._tallies]
        limits = [self._keys.record_ms, MAX_ACTIONS, MAX_JOB_ACTIONS]
        subject = [layout.encode(_slim(record.incident)), record.revision, action.id]
        with service_errors(self._client):
            return await script(
                [*self._indexes, *keys], [self._stem, layout.VERSION, *limits, *subject, *own]
            )

    async def _ids(self, jobs: Sequence[str]) -> list[list[str]]:
        with service_errors(self._client):
            async with self._client.pipeline(transaction=False) as pipe:
                for job in jobs:
                    pipe.zrange(self._of_job(job), 0, -1)
                return [[name.decode() for name in names] for names in await pipe.execute()]

    async def _actions(self, ids: Iterable[str]) -> list[Action]:
        return [layout.decode(row[0], Action, key) for key, row in await self._rows(ids, "action")]

    async def _records(self, ids: Iterable[str]) -> list[Record]:
        return [
            Record(
                layout.decode(action, Action, key),
                layout.decode(incident, Incident, key),
                layout.decode(revision, int, key),
            )
            for key, (action, incident, revision) in await self._rows(
                ids, "action", "incident", "revision"
            )
        ]

    async def _rows(self, ids: Iterable[str], *fields: str) -> list[tuple[str, list[bytes]]]:
        """Leaves out those that have expired."""
        keys = [self._stem + name for name in ids]
        with service_errors(self._client):
            async with self._client.pipeline(transaction=False) as pipe:
                for key in keys:
                    pipe.hmget(key, ["v", *fields])
                rows = await pipe.execute()
        found = [(key, row) for key, row in zip(keys, rows, strict=True) if row[0]]
        for key, row in found:
            layout.check_version(row[0], key)
        return [(key, row[1:]) for key, row in found]


def _slim(incident: Incident) -> Incident:
    few = {name: getattr(incident, name)[:_MOST_NAMES] for name in ("hosts", "pods", "devices")}
    return replace(incident, **few, culprits=[], waiting=[], chain=[], stacks=[], evidence=[])
