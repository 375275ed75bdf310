"""The detect stage on one large job, which runs well, then has a straggler, and then hangs.

It is driven in trace time as a worker drives it: a frame from each node every second, a tick and
the reports that are due twice a second, and a snapshot every `snapshot_s` and after each change.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.harness import Bench, Figure, WrongResult, in_new_process, peak_mb
from benchmarks.large_job import CULPRIT, LargeJob, Plan
from rankwatch.incidents import Incident
from rankwatch.settings import Settings
from rankwatch.streams.judge import Judge
from rankwatch.units import SECOND, to_ns
from rankwatch.windows import Pulse
from rankwatch.wire import WINDOWS

_START_NS = 1_800_000_000 * SECOND
_SECONDS = 56
_SLOW_STEPS = range(15, 35)
_TICK_NS = SECOND // 2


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


def measure(bench: Bench) -> Iterator[Figure]:
    few, many = bench.sizes.ranks
    small, large = in_new_process(detect, few), in_new_process(detect, many)
    name = f"detect, {many:,} ranks"
    for phase, costs in large.costs.items():
        detail = f"mean of {len(costs)} s; the worst took {max(costs):.2f} CPU s"
        yield Figure(f"{name}: {phase}", sum(costs) / len(costs), "cores", 1, detail)
    snapshot = f"largest snapshot {large.snapshot_bytes / 1e6:.1f} MB"
    yield Figure(f"{name}: resident", large.peak_mb, "MB", 2000, snapshot)
    yield Figure(f"{name}: hung rank named after", large.named_s, "s", 10, "in trace time")
    yield Figure(
        f"detect: cost per event, {many:,} over {few:,} ranks",
        large.ns_per_event / small.ns_per_event,
        "x",
        1.5,
        f"{large.ns_per_event:.0f} over {small.ns_per_event:.0f} ns",
    )
