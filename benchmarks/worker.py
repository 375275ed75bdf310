"""One `rankwatch worker`, with both stages, from real Kafka into real Redis.

Its CPU time is counted from the moment that it is given its partitions.
"""

import time
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
import orjson

from benchmarks.floor import floor_beside
from benchmarks.harness import (
    DENSE_CALLS,
    Backlog,
    Bench,
    Figure,
    Lap,
    WrongResult,
    cpu_s,
    growth,
    peak_mb,
)
from lab.large_job import LargeJob, Plan
from benchmarks.tail import ship
from lab.cluster import Cluster
from lab.dense_job import NODE_RANKS, write_job
from lab.processes import wait_until
from rankwatch.batches import Batch, Chunk
from rankwatch.events import End, Event
from rankwatch.producers.kafka.client import Publisher
from rankwatch.units import SECOND, to_ns

_PREPARE_S = 15
_WARM_UP_S = 3
_PATIENCE_S = 600


def measure(bench: Bench) -> Iterator[Figure]:
    run = partial(_catch_up, bench)
    long = bench.laps(run, bench.backlog)
    yield bench.backlog.ratio("`worker`, dense backlog", long, 0.5)
    busy = min(lap.cpu_s / lap.wall_s for lap in long)
    yield Figure(
        "`worker`: busy while it catches up",
        100 * busy,
        "% of a core",
        None,
        "the floor takes some",
    )
    for shape, backlog in bench.other_shapes.items():
        yield backlog.ratio(f"`worker`, {shape}", bench.laps(run, backlog), None)
    yield growth("`worker`", bench.laps(run, bench.tenth), long)
    sizes = bench.sizes
    for name, ranks, make_job, target in (
        ("dense", sizes.live_dense_ranks, partial(_DenseJob, bench.folder / "live"), 0.5),
        ("75 events a rank a second", sizes.live_ranks, LargeJob, 3),
    ):
        with bench.cluster() as cluster:
            cluster.start_workers(1)
            label = f"`worker`, live, {ranks:,} ranks, {name}"
            cores, ratio = _live(cluster, make_job, ranks, sizes.watch_s)
            yield from (cores._replace(label=label), ratio._replace(label=label, at_most=target))


class _DenseJob:
    """The dense job's events, in the batches that its tailers would send."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        folder.mkdir()
        write_job(folder, plan.ranks, plan.seconds, DENSE_CALLS, plan.start_ns)
        decode = msgspec.json.Decoder(Event).decode_lines
        self._events = [decode((folder / f"rank{n}.jsonl").read_bytes()) for n in range(plan.ranks)]
        self._sent = [0] * plan.ranks
        self.nodes = plan.ranks // NODE_RANKS

    def batches(self, now_ns: int) -> Iterator[Batch]:
        for first in range(0, len(self._events), NODE_RANKS):
            chunks = [self._chunk(rank, now_ns) for rank in range(first, first + NODE_RANKS)]
            yield Batch("dense", chunks[0].meta.host, chunks)

    def _chunk(self, rank: int, now_ns: int) -> Chunk:
        events, first = self._events[rank], self._sent[rank]
        self._sent[rank] = bisect(events, now_ns, first, key=lambda event: event.ts)
        return Chunk(events[0], "file", first, events[first : self._sent[rank]])


def _catch_up(bench: Bench, backlog: Backlog) -> Lap:
    """On a backlog that waits in Kafka."""
    spans = sum(path.read_bytes().count(b'"ev":"E"') for path in backlog.folder.iterdir())
    with bench.cluster() as cluster:
        tail, _ = ship(cluster, backlog)
        tail.stop()
        cluster.start_workers(1)
        (worker,) = cluster.workers
        before_s, began = cpu_s(worker.pid), time.monotonic()
        with floor_beside(worker.pid, backlog.folder) as floor:
            _await_spans(cluster, spans)
        took_s, wall_s = cpu_s(worker.pid) - before_s, time.monotonic() - began
        return Lap(took_s, floor.line_s * backlog.lines, peak_mb(worker.pid), wall_s)


def _live(cluster: Cluster, make_job: Callable, ranks: int, seconds: int) -> tuple[Figure, Figure]:
    """Every node of a simulated job publishes as often as a tailer polls."""
    (worker,) = cluster.workers
    poll_ns = to_ns(cluster.settings.poll_s)
    start_ns = time.time_ns() + _PREPARE_S * SECOND
    job = make_job(Plan(ranks, _WARM_UP_S + seconds + 1, start_ns))
    end_ns = start_ns + (_WARM_UP_S + seconds) * SECOND
    publisher = Publisher(cluster.settings)
    sent: list[Batch] = []
    readings = []
    for now_ns in range(start_ns + poll_ns, end_ns + 1, poll_ns):
        batches = list(job.batches(now_ns))
        time.sleep(max(now_ns - time.time_ns(), 0) / SECOND)
        readings.append(cpu_s(worker.pid))
        publisher.publish(batches)
        sent += batches
    publisher.flush(_PATIENCE_S)
    publisher.close()
    chunks = (chunk for batch in sent for chunk in batch.chunks)
    _await_spans(cluster, sum(type(event) is End for chunk in chunks for event in chunk.events))
    warm_up = _WARM_UP_S * SECOND // poll_ns
    counted = sent[warm_up * job.nodes :]
    took_s = readings[-1] - readings[warm_up - 1]
    events, floor_s = _floor(counted)
    pace = f"{len(counted) / seconds:,.0f} batches and {events / seconds:,.0f} events a second"
    each = f"{took_s / len(counted) * 1e6:,.0f} µs a batch, windows included"
    return (
        Figure("", took_s / seconds, "cores", None, pace),
        Figure("", took_s / floor_s, "x floor", None, each),
    )


def _floor(batches: list[Batch]) -> tuple[int, float]:
    """The number of events, and the CPU time of `orjson.loads` on their lines."""
    encode, loads = msgspec.json.Encoder().encode, orjson.loads
    lines = [encode(event) for batch in batches for chunk in batch.chunks for event in chunk.events]
    began = time.process_time()
    for line in lines:
        loads(line)
    return len(lines), time.process_time() - began


def _await_spans(cluster: Cluster, spans: int) -> None:
    def arrived() -> bool:
        time.sleep(0.1)  # Asking more often would take CPU time from the worker.
        job = cluster.job()
        if job and (job.spans > spans or job.lost_records):
            raise WrongResult(f"the worker counts {job.spans:,} of {spans:,} spans: {job.summary}")
        return job is not None and job.spans == spans

    wait_until(arrived, _PATIENCE_S, f"{spans:,} spans to reach Redis")
