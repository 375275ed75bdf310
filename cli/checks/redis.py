"""Checks Redis: that it takes writes, and keeps what it is given."""

import asyncio
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from rankwatch.cli.checks.finding import PATIENCE_S, Finding, failure
from rankwatch.errors import RankwatchError, ServiceError
from rankwatch.settings import Settings
from rankwatch.sinks.redis import layout
from rankwatch.sinks.redis.connection import connect, service_errors
from rankwatch.sinks.redis.overrides import Overrides
from rankwatch.sinks.redis.queries import Queries, Workers
from rankwatch.tasks import timeout
from rankwatch.units import counted

_FULL_SHARE = 0.9
# Workers write through scripts, which an ACL can forbid by themselves.
_WRITE = "redis.call('SET', KEYS[1], '1', 'PX', 10000) return redis.call('DEL', KEYS[1])"


@dataclass(slots=True)
class Result:
    findings: list[Finding] = field(default_factory=list)
    partitions: dict[str, int] = field(default_factory=dict)
    """Of each topic, when the stored state was built."""


async def look(settings: Settings) -> Result:
    result = Result()
    if not settings.redis:
        detail = "not configured; `worker`, `status` and `serve` need RANKWATCH_REDIS"
        result.findings.append(Finding("redis", "skipped", detail))
        return result
    try:
        async with timeout(PATIENCE_S), connect(settings) as client:
            await _inspect(client, settings, result)
    except asyncio.TimeoutError:
        slow = ServiceError(f"no answer in {PATIENCE_S} s: check its load, and the network")
        result.findings.append(failure("redis", slow))
    except RankwatchError as error:
        result.findings.append(failure("redis", error))
    return result


async def _inspect(client: Redis, settings: Settings, result: Result) -> None:
    add, keys = result.findings.append, layout.Keys(settings)
    with service_errors(client):
        await client.ping()
        await client.eval(_WRITE, 1, keys.doctor)
        add(Finding("redis", "ok", "reachable, and takes writes and scripts"))
        info = await _if_allowed(client.info())
        saving = await _if_allowed(client.config_get("save"))
        stored: Any = await client.hgetall(keys.partitions)
    if info.get("cluster_enabled"):
        fix = "point RANKWATCH_REDIS at a single primary"
        add(failure("redis", ServiceError(f"Redis Cluster is not supported: {fix}")))
    add(_eviction(info))
    add(_persistence(info, saving.get("save")))
    for topic, count in stored.items():
        result.partitions[topic.decode()] = layout.decode(count, int, keys.partitions)
    result.findings += _flow(await Queries(client, settings).workers())
    overrides = Overrides(client, settings)
    await overrides.load()
    for problem in overrides.problems:
        detail, _, fix = problem.rpartition(": ")
        add(Finding("redis.rules", "warning", detail, fix))
    if errors := await Queries(client, settings).delivery_errors():
        detail = f"{counted(len(errors), 'alert')} lately given up; last, {errors[0]}"
        fix = "mend that sink, then prove it with `rankwatch doctor --send-test`"
        add(Finding("redis.deliveries", "warning", detail, fix))


def _flow(workers: Workers) -> Iterator[Finding]:
    check, fix = "workers.flow", "read the workers' logs and /readyz"
    for problem in workers.problems:
        yield Finding(check, "failed", problem, fix, ServiceError.exit_code)
    if workers.gap:
        yield Finding(check, "warning", workers.gap, fix)
    elif workers.alive and not workers.problems:
        yield Finding(check, "ok", f"{counted(len(workers.alive), 'worker')} with no problem")
    if set_aside := sum(health.counters.get("set_aside", 0) for health in workers.alive):
        detail = (
            f"the workers have set aside {counted(set_aside, 'message')} since they started, "
            "so some jobs may not be watched"
        )
        fix = "their logs say why; with signing on, look for a producer without its namespace's key"
        yield Finding("workers.input", "warning", detail, fix)


async def _if_allowed(question: Awaitable[Any]) -> dict[str, Any]:
    """Hosted Redis often forbids INFO and CONFIG."""
    try:
        return dict(await question)
    except ResponseError:
        return {}


def _eviction(info: dict[str, Any]) -> Finding:
    check = "redis.eviction"
    policy, limit = info.get("maxmemory_policy"), info.get("maxmemory", 0)
    if policy is None:
        return Finding(check, "skipped", "this Redis does not tell its eviction policy")
    if not limit:
        return Finding(check, "ok", "no memory limit, so nothing is evicted")
    if policy != "noeviction":
        detail = f"with {policy}, a full Redis drops unsent alerts and state without a word"
        return Finding(check, "warning", detail, "set maxmemory-policy to noeviction")
    share = info.get("used_memory", 0) / limit
    detail = f"noeviction, and {share:.0%} of maxmemory is used"
    if share > _FULL_SHARE:
        return Finding(check, "warning", detail, "raise its maxmemory, or lower retention_s")
    return Finding(check, "ok", detail)


def _persistence(info: dict[str, Any], snapshots: str | None) -> Finding:
    check, fix = "redis.persistence", "start it with --appendonly yes, on a lasting volume"
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        return Finding(check, "warning", "its last write to disk failed", "check its log and disk")
    if info.get("aof_enabled"):
        return Finding(check, "ok", "the append-only file is on")
    if "aof_enabled" not in info:
        return Finding(check, "skipped", "this Redis does not tell whether it saves")
    if snapshots:
        detail = "only snapshots are on, so a crash loses what came after the last"
        return Finding(check, "warning", detail, fix)
    detail = "no append-only file, so a restart can lose incidents, silences and thresholds"
    return Finding(check, "warning", detail, fix)
