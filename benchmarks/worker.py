"""One `rankwatch worker`, with both stages, from real Kafka into real Redis.

Its CPU time is counted from the moment that it is given its partitions.
"""

import time
from collections.abc import Iterator
from functools import partial

import msgspec
import orjson

from benchmarks.floor import floor_beside
from benchmarks.harness import Backlog, Bench, Figure, Lap, WrongResult, cpu_s, growth, peak_mb
from benchmarks.large_job import LargeJob, Plan
from benchmarks.tail import ship
from lab.cluster import Cluster
from lab.processes import wait_until
from rankwatch.batches import Batch
from rankwatch.events import End
from rankwatch.producers.kafka.client import Publisher
from rankwatch.units import SECOND, to_ns

_WARM_UP_S = 3
_PATIENCE_S = 600


def measure(bench: Bench) -> Iterator[Figure]:
    run = partial(_catch_up, bench)
    long = bench.laps(run, bench.backlog)
    yield bench.backlog.ratio("`worker`", long, 3)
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
    with bench.cluster() as cluster:
        cluster.start_workers(1)
        yield from _live(cluster, bench.sizes.live_ranks, bench.sizes.watch_s)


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


def _live(cluster: Cluster, ranks: int, seconds: int) -> Iterator[Figure]:
    """Every node of a simulated job publishes as often as a tailer polls."""
    (worker,) = cluster.workers
    poll_ns = to_ns(cluster.settings.poll_s)
    start_ns = time.time_ns() + 2 * SECOND
    job = LargeJob(Plan(ranks, _WARM_UP_S + seconds + 1, start_ns))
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
    name = f"`worker`, live, {ranks:,} ranks"
    pace = f"{len(counted) / seconds:,.0f} batches and {events / seconds:,.0f} events a second"
    yield Figure(name, took_s / seconds, "cores", None, pace)
    each = f"{took_s / len(counted) * 1e6:,.0f} µs a batch, windows included"
    yield Figure(name, took_s / floor_s, "x floor", None, each)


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
