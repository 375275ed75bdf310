"""The detect stage on one large job, which runs well, then has a straggler, and then hangs.

It is driven in trace time as a worker drives it: a frame from each node every second, a tick and
the reports that are due twice a second, and a snapshot every `snapshot_s` and after each change.
A shorter run at a live pace, through Kafka and a real worker into Redis, adds what those cost.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from kafka import KafkaProducer

from benchmarks.harness import Bench, Figure, WrongResult, cpu_s, in_new_process, peak_mb
from benchmarks.large_job import CULPRIT, LargeJob, Plan
from lab.cluster import Cluster
from lab.processes import wait_until
from rankwatch.incidents import Incident
from rankwatch.settings import Settings
from rankwatch.streams.detect.judge import Judge, relax_collector
from rankwatch.units import SECOND, to_ns
from rankwatch.windows import Pulse
from rankwatch.wire import WINDOWS

_START_NS = 1_800_000_000 * SECOND
_SECONDS = 56
_SLOW_STEPS = range(15, 35)
_TICK_NS = SECOND // 2
_NAMED_WITHIN_S = 10
_LIVE_SECONDS = 26
_LIVE_HANG_STEP = 10
_SENDS_PER_SECOND = 8


@dataclass
class Run:
    costs: dict[str, list[float]] = field(default_factory=dict)
    """CPU time of each second of the job, by what the stage then held against it."""
    events: int = 0
    named_s: float = 0
    snapshot_bytes: int = 0
    peak_mb: float = 0

    @property
    def ns_per_event(self) -> float:
        return sum(map(sum, self.costs.values())) / self.events * 1e9


class _Stage:
    def __init__(self) -> None:
        self.incidents: dict[str, Incident] = {}
        self.snapshot_bytes = 0
        self._settings = Settings()
        self._judge = Judge(self._settings.rules_for)
        self._save_ns = 0

    def advance(self, frames: list[bytes], now_ns: int) -> None:
        judge = self._judge
        for frame in frames:
            judge.apply(WINDOWS.decode(frame), now_ns)
        changes = judge.tick(now_ns)
        judge.reports(now_ns, force=bool(changes))
        for change in changes:
            self.incidents.setdefault(change.incident.kind, change.incident)
        if changes or now_ns >= self._save_ns:
            self._save_ns = now_ns + to_ns(self._settings.snapshot_s)
            self.snapshot_bytes = max(self.snapshot_bytes, len(judge.snapshot()))


def detect(ranks: int) -> Run:
    relax_collector()
    job = LargeJob(Plan(ranks, _SECONDS, _START_NS, 32, _SLOW_STEPS, _SLOW_STEPS.stop))
    stage, run = _Stage(), Run()
    pulse = WINDOWS.encode(Pulse(list(range(8))))
    for now_ns in range(_START_NS + SECOND, _START_NS + _SECONDS * SECOND, SECOND):
        frames = [pulse, *map(WINDOWS.encode, job.windows(now_ns))]
        began = time.process_time()
        # Nodes are not in step, so each tick finds half of them a second out of date.
        stage.advance(frames[::2], now_ns)
        stage.advance(frames[1::2], now_ns + _TICK_NS)
        phase = next(reversed(stage.incidents), "healthy")
        run.costs.setdefault(phase, []).append(time.process_time() - began)
    verdicts = {kind: incident.culprits for kind, incident in stage.incidents.items()}
    if verdicts != {"straggler": [CULPRIT], "hang": [CULPRIT]} or job.hung_ns is None:
        raise WrongResult(f"the detect stage misjudged {ranks:,} ranks: {verdicts}")
    run.named_s = (stage.incidents["hang"].detected_ns - job.hung_ns) / SECOND
    run.events, run.snapshot_bytes = job.events, stage.snapshot_bytes
    run.peak_mb = peak_mb(os.getpid())
    return run


def _play(cluster: Cluster, seconds: list[list[bytes]]) -> list[float]:
    """Publishes each second's frames in that second. Returns the worker's CPU time before each."""
    settings, (worker,) = cluster.settings, cluster.workers
    producer = KafkaProducer(bootstrap_servers=settings.kafka, batch_size=1 << 19, linger_ms=20)
    readings = []
    due = time.monotonic()
    for frames in seconds:
        readings.append(cpu_s(worker.pid))
        for turn in range(_SENDS_PER_SECOND):
            for frame in frames[turn::_SENDS_PER_SECOND]:
                producer.send(settings.windows_topic, frame, partition=0)
            due += 1 / _SENDS_PER_SECOND
            time.sleep(max(due - time.monotonic(), 0))
    producer.close()
    return readings


def _in_a_worker(cluster: Cluster, ranks: int) -> Iterator[Figure]:
    start_ns = time.time_ns()
    job = LargeJob(Plan(ranks, _LIVE_SECONDS, start_ns, hang_step=_LIVE_HANG_STEP))
    times = range(start_ns + SECOND, start_ns + _LIVE_SECONDS * SECOND, SECOND)
    seconds = [[*map(WINDOWS.encode, job.windows(now_ns))] for now_ns in times]
    cluster.start_workers(1)
    began_ns = time.time_ns() - SECOND
    readings = _play(cluster, seconds)
    hang, *others = wait_until(lambda: (now := cluster.job()) and now.incidents, 60, "the hang")
    if others or (hang.kind, hang.culprits) != ("hang", [CULPRIT]) or job.hung_ns is None:
        raise WrongResult(f"the worker misjudged {ranks:,} ranks: {[hang, *others]}"[:400])
    named_s = ((hang.detected_ns - began_ns) - (job.hung_ns - start_ns)) / SECOND
    name = f"detect in a `worker`, {ranks:,} ranks"
    # A worker that falls behind uses a whole core and no more, so this limit is below 1.
    for phase, span in (("healthy", readings[2:_LIVE_HANG_STEP]), ("hang", readings[-8:])):
        cores = (span[-1] - span[0]) / (len(span) - 1)
        if named_s <= _NAMED_WITHIN_S:
            yield Figure(
                f"{name}: {phase}", cores, "cores", 0.95, "with Faust and Redis; 1 would be behind"
            )
        else:
            yield Figure(f"{name}: {phase}", None, "", None, f"fell behind, on {cores:.2f} cores")
    yield Figure(f"{name}: resident", peak_mb(cluster.workers[0].pid), "MB", 2000)
    yield Figure(f"{name}: hung rank named after", named_s, "s", _NAMED_WITHIN_S, "wall clock")


def measure(bench: Bench) -> Iterator[Figure]:
    few, many = bench.sizes.ranks
    small, large = in_new_process(detect, few), in_new_process(detect, many)
    name = f"detect, {many:,} ranks"
    for phase, costs in large.costs.items():
        detail = f"mean of {len(costs)} s; the worst took {max(costs):.2f} CPU s"
        yield Figure(f"{name}: {phase}", sum(costs) / len(costs), "cores", 1, detail)
    snapshot = f"largest snapshot {large.snapshot_bytes / 1e6:.1f} MB"
    yield Figure(f"{name}: resident", large.peak_mb, "MB", 2000, snapshot)
    yield Figure(
        f"{name}: hung rank named after", large.named_s, "s", _NAMED_WITHIN_S, "trace time"
    )
    yield Figure(
        f"detect: cost per event, {many:,} over {few:,} ranks",
        large.ns_per_event / small.ns_per_event,
        "x",
        1.5,
        f"{large.ns_per_event:.0f} over {small.ns_per_event:.0f} ns",
    )
    with bench.cluster() as cluster:
        yield from _in_a_worker(cluster, many)
