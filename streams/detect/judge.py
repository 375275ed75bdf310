"""The detect stage of one partition: windows in, incidents out. No I/O, and no clock of its own."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import compress, islice

import numpy as np

from rankwatch.incidents import Change
from rankwatch.lifecycle import ENDED_STATES, State
from rankwatch.limits import MAX_JOBS, MAX_NAMESAKES, MAX_UNPACKED_SNAPSHOT_BYTES
from rankwatch.rules import Rules
from rankwatch.status import JobReport
from rankwatch.streams.detect.attempt.pipeline_health import PipelineHealth
from rankwatch.streams.detect.base.ranks import Ranks
from rankwatch.streams.detect.casebook import Casebook
from rankwatch.streams.detect.causes.nodes import Nodes
from rankwatch.streams.detect.causes.seats import Machines
from rankwatch.streams.detect.job import Job
from rankwatch.streams.detect.namesakes import Namesakes
from rankwatch.streams.detect.report import report
from rankwatch.streams.detect.sources import Sources
from rankwatch.streams.tables.rows import ROW
from rankwatch.units import SECOND, to_ns
from rankwatch.windows import NodeNews, Pulse, Sheet, Windows, unpack_windows
from rankwatch.wire import Codec

log = logging.getLogger(__name__)

_SNAPSHOTS: Codec[dict[str, Job]] = Codec(
    "detect snapshot", b"D", 2, dict[str, Job], MAX_UNPACKED_SNAPSHOT_BYTES
)
_PAUSE_NS_PER_LOOK = 20_000
_LONGEST_PAUSE_NS_PER_RANK = 55_000
"""After a tick whose rules have read many ranks, a pause leaves most of the core to the rest."""
_REFRESH_NS = 15 * SECOND
_REPORT_NS_PER_RANK, _LARGE_REPORT_NS_PER_RANK = SECOND // 400, SECOND // 2700
_USUAL_LONGEST_REPORT_NS = 10 * SECOND
"""A report lists every rank, so large jobs get fewer, unless something happens."""
_RANKS_REPORTED_AT_ONCE = 8192
_ALERT_NS_PER_RANK = 30_000
_TICKS_BEFORE_REBUILD = 20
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
        self.errors = 0
        """How often judging a job has failed. A replay raises the error instead."""
        self._rules_for = rules_for
        self._jobs = _SNAPSHOTS.decode(snapshot) if snapshot else {}
        self._nodes = Nodes(snapshot)
        self._namesakes: dict[str, Namesakes] = {}
        """The jobs again, by the name in their traces."""
        for job in self._jobs.values():
            self._named(job.traced_name).jobs.append(job)
        self._health = PipelineHealth() if live else None
        self._reported_ns: dict[str, int] = {}
        self._judged: dict[str, tuple[int, int]] = {}
        """When each name was last judged, and the pause that is to follow."""
        self._alerting_ns: dict[str, int] = {}
        """Until when a large job's report waits, so that it does not hold up an alert."""
        self._heard: set[str] = set()
        self._closed: dict[str, Job] = {}

    @property
    def jobs(self) -> int:
        return len(self._jobs)

    @property
    def ranks(self) -> int:
        return sum(map(_size, self._jobs.values()))

    def apply(self, message: Windows | Sheet | Pulse | NodeNews, now_ns: int) -> None:
        """Raises OverflowError for a message of a job that there is no room for."""
        if isinstance(message, Pulse):
            if self._health:
                self._health.hear(message, now_ns)
            return
        if isinstance(message, NodeNews):
            self._nodes.apply(message, now_ns)
            return
        rules = self._rules_for(message.job)
        if isinstance(message, Sheet):
            self._apply_sheet(message, now_ns, rules)
            return
        if message.job not in self._namesakes:
            if self._health and _is_forgotten(message, rules):
                return
            job = self._new_job(message)
            self._named(message.job).jobs.append(job)
        namesakes = self._namesakes[message.job]
        namesakes.apply(message, now_ns, rules)
        self._heard.update(job.name for job in namesakes.jobs)

    def _apply_sheet(self, sheet: Sheet, now_ns: int, rules: Rules) -> None:
        """Its rows serve for ranks that only carry on. The other windows are read one by one."""
        rows = np.frombuffer(sheet.rows, ROW)
        left = np.ones(len(rows), np.bool_)
        for job in self._namesakes[sheet.job].jobs if sheet.job in self._namesakes else ():
            left &= ~job.apply_all(sheet, rows, left, now_ns, rules)
            self._heard.add(job.name)
        if not left.any():
            return
        flags, refusal = iter(left.tolist()), None
        for packed, count in zip(sheet.hosts, sheet.counts, strict=True):
            if any(wanted := list(islice(flags, count))):
                host = unpack_windows(packed)
                host.windows = list(compress(host.windows, wanted))
                try:
                    self.apply(host, now_ns)
                except OverflowError as error:
                    refusal = error  # The other hosts may belong to a job that has room.
        if refusal:
            raise refusal

    def tick(self, now_ns: int, caught_up: bool = True) -> list[Change]:
        """Judge every job that is due."""
        if self._health:
            self._health.tick(now_ns, caught_up)
        self._nodes.sweep(now_ns)
        changes = []
        for name, namesakes in list(self._namesakes.items()):
            judged_ns, pause_ns = self._judged.get(name, (0, 0))
            if not 0 < now_ns - judged_ns < pause_ns:
                looks = sum(map(_looks, namesakes.jobs))
                changes += self.tick_job(name, now_ns)
                if name in self._namesakes:
                    self._judged[name] = now_ns, _pause_ns(namesakes.jobs, looks)
        return changes

    def tick_job(self, name: str, now_ns: int, final: bool = False) -> list[Change]:
        """Judge the jobs whose traces give a name. `final` says that a replay of them has ended."""
        namesakes = self._namesakes.get(name)
        if namesakes is None:
            return []
        rules, changes = self._rules_for(name), []
        try:
            namesakes.place_newcomers(now_ns, rules, final)
        except OverflowError as error:
            log.warning("a process of job %r is left out: %s", name, error)
            self.errors += 1
        for job in list(namesakes.jobs):
            state, news = job.state, []
            if self._health and job.is_over(now_ns, rules, self._health):
                news = self._forget(job, now_ns)
            elif job.sources.by_name and not namesakes.is_sorting(job, now_ns):
                news = self._judge(job, now_ns, rules, final)
            if news or job.state != state:
                self._report_soon(job, now_ns)
            changes += news
        return changes

    def reports(self, now_ns: int, force: bool = False) -> list[JobReport]:
        """The reports that are due: at once after a change, and otherwise every second or so."""
        due = [name for name in self._jobs if force or self._is_due(name, now_ns)]
        self._heard.difference_update(due)
        self._reported_ns.update(dict.fromkeys(due, now_ns))
        jobs = {**self._closed, **{name: self._jobs[name] for name in due}}
        for name in self._closed.keys() - self._jobs.keys():
            self._reported_ns.pop(name, None)
            self._alerting_ns.pop(name, None)
            self._heard.discard(name)
        self._closed.clear()
        return [
            report(job, self._rules_for(job.traced_name), now_ns, self._health)
            for job in jobs.values()
            if job.sources.by_name
        ]

    def traced_name(self, name: str) -> str:
        """The name that a reported job has in its traces."""
        return self._jobs[name].traced_name

    def settled_jobs(self) -> dict[str, Job] | None:
        """All jobs by name. None if some share a name, or a process has yet to be placed."""
        if any(len(n.jobs) != 1 or n.has_newcomers for n in self._namesakes.values()):
            return None
        return {name: namesakes.jobs[0] for name, namesakes in self._namesakes.items()}

    def snapshot(self) -> bytes:
        with ExitStack() as stack:
            for job in self._jobs.values():
                for attempt in job.attempts():
                    stack.enter_context(attempt.as_stored())
            return _SNAPSHOTS.encode(self._jobs) + self._nodes.trailer(self._health is None)

    def _judge(self, job: Job, now_ns: int, rules: Rules, final: bool) -> list[Change]:
        """An error resolves no incident, and does not stop the alerts of other jobs."""
        machines = Machines(self._nodes, job.traced_name, lambda: self._ranks_beside(job))
        try:
            changes, errors = job.tick(now_ns, rules, self._health, final, machines)
        except Exception as error:
            changes, errors = [], [error]
            if job.state not in (State.HUNG, State.FAILED):
                job.state = State.NO_SIGNAL.value
            if job.failing_ticks % _TICKS_BEFORE_REBUILD == _TICKS_BEFORE_REBUILD - 1:
                job.sources = Sources()  # The state may be at fault. The next windows rebuild it.
        if errors and self._health is None:
            raise errors[0]
        if errors and not job.failing_ticks:
            log.error("judging job %r failed; its incidents stay", job.name, exc_info=errors[0])
        job.failing_ticks = job.failing_ticks + 1 if errors else 0
        job.errors += len(errors)
        self.errors += len(errors)
        return changes

    def _ranks_beside(self, job: Job) -> Iterator[Ranks]:
        for other in self._jobs.values():
            if other is not job and other.state not in ENDED_STATES:
                yield from (source.attempt.ranks for source in other.sources.by_name.values())

    def _named(self, name: str) -> Namesakes:
        if name not in self._namesakes:
            self._namesakes[name] = Namesakes(self._new_job)
        return self._namesakes[name]

    def _new_job(self, message: Windows) -> Job:
        """The second live job with a name is called NAME~2, and so on."""
        if len(self._jobs) >= MAX_JOBS:
            raise OverflowError(f"more than {MAX_JOBS} jobs on one partition")
        names = (
            f"{message.job}~{n}" if n > 1 else message.job for n in range(1, MAX_NAMESAKES + 1)
        )
        name = next((name for name in names if name not in self._jobs), None)
        if name is None:
            raise OverflowError(f"more than {MAX_NAMESAKES} live jobs with one name")
        # Not the start time: a job that was forgotten and comes back must not repeat its ids.
        seed = max((window.now_ns for window in message.windows), default=0)
        job = self._jobs[name] = Job(Casebook(name, seed))
        job.namesake_of = None if name == message.job else message.job
        return job

    def _forget(self, job: Job, now_ns: int) -> list[Change]:
        self._closed[job.name] = self._jobs.pop(job.name)
        namesakes = self._namesakes[job.traced_name]
        namesakes.remove(job)
        if not namesakes.jobs:
            del self._namesakes[job.traced_name]
            self._judged.pop(job.traced_name, None)
        return job.close(now_ns)

    def _report_soon(self, job: Job, now_ns: int) -> None:
        self._reported_ns.pop(job.name, None)
        if self._health and _size(job) > _RANKS_REPORTED_AT_ONCE:
            self._alerting_ns.setdefault(job.name, now_ns + _size(job) * _ALERT_NS_PER_RANK)

    def _is_due(self, name: str, now_ns: int) -> bool:
        if now_ns < self._alerting_ns.get(name, 0):
            return False
        self._alerting_ns.pop(name, None)
        if name not in self._reported_ns:
            return True
        ranks = _size(self._jobs[name])
        usual_ns = min(max(SECOND, ranks * _REPORT_NS_PER_RANK), _USUAL_LONGEST_REPORT_NS)
        interval_ns = usual_ns if name in self._heard else _REFRESH_NS
        interval_ns = max(interval_ns, ranks * _LARGE_REPORT_NS_PER_RANK)
        return now_ns - self._reported_ns[name] >= interval_ns


def _is_forgotten(message: Windows, rules: Rules) -> bool:
    """A producer goes on reporting the files of a job that was forgotten."""
    idle = [window.now_ns - window.last_ns for window in message.windows]
    return bool(idle) and min(idle) >= to_ns(rules.forget_after_s)


def _size(job: Job) -> int:
    return sum(len(attempts.attempt.ranks) for attempts in job.sources.by_name.values())


def _looks(job: Job) -> int:
    return sum(attempt.ranks.looks for attempt in job.attempts())


def _pause_ns(jobs: list[Job], looks_before: int) -> int:
    looks = sum(map(_looks, jobs)) - looks_before
    return min(looks * _PAUSE_NS_PER_LOOK, sum(map(_size, jobs)) * _LONGEST_PAUSE_NS_PER_RANK)
