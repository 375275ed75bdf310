"""The state of both stages, in trace time: in one long job, and during and after many small ones.

Each job is one node of 8 ranks. Of the many, every tenth hangs and the others finish. State is
counted in the interpreter's allocated blocks, since freed memory may well stay resident.
"""

import gc
import os
import sys
import time
from collections.abc import Iterable, Iterator

from kafka import KafkaProducer

from benchmarks.harness import (
    SAME_MEMORY,
    Bench,
    Figure,
    WrongResult,
    cpu_s,
    in_new_process,
    peak_mb,
)
from lab.cluster import Cluster
from lab.large_job import CULPRIT, PER_NODE, LargeJob, Plan
from lab.processes import wait_until
from rankwatch.batches import Batch
from rankwatch.settings import Settings
from rankwatch.streams.detect.judge import Judge, relax_collector
from rankwatch.streams.join.joiner import Joiner
from rankwatch.units import SECOND, to_ns
from rankwatch.windows import Pulse
from rankwatch.wire import BATCHES, WINDOWS

_START_NS = 1_800_000_000 * SECOND
_SECONDS = 14
_HANG_STEP = 5
_HANGS_EVERY = 10
_SETTLE_S = 65
"""The stages forget only after they have been caught up for a minute."""
_SHORT_RUN_S = 1100
"""Long enough to fill the longest history that is kept: 1,024 calls of a group."""


