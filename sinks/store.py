"""The workers' side of Redis: fenced snapshots, the outbox, and the state that `status` shows."""

import heapq
import logging
from collections.abc import Sequence
from typing import Any

from redis.asyncio import Redis

from rankwatch.errors import SettingsError
from rankwatch.incidents import Change
from rankwatch.ports import FencedError
from rankwatch.settings import Settings
from rankwatch.sinks import layout
from rankwatch.sinks.connection import service_errors
from rankwatch.status import JOB_STATES, JobReport, RankStatus

log = logging.getLogger(__name__)

Argument = bytes | str | int

_JOBS_PER_CALL = 100  # Redis serves nobody else while a script runs.
_MOST_NOTABLE_FIRST = ("culprit", "failed", "unobserved", "waiting", "exited", "starting")
_NOTABILITY = {state: place for place, state in enumerate(_MOST_NOTABLE_FIRST)}
_URGENCY = {state: place for place, state in enumerate(JOB_STATES)}

# An epoch is a time, not a count, so that a claim on a wiped Redis still outranks all before it.
_CLAIM = """
local state, retention = KEYS[1], ARGV[1]
local epoch = digits(math.max(now_us, (redis.call('HGET', state, 'epoch') or 0) + 1))
redis.call('HSET', state, 'epoch', epoch)
redis.call('PEXPIRE', state, retention)
return redis.call('HMGET', state, 'epoch', 'v', 'snapshot', 'next_offset')
"""

# Begins every write under a lease. `take` yields the script's arguments in turn.
_FENCE = """
local taken = 0
local function take() taken = taken + 1; return ARGV[taken] end
local state, partitions = KEYS[1], KEYS[2]
local epoch, retention, version = take(), take(), take()
if tonumber(redis.call('HGET', state, 'epoch') or 0) > tonumber(epoch) then return -1 end
redis.call('HSET', state, 'epoch', epoch)
redis.call('PEXPIRE', state, retention)
for _ = 1, tonumber(take()) do redis.call('HSETNX', partitions, take(), take()) end
redis.call('PEXPIRE', partitions, retention)
"""

# The snapshot goes last: Redis undoes nothing when a script fails, and a change that is queued
# without its snapshot is merely recognised when it comes again.
_SAVE = """
local outbox, count, seen = KEYS[3], KEYS[4], KEYS[5]
local snapshot, next_offset, most_queued, most_seen = take(), take(), take(), take()
local changes = tonumber(take())
for _ = 1, changes do
    local id, change = take(), take()
    if not redis.call('ZSCORE', seen, id) then
        local n = digits(redis.call('INCR', count))
        redis.call('XADD', outbox, 'MAXLEN', most_queued, '*',
            'v', version, 'n', n, 'change', change)
        redis.call('ZADD', seen, digits(now_ms), id)
    end
end
if changes > 0 then
    local oldest = digits(math.max(0, now_ms - retention))
    redis.call('XTRIM', outbox, 'MINID', oldest)
    redis.call('ZREMRANGEBYSCORE', seen, '-inf', oldest)
    redis.call('ZREMRANGEBYRANK', seen, 0, digits(-most_seen - 1))
    for _, key in ipairs({outbox, count, seen}) do redis.call('PEXPIRE', key, retention) end
end
redis.call('HSET', state, 'v', version, 'snapshot', snapshot, 'next_offset', next_offset)
return 0
"""

# Returns how many jobs were evicted before their time.
_PUBLISH = """
local jobs, expiry = KEYS[3], KEYS[4]
local stem, most_jobs = take(), take()
local function forget(ids)
    for _, id in ipairs(ids) do
        redis.call('UNLINK', stem .. id)
        redis.call('ZREM', jobs, id)
        redis.call('ZREM', expiry, id)
    end
    return #ids
end
forget(redis.call('ZRANGEBYSCORE', expiry, '-inf', digits(now_ms), 'LIMIT', 0, 1000))
local deadline = digits(now_ms + retention)
for place = 5, #KEYS do
    local job, id, urgency = KEYS[place], take(), take()
    redis.call('UNLINK', job)
    for _ = 1, tonumber(take()) do redis.call('HSET', job, take(), take()) end
    redis.call('PEXPIREAT', job, deadline)
    redis.call('ZADD', jobs, urgency, id)
    redis.call('ZADD', expiry, deadline, id)
end
redis.call('PEXPIREAT', jobs, deadline)
redis.call('PEXPIREAT', expiry, deadline)
local excess = redis.call('ZCARD', expiry) - most_jobs
if excess <= 0 then return 0 end
return forget(redis.call('ZRANGE', expiry, 0, digits(excess - 1)))
"""


