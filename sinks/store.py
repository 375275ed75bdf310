"""The workers' side of Redis: fenced snapshots, the outbox, and the state that `status` shows."""

import heapq
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from redis.asyncio import Redis

from rankwatch.errors import SettingsError
from rankwatch.incidents import Change, Incident
from rankwatch.ports import FencedError
from rankwatch.settings import Settings
from rankwatch.sinks import history, layout
from rankwatch.sinks.brief import brief, headline
from rankwatch.sinks.connection import service_errors
from rankwatch.sinks.orphans import Orphans, unwatched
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
local stem, history_stem, most_jobs, most_columns = take(), take(), take(), take()
local function forget(ids)
    for _, id in ipairs(ids) do
        redis.call('UNLINK', stem .. id, history_stem .. id)
        redis.call('ZREM', jobs, id)
        redis.call('ZREM', expiry, id)
    end
    return #ids
end
forget(redis.call('ZRANGEBYSCORE', expiry, '-inf', digits(now_ms), 'LIMIT', 0, 1000))
local deadline = digits(now_ms + retention)
for place = 5, #KEYS do
    local job, id, urgency, column = KEYS[place], take(), take(), take()
    if column ~= '' then
        redis.call('RPUSH', history_stem .. id, column)
        redis.call('LTRIM', history_stem .. id, digits(-most_columns), -1)
    end
    redis.call('PEXPIREAT', history_stem .. id, deadline)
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

# `blame` remembers whom an incident was counted against, as `END JOB HOST...`, so that the count
# can be taken back when the incident names other hosts, or is forgotten.
_RECORD = """
local incidents, expiry, blame, hosts = KEYS[3], KEYS[4], KEYS[5], KEYS[6]
local stem, host_stem, most_incidents = take(), take(), take()
local deadline = digits(now_ms + retention)
local function count(id, entry, detected)
    local words = {}
    for word in string.gmatch(entry or '', '[^ ]+') do words[#words + 1] = word end
    for place = 3, #words do
        local host, job = words[place], words[2]
        local own, jobs = host_stem .. host .. ':incidents', host_stem .. host .. ':jobs'
        if detected then
            if redis.call('ZADD', own, detected, id) == 1 then
                redis.call('HINCRBY', jobs, job, 1)
            end
            redis.call('PEXPIREAT', own, deadline)
            redis.call('PEXPIREAT', jobs, deadline)
        elseif redis.call('ZREM', own, id) == 1 and redis.call('HINCRBY', jobs, job, -1) <= 0 then
            redis.call('HDEL', jobs, job)
        end
        local left = redis.call('ZCARD', own)
        if left > 0 then redis.call('ZADD', hosts, left, host)
        else redis.call('ZREM', hosts, host) end
    end
end
local function forget(ids)
    for _, id in ipairs(ids) do
        count(id, redis.call('HGET', blame, id))
        redis.call('UNLINK', stem .. id)
        redis.call('HDEL', blame, id)
        redis.call('ZREM', incidents, id)
        redis.call('ZREM', expiry, id)
    end
end
forget(redis.call('ZRANGEBYSCORE', expiry, '-inf', digits(now_ms), 'LIMIT', 0, 100))
local written = tonumber(take())
for _ = 1, written do
    local id, detected, entry, incident = take(), take(), take(), take()
    local before = redis.call('HGET', blame, id)
    if before ~= entry then count(id, before) end
    count(id, entry, detected)
    redis.call('HSET', blame, id, entry)
    redis.call('HSET', stem .. id, 'v', version, 'incident', incident)
    redis.call('PEXPIREAT', stem .. id, deadline)
    redis.call('ZADD', incidents, detected, id)
    redis.call('ZADD', expiry, deadline, id)
end
if written > 0 then
    for place = 3, 6 do redis.call('PEXPIREAT', KEYS[place], deadline) end
end
local excess = redis.call('ZCARD', incidents) - most_incidents
if excess > 0 then forget(redis.call('ZRANGE', incidents, 0, digits(excess - 1))) end
return 0
"""

# The worker seen last stays however long ago that was, so that readers can tell how long.
_REPORT_HEALTH = """
local workers, healths = KEYS[1], KEYS[2]
local id, health, alive_ms, most_workers, retention = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
redis.call('ZADD', workers, digits(now_ms), id)
redis.call('HSET', healths, id, health)
local dead = redis.call('ZCOUNT', workers, '-inf', digits(now_ms - alive_ms))
local excess = math.max(dead, redis.call('ZCARD', workers) - most_workers)
if excess > 0 then
    for _, gone in ipairs(redis.call('ZRANGE', workers, 0, digits(excess - 1))) do
        redis.call('ZREM', workers, gone)
        redis.call('HDEL', healths, gone)
    end
end
redis.call('PEXPIRE', workers, retention)
redis.call('PEXPIRE', healths, retention)
"""