class _Stages:
    def __init__(self, settings: Settings) -> None:
        relax_collector()
        self.joiner, self.judge = Joiner(), Judge(settings.rules_for)
        self.named: set[tuple[str, str, tuple[int, ...]]] = set()
        self.finished: set[str] = set()

    def advance(self, frames: Iterable[bytes], now_ns: int) -> None:
        """One second, with the two ticks that a worker makes in it."""
        messages = [m for f in frames for m in self.joiner.apply(BATCHES.decode(f), now_ns)]
        for message in (*messages, *self.joiner.flush(now_ns), Pulse([0])):
            self.judge.apply(WINDOWS.decode(WINDOWS.encode(message)), now_ns)
        for tick_ns in (now_ns, now_ns + SECOND // 2):
            for change in self.judge.tick(tick_ns):
                incident = change.incident
                self.named.add((incident.job, incident.kind, tuple(incident.culprits)))
            statuses = (report.status for report in self.judge.reports(tick_ns))
            self.finished.update(status.job for status in statuses if status.state == "finished")


def _frames(healthy: Batch, hung: Batch, jobs: int) -> list[bytes]:
    frames = []
    for number in range(jobs):
        batch = healthy if number % _HANGS_EVERY else hung
        batch.job = f"job-{number}"
        frames.append(BATCHES.encode(batch))
    return frames


def _blocks() -> int:
    gc.collect()
    return sys.getallocatedblocks()


def many_jobs(jobs: int) -> list[Figure]:
    settings = Settings()
    healthy = LargeJob(Plan(PER_NODE, _SECONDS - 3, _START_NS))
    hung = LargeJob(Plan(PER_NODE, _SECONDS, _START_NS, hang_step=_HANG_STEP))
    stages = _Stages(settings)
    empty, took_s = _blocks(), 0.0
    end_ns = _START_NS + _SECONDS * SECOND
    for now_ns in range(_START_NS + SECOND, end_ns + 1, SECOND):
        frames = _frames(*healthy.batches(now_ns), *hung.batches(now_ns), jobs)
        began = time.process_time()
        stages.advance(frames, now_ns)
        took_s += time.process_time() - began
    hangs = {(f"job-{number}", "hang", (CULPRIT,)) for number in range(0, jobs, _HANGS_EVERY)}
    if stages.named != hangs or len(stages.finished) != jobs - len(hangs):
        wrong = sorted(stages.named ^ hangs)[:3]
        raise WrongResult(f"of {jobs:,} jobs, {len(stages.finished):,} finished; wrong: {wrong}")
    frames.clear()
    full = _blocks()
    for second in range(_SETTLE_S):
        stages.advance([], end_ns + to_ns(settings.forget_after_s) + second * SECOND)
    stages.named.clear()
    stages.finished.clear()
    left = _blocks() - empty
    name = f"{jobs:,} jobs of 8 ranks, both stages"
    verdicts = f"all {len(hangs)} hangs named, and no other incident"
    held = f"{left:,} of {full - empty:,} blocks; {stages.judge.jobs} jobs"
    return [
        Figure(name, took_s / _SECONDS, "cores", None, verdicts),
        Figure(f"{name}: resident", peak_mb(os.getpid()), "MB"),
        Figure(f"{name}: state left an hour later", 100 * left / (full - empty), "%", 1, held),
    ]


def _in_a_worker(cluster: Cluster, jobs: int) -> Iterator[Figure]:
    """The same with lighter jobs, which one core keeps up with, through Kafka into Redis."""
    cluster.start_workers(1)
    (worker,) = cluster.workers
    start_ns = time.time_ns()
    healthy = LargeJob(Plan(PER_NODE, _SECONDS - 3, start_ns, layers=1))
    hung = LargeJob(Plan(PER_NODE, _SECONDS, start_ns, layers=1, hang_step=_HANG_STEP))
    producer = KafkaProducer(bootstrap_servers=cluster.settings.kafka, linger_ms=20)
    before_s = cpu_s(worker.pid)
    for now_ns in range(start_ns + SECOND, start_ns + _SECONDS * SECOND + 1, SECOND):
        frames = _frames(*healthy.batches(now_ns), *hung.batches(now_ns), jobs)
        time.sleep(max(now_ns - time.time_ns(), 0) / SECOND)
        for number, frame in enumerate(frames):
            producer.send(cluster.settings.events_topic, frame, key=b"%d" % number)
    producer.close()
    expected = {
        f"job-{number}": ("finished", []) if number % _HANGS_EVERY else ("hung", [[CULPRIT]])
        for number in range(jobs)
    }

    def is_judged() -> bool:
        time.sleep(0.5)  # Asking more often would take CPU time from the worker.
        found = cluster.query(lambda queries: queries.jobs(limit=jobs)).items
        return expected == {j.job: (j.state, [i.culprits for i in j.incidents]) for j in found}

    wait_until(is_judged, 60, "each job's verdict")
    cores = (cpu_s(worker.pid) - before_s) / ((time.time_ns() - start_ns) / SECOND)
    name = f"{jobs:,} lighter jobs in a `worker`"
    yield Figure(name, cores, "cores", None, "every hang named in Redis, and no other incident")
    yield Figure(f"{name}: resident", peak_mb(worker.pid), "MB")


def long_job() -> Figure:
    job = LargeJob(Plan(PER_NODE, 10 * _SHORT_RUN_S, _START_NS, layers=1))
    stages = _Stages(Settings())
    empty, short, long = _blocks(), 0, 0
    for second in range(1, 10 * _SHORT_RUN_S):
        now_ns = _START_NS + second * SECOND
        stages.advance(map(BATCHES.encode, job.batches(now_ns)), now_ns)
        if second % 10 == 0:
            long = max(long, sys.getallocatedblocks() - empty)
            short = long if second <= _SHORT_RUN_S else short
    if stages.named:
        raise WrongResult(f"a healthy job raised {sorted(stages.named)}")
    label = "both stages, live: state for ten times the run length"
    return Figure(label, long / short, "x", SAME_MEMORY, f"at most {long:,} over {short:,} blocks")


def measure(bench: Bench) -> Iterator[Figure]:
    yield in_new_process(long_job)
    yield from in_new_process(many_jobs, bench.sizes.jobs)
    with bench.cluster() as cluster:
        yield from _in_a_worker(cluster, bench.sizes.jobs)
