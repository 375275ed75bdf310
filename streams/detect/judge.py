"""The detect stage of one partition: windows in, incidents out. No I/O, and no clock of its own."""

import gc
import logging
from collections.abc import Callable

from rankwatch.incidents import Change
from rankwatch.limits import MAX_JOBS, MAX_UNPACKED_SNAPSHOT_BYTES
from rankwatch.rules import Rules
from rankwatch.status import JobReport
from rankwatch.streams.detect.attempt.pipeline_health import Signal
from rankwatch.streams.detect.casebook import Casebook
from rankwatch.streams.detect.job import Job
from rankwatch.streams.detect.report import report
from rankwatch.units import SECOND, to_ns
from rankwatch.windows import Pulse, Windows
from rankwatch.wire import Codec

log = logging.getLogger(__name__)

_SNAPSHOTS: Codec[dict[str, Job]] = Codec(
    "detect snapshot", b"D", 1, dict[str, Job], MAX_UNPACKED_SNAPSHOT_BYTES
)
_TICK_NS_PER_RANK = SECOND // 18_000
"""A tick looks at every rank, so the largest jobs get every second one."""
_REFRESH_NS = 15 * SECOND
_REPORT_NS_PER_RANK = SECOND // 2000
"""Large jobs are reported less often, unless something happens."""
_OBJECTS_PER_COLLECTION = 100_000


def relax_collector() -> None:
    """For a process that judges. At Python's usual rate, the collector takes 40% of a large job's
    time, and finds no cycle."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


class Judge:
    """`live` is False for a replay, which has no producers to lose and forgets no job."""

    def __init__(
        self, rules_for: Callable[[str], Rules], snapshot: bytes | None = None, live: bool = True
    ) -> None:
        self._rules_for = rules_for
        self._jobs = _SNAPSHOTS.decode(snapshot) if snapshot else {}
        self._signal = Signal() if live else None
        self._reported_ns: dict[str, int] = {}
        self._judged_ns: dict[str, int] = {}
        self._heard: set[str] = set()
        self._closed: dict[str, Job] = {}

    @property
    def jobs(self) -> int:
        return len(self._jobs)

    def apply(self, message: Windows | Pulse, now_ns: int) -> None:
        """Raises OverflowError for the first message of a job that there is no room for."""
        if isinstance(message, Pulse):
            if self._signal:
                self._signal.hear(message, now_ns)
            return
        rules = self._rules_for(message.job)
        if job := self._jobs.get(message.job) or self._admit(message, rules):
            job.apply(message, now_ns, rules)
            self._heard.add(message.job)

    def tick(self, now_ns: int, caught_up: bool = True) -> list[Change]:
        """Judge every job that is due."""
        if self._signal:
            self._signal.tick(now_ns, caught_up)
        changes = []
        for name, job in list(self._jobs.items()):
            if not 0 < now_ns - self._judged_ns.get(name, 0) < _size(job) * _TICK_NS_PER_RANK:
                self._judged_ns[name] = now_ns
                changes += self.tick_job(name, now_ns)
        return changes

    def tick_job(self, name: str, now_ns: int, final: bool = False) -> list[Change]:
        """Judge one job. `final` says that its input, in a replay, has ended."""
        job = self._jobs.get(name)
        if job is None or not job.sources.lineages:
            return []
        rules, state = self._rules_for(name), job.state
        if self._signal and job.is_over(now_ns, rules, self._signal):
            self._closed[name] = self._jobs.pop(name)
            changes = job.close(now_ns)
        else:
            changes = self._judge(job, now_ns, rules, final)
        if changes or job.state != state:
            self._reported_ns.pop(name, None)
        return changes

    def reports(self, now_ns: int, force: bool = False) -> list[JobReport]:
        """The reports that are due: at once after a change, and otherwise every second or so."""
        due = [name for name in self._jobs if force or self._is_due(name, now_ns)]
        self._heard.difference_update(due)
        self._reported_ns.update(dict.fromkeys(due, now_ns))
        jobs = {**self._closed, **{name: self._jobs[name] for name in due}}
        for name in self._closed.keys() - self._jobs.keys():
            self._reported_ns.pop(name, None)
            self._judged_ns.pop(name, None)
            self._heard.discard(name)
        self._closed.clear()
        return [
            report(job, self._rules_for(name), now_ns, self._signal)
            for name, job in jobs.items()
            if job.sources.lineages
        ]

    def snapshot(self) -> bytes:
        return _SNAPSHOTS.encode(self._jobs)

    def _judge(self, job: Job, now_ns: int, rules: Rules, final: bool) -> list[Change]:
        if self._signal is None:
            return job.tick(now_ns, rules, None, final)
        try:
            return job.tick(now_ns, rules, self._signal, final)
        except Exception:
            # One job's state must not stop the alerts of the others. Its windows rebuild it.
            log.exception("judging job %r failed; its state is rebuilt", job.cases.job)
            self._closed[job.cases.job] = self._jobs.pop(job.cases.job)
            job.sources.lineages.clear()
            return job.close(now_ns)

    def _admit(self, message: Windows, rules: Rules) -> Job | None:
        # A producer goes on reporting the files of a job that was forgotten.
        forget_ns = to_ns(rules.forget_after_s)
        if (
            self._signal
            and message.windows
            and all(w.now_ns - w.last_ns >= forget_ns for w in message.windows)
        ):
            return None
        if len(self._jobs) >= MAX_JOBS:
            raise OverflowError(f"more than {MAX_JOBS} jobs on one partition")
        # Not the start time: a job that was forgotten and comes back must not repeat its ids.
        seed = max((window.now_ns for window in message.windows), default=0)
        job = self._jobs[message.job] = Job(Casebook(message.job, seed))
        return job

    def _is_due(self, name: str, now_ns: int) -> bool:
        if name not in self._reported_ns:
            return True
        ranks = _size(self._jobs[name])
        interval_ns = (
            max(SECOND, ranks * _REPORT_NS_PER_RANK) if name in self._heard else _REFRESH_NS
        )
        return now_ns - self._reported_ns[name] >= interval_ns


def _size(job: Job) -> int:
    return sum(len(lineage.attempt.ranks) for lineage in job.sources.lineages.values())