class RedisStore:
    """Implements `ports.StateStore`."""

    def __init__(self, client: Redis, settings: Settings) -> None:
        self.keys = layout.Keys(settings)
        self.orphans = Orphans(client, self.keys)
        self._client = client
        self._partition_counts: dict[str, int] = {}
        self._claim = client.register_script(layout.LUA_CLOCK + _CLAIM)
        self._writes = {
            source: client.register_script(layout.LUA_CLOCK + _FENCE + source)
            for source in (_SAVE, _PUBLISH, _RECORD)
        }
        self._report_health = client.register_script(layout.LUA_CLOCK + _REPORT_HEALTH)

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

    async def report_health(
        self, worker: str, counters: Mapping[str, int], kafka_heard: bool
    ) -> None:
        health = layout.WorkerHealth(
            worker=worker, counters=dict(counters), kafka_heard=kafka_heard
        )
        limits = [layout.WORKER_ALIVE_MS, layout.MAX_WORKERS, self.keys.retention_ms]
        with service_errors(self._client):
            await self._report_health(
                [self.keys.workers, self.keys.worker_health],
                [worker, layout.encode(health), *limits],
            )

    async def recall(
        self, jobs: Sequence[str], incidents: Sequence[str]
    ) -> tuple[list[list[bytes | None]], list[bytes | None]]:
        """Each job's `sampled_ns` and `open`, and how each incident was last recorded."""
        with service_errors(self._client):
            async with self._client.pipeline(transaction=False) as pipe:
                for job in jobs:
                    pipe.hmget(self.keys.job(job), ["sampled_ns", "open"])
                if incidents:
                    pipe.hmget(self.keys.incident_blame, incidents)
                rows = await pipe.execute()
        return rows[: len(jobs)], rows[-1] if incidents else []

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
        incidents = {
            layout.incident_id(report.status.job, incident.id): incident
            for report in reports
            for incident in report.status.incidents
        }
        jobs, recorded = await self._store.recall(
            [report.status.job for report in reports], list(incidents)
        )
        was_open = {name for _, names in jobs for name in (names or b"").decode().split()}
        news, blaming = {}, []
        for (name, incident), before in zip(incidents.items(), recorded, strict=True):
            changed = _blame(incident).encode() != before
            if incident.is_open or changed:
                news[name] = _row(incident)
            if changed and _blamed_hosts(incident):
                blaming.append(incident)
        if dropped := was_open - incidents.keys():
            for name, orphan in (await self._store.orphans.load(dropped)).items():
                news[name] = _row(_closed(orphan))
        if blaming:
            for name, twin in (await self._store.orphans.repeated_by(blaming, incidents)).items():
                news[name] = _row(_closed(twin), counts=False)
        # The jobs go last, since they overwrite what tells which incidents were open.
        await self._record([[name, *row] for name, row in news.items()])
        await self._publish_jobs(reports, [sampled for sampled, _ in jobs])

    async def _record(self, news: Sequence[list[Argument]]) -> None:
        keys = self._store.keys
        await self._store.write(
            _RECORD,
            self._key,
            self._epoch,
            [keys.incidents, keys.incident_expiry, keys.incident_blame, keys.hosts],
            [
                *(keys.incident_stem, keys.host_stem, layout.MAX_STORED_INCIDENTS, len(news)),
                *(part for row in news for part in row),
            ],
        )

    async def _publish_jobs(
        self, reports: Sequence[JobReport], sampled: Sequence[bytes | None]
    ) -> None:
        keys = self._store.keys
        names = [keys.jobs, keys.job_expiry]
        arguments: list[Argument] = [keys.job_stem, keys.history_stem]
        arguments += [layout.MAX_STORED_JOBS, history.MAX_COLUMNS]
        for report, before in zip(reports, sampled, strict=True):
            status = report.status
            column, sampled_ns = _column(report, before)
            names.append(keys.job(status.job))
            arguments += [layout.job_id(status.job), _URGENCY.get(status.state, len(_URGENCY))]
            arguments += [column, *_counted_pairs(_fields(report) | {"sampled_ns": sampled_ns})]
        if evicted := await self._store.write(_PUBLISH, self._key, self._epoch, names, arguments):
            log.warning(
                "Redis holds %d jobs: dropped the %d updated longest ago; lower retention_s",
                layout.MAX_STORED_JOBS,
                evicted,
            )


def _column(report: JobReport, sampled_ns: bytes | None) -> tuple[bytes, int]:
    """The column to add to the history, empty if none is due, and the time of the last one."""
    now_ns = report.status.updated_ns
    # A new owner's clock may be behind the last one's.
    if sampled_ns and sampled_ns.isdigit() and abs(now_ns - int(sampled_ns)) < history.COLUMN_NS:
        return b"", int(sampled_ns)
    return msgspec.json.encode(history.sample(report)), now_ns


def _closed(orphan: Incident) -> Incident:
    return unwatched(orphan, time.time_ns()) if orphan.is_open else orphan


def _row(incident: Incident, counts: bool = True) -> list[Argument]:
    return [incident.detected_ns // 10**6, _blame(incident, counts), layout.encode(incident)]


def _blamed_hosts(incident: Incident) -> list[str]:
    hosts = sorted({layout.host_id(host) for host in incident.hosts if host})
    return [] if incident.severity == "info" or len(hosts) > layout.MAX_BLAMED_HOSTS else hosts


def _blame(incident: Incident, counts: bool = True) -> str:
    hosts = _blamed_hosts(incident) if counts else []
    return " ".join([str(incident.resolved_ns), layout.job_id(incident.job) or "+", *hosts])


def _fields(report: JobReport) -> dict[str, Argument]:
    ranks = sorted(report.ranks, key=lambda row: (row.rank is None, row.rank or 0))
    fields: dict[str, Argument] = {
        "v": layout.VERSION,
        "status": layout.encode(report.status),
        "headline": layout.encode(headline(report.status)),
        "brief": layout.encode(brief(report.status)),
        "open": " ".join(
            layout.incident_id(report.status.job, i.id)
            for i in report.status.incidents
            if i.is_open
        ),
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
