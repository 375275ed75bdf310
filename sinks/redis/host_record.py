"""The record of each host and GPU: the incidents that named it, and the hours that it worked."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import msgspec
from redis.asyncio import Redis

from rankwatch.incidents import Incident
from rankwatch.lifecycle import ENDED_STATES
from rankwatch.sinks.redis import layout
from rankwatch.status import JobReport, RankStatus
from rankwatch.units import SECOND

PERIOD_MS = 10 * 86_400_000
"""Hours are added up for periods this long, so that a large cluster's take little room."""
_COUNT_EVERY_NS = 300 * SECOND
_LONGEST_GAP_NS = 6 * 3600 * SECOND
_HOSTS_PER_CALL = 256
_WHOLE_HOST = ""


class GpuRecord(msgspec.Struct):
    gpu: str
    """Its UUID, or else its PCI address."""
    incidents: int
    gpu_hours: float
    incidents_per_gpu_hour: float | None


class Culprit(msgspec.Struct):
    """A host that several incidents named."""

    host: str
    incidents: int
    jobs: int
    """How many jobs those incidents belong to."""
    last_ns: int
    gpu_hours: float = 0
    """For how long ranks were seen on it, added up."""
    incidents_per_gpu_hour: float | None = None
    gpus: list[GpuRecord] = []
    """Those that were named, most often first."""


def time_to_count(report: JobReport, counted_ns: bytes | None) -> tuple[int, int | str]:
    """How much of the job's time to count now, and up to when it will then have been counted."""
    now_ns, ended = report.status.updated_ns, report.status.state in ENDED_STATES
    since_ns = int(counted_ns) if counted_ns and counted_ns.isdigit() else now_ns
    if not ended and 0 <= now_ns - since_ns < _COUNT_EVERY_NS:
        return 0, since_ns
    return min(max(now_ns - since_ns, 0), _LONGEST_GAP_NS), "" if ended else now_ns


def hours(ranks: Sequence[RankStatus], time_ns: int) -> Iterator[list[str | int]]:
    """The arguments of the script `HOURS`, for a few hosts at a time."""
    seconds: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for rank in ranks:
        if rank.rank is not None:
            gpus = seconds[layout.host_id(rank.host)]
            gpus[_WHOLE_HOST] += round(time_ns / SECOND)
            if rank.gpu:
                gpus[layout.host_id(rank.gpu)] = round(time_ns / SECOND)
    hosts = list(seconds.items())
    for first in range(0, len(hosts), _HOSTS_PER_CALL):
        some = hosts[first : first + _HOSTS_PER_CALL]
        arguments: list[str | int] = [len(some)]
        for host, gpus in some:
            arguments += [host, len(gpus), *(part for pair in gpus.items() for part in pair)]
        yield arguments


def blamed_gpus(incident: Incident, ranks: Sequence[RankStatus]) -> str:
    """As `HOST/GPU` for each, with spaces between them."""
    named = set(incident.devices)
    pairs = {(rank.host, rank.gpu) for rank in ranks if rank.gpu in named} if named else set()
    words = (f"{layout.host_id(host)}/{layout.host_id(gpu or '')}" for host, gpu in sorted(pairs))
    return " ".join(words) if len(incident.hosts) <= layout.MAX_BLAMED_HOSTS else ""


async def read(client: Redis, keys: layout.Keys, limit: int) -> list[Culprit]:
    """The hosts that two or more incidents named, most incidents first."""
    ids: Any = await client.zrevrangebyscore(keys.hosts, "+inf", 2, 0, limit)
    async with client.pipeline(transaction=False) as pipe:
        for host in ids:
            stem = keys.host_stem + host.decode()
            pipe.zcard(f"{stem}:incidents")
            pipe.hlen(f"{stem}:jobs")
            pipe.zrange(f"{stem}:incidents", -1, -1, withscores=True)
            pipe.hvals(f"{stem}:gpus")
            pipe.hgetall(f"{stem}:seconds")
        rows = iter(await pipe.execute())
    culprits = []
    for host, incidents, jobs, last, gpus, seconds in zip(ids, *[rows] * 5, strict=True):
        if incidents >= 2 and last:
            worked = _hours_worked(seconds, keys.record_ms)
            culprit = Culprit(unquote(host.decode()), incidents, jobs, int(last[0][1]) * 10**6)
            culprit.gpu_hours, culprit.incidents_per_gpu_hour = _rate(
                incidents, worked[_WHOLE_HOST]
            )
            named = Counter(gpu for words in gpus for gpu in words.decode().split())
            culprit.gpus = [
                GpuRecord(unquote(gpu), count, *_rate(count, worked[gpu]))
                for gpu, count in sorted(named.items(), key=lambda item: (-item[1], item[0]))
            ]
            culprits.append(culprit)
    return sorted(culprits, key=lambda c: (-c.incidents, -c.jobs, -c.last_ns, c.host))


def _hours_worked(seconds: dict[bytes, bytes], record_ms: int) -> defaultdict[str, float]:
    """By GPU. Of the oldest period, only the share that lies within the record counts."""
    oldest = (time.time() * 1000 - record_ms) / PERIOD_MS
    worked: defaultdict[str, float] = defaultdict(float)
    for field, value in seconds.items():
        period, _, gpu = field.decode().partition(":")
        worked[gpu] += int(value) / 3600 * min(max(int(period) + 1 - oldest, 0), 1)
    return worked


def _rate(incidents: int, gpu_hours: float) -> tuple[float, float | None]:
    return round(gpu_hours, 3), float(f"{incidents / gpu_hours:.3g}") if gpu_hours else None