class RedisStore:
    """Implements `ports.StateStore`."""

    def __init__(self, client: Redis, settings: Settings) -> None:
        self.keys = layout.Keys(settings)
        self._client = client
        self._partition_counts: dict[str, int] = {}
        self._claim = client.register_script(layout.LUA_CLOCK + _CLAIM)
        self._writes = {
            source: client.register_script(layout.LUA_CLOCK + _FENCE + source)
            for source in (_SAVE, _PUBLISH)
        }

    async def ping(self) -> None:
        with service_errors(self._client):
            await self._client.ping()

    async def check_partitions(self, counts: dict[str, int]) -> None:
        """Remembers each topic's partition count, and refuses one that has changed.

        Snapshots are kept by partition, and a new count sends a job's messages to another one.
        """
        key = self.keys.partitions
        with service_errors(self._client):
            async with self._client.pipeline() as pipe:
                for topic, count in counts.items():
                    pipe.hsetnx(key, topic, str(count))
                pipe.pexpire(key, self.keys.retention_ms)
                pipe.hgetall(key)
                stored = (await pipe.execute())[-1]
        for topic, count in counts.items():
            before = layout.decode(stored[topic.encode()], int, key)
            if before != count:
                raise SettingsError(
                    f"topic {topic} has {count} partitions, but the state in Redis was built on "
                    f"{before}: to migrate, restart workers and producers with a new "
                    f"RANKWATCH_PREFIX and RANKWATCH_PARTITIONS={count} (see docs/redis.md)"
                )
        self._partition_counts.update(counts)

    async def claim(self, stage: str, partition: int) -> "RedisLease":
        key = self.keys.state(stage, partition)
        with service_errors(self._client):
            epoch, version, snapshot, offset = await self._claim([key], [self.keys.retention_ms])
        if snapshot is None:
            return RedisLease(self, key, int(epoch), None, None)
        layout.check_version(version, key)
        return RedisLease(self, key, int(epoch), snapshot, layout.decode(offset, int, key))

    async def write(
        self, source: str, state: str, epoch: int, keys: list[str], arguments: list[Argument]
    ) -> int:
        """Runs a lease's script, unless a later claim has fenced `epoch`."""
        fence: list[Argument] = [epoch, self.keys.retention_ms, layout.VERSION]
        with service_errors(self._client):
            result = await self._writes[source](
                [state, self.keys.partitions, *keys],
                [*fence, *_counted_pairs(self._partition_counts), *arguments],
            )
        if result < 0:
            raise FencedError(f"another worker has claimed {state}")
        return int(result)


class RedisLease:
    """Implements `ports.Lease`."""

    def __init__(
        self,
        store: RedisStore,
        key: str,
        epoch: int,
        snapshot: bytes | None,
        next_offset: int | None,
    ) -> None:
        self._store = store
        self._key = key
        self._epoch = epoch
        self.snapshot = snapshot
        self.next_offset = next_offset

    async def save(self, snapshot: bytes, next_offset: int, changes: Sequence[Change] = ()) -> None:
        keys = self._store.keys
        queued = {f"{c.incident.id}:{c.revision}": layout.encode(c) for c in changes}
        limits = [layout.MAX_OUTBOX_CHANGES, layout.MAX_REMEMBERED_CHANGES]
        await self._store.write(
            _SAVE,
            self._key,
            self._epoch,
            [keys.outbox, keys.outbox_count, keys.outbox_seen],
            [snapshot, next_offset, *limits, *_counted_pairs(queued)],
        )
        self.snapshot, self.next_offset = snapshot, next_offset

    async def publish(self, reports: Sequence[JobReport]) -> None:
        # Once even without reports, so that the caller learns of a lost lease.
        for first in range(0, len(reports) or 1, _JOBS_PER_CALL):
            await self._publish(reports[first : first + _JOBS_PER_CALL])

    async def _publish(self, reports: Sequence[JobReport]) -> None:
        keys = self._store.keys
        names = [keys.jobs, keys.job_expiry]
        arguments: list[Argument] = [keys.job_stem, layout.MAX_STORED_JOBS]
        for report in reports:
            status = report.status
            names.append(keys.job(status.job))
            arguments += [layout.job_id(status.job), _URGENCY.get(status.state, len(_URGENCY))]
            arguments += _counted_pairs(_fields(report))
        if evicted := await self._store.write(_PUBLISH, self._key, self._epoch, names, arguments):
            log.warning(
                "Redis holds %d jobs: dropped the %d updated longest ago; lower retention_s",
                layout.MAX_STORED_JOBS,
                evicted,
            )


def _fields(report: JobReport) -> dict[str, Argument]:
    ranks = sorted(report.ranks, key=lambda row: (row.rank is None, row.rank or 0))
    fields: dict[str, Argument] = {
        "v": layout.VERSION,
        "status": layout.encode(report.status),
        "rank_count": len(ranks),
        "notable": layout.encode(heapq.nsmallest(layout.MAX_NOTABLE_RANKS, ranks, key=_notability)),
    }
    for page, first in enumerate(range(0, len(ranks), layout.RANKS_PER_PAGE)):
        fields[layout.rank_page(page)] = layout.encode(ranks[first : first + layout.RANKS_PER_PAGE])
    return fields


def _notability(row: RankStatus) -> tuple[int, float]:
    return _NOTABILITY.get(row.state, len(_NOTABILITY)), -(row.excess or 0.0)


def _counted_pairs(pairs: dict[str, Any]) -> list[Argument]:
    """A mapping as the scripts read it: its length, then keys and values in turn."""
    return [len(pairs), *(part for pair in pairs.items() for part in pair)]
