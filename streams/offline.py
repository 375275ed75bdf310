"""Both stages back to back, in trace time, as `analyze` runs them."""

from collections.abc import Callable, Iterable

from rankwatch.batches import Batch
from rankwatch.incidents import Change
from rankwatch.rules import Rules
from rankwatch.status import JobReport
from rankwatch.streams.detect import steady
from rankwatch.streams.detect.judge import Judge
from rankwatch.streams.join.joiner import Joiner
from rankwatch.streams.join.sheets import merged
from rankwatch.windows import Windows

_JOBS_PER_RUNNING = 4


class Offline:
    def __init__(self, rules_for: Callable[[str], Rules]) -> None:
        self._rules_for = rules_for
        self._joiner = Joiner()
        self._judge = Judge(rules_for, live=False)
        self._last_ns: dict[str, int] = {}

    def feed(self, now_ns: int, batches: Iterable[Batch]) -> list[Change]:
        """Take in all that was written up to `now_ns`, and judge the jobs that it concerns.

        It empties the batches: events cost least to free while they are in the CPU's cache.
        """
        early = []
        for batch in batches:
            early += self._joiner.apply(batch, now_ns)
            batch.chunks = []
        due = self._joiner.flush(now_ns, force=True)
        for message in (*early, *merged(due)):
            self._judge.apply(message, now_ns)
        jobs = {m.job: now_ns for m in (*early, *due) if isinstance(m, Windows)}
        self._last_ns.update(jobs)
        return [change for job in jobs for change in self._judge.tick_job(job, now_ns)]

    def harmless_gap_ns(self, jobs: Iterable[str]) -> int:
        """How long a rank of these jobs may stand still in a slice for `try_feed`, or else 0."""
        known, names = self._judge.settled_jobs(), set(jobs)
        # A try saves the state of every job, also of those that have ended.
        if not known or not names <= known.keys() or len(known) > _JOBS_PER_RUNNING * len(names):
            return 0
        return min(steady.harmless_gap_ns(known[name], self._rules_for(name)) for name in names)

    def try_feed(self, now_ns: int, batches: list[Batch]) -> bool:
        """`feed` for a long slice. If anything happened in it, it is undone and False is returned,
        so that shorter slices can show when."""
        known, last_ns = self._judge.settled_jobs() or {}, dict(self._last_ns)
        joiner, judge = self._joiner.snapshot(), self._judge.snapshot()
        names = {batch.job for batch in batches}
        trials = [steady.Trial(known[name], self._rules_for(name)) for name in names]
        changes = self.feed(now_ns, batches)
        uneventful = [trial.end() for trial in trials]
        if not changes and all(uneventful):
            return True
        self._joiner = Joiner(snapshot=joiner)
        self._judge = Judge(self._rules_for, judge, live=False)
        self._last_ns = last_ns
        return False

    def reports(self, now_ns: int) -> list[JobReport]:
        """Of the jobs just fed at `now_ns`, the reports that a live run would publish."""
        due = self._judge.reports(now_ns)
        return [report for report in due if self._ended_ns(report) == now_ns]

    def finish(self) -> list[JobReport]:
        """Judge each job as it stood when its input ended."""
        for job, last_ns in self._last_ns.items():
            self._judge.tick_job(job, last_ns, final=True)
        reports = self._judge.reports(max(self._last_ns.values(), default=0), force=True)
        for report in reports:
            report.status.updated_ns = self._ended_ns(report)
        return sorted(reports, key=lambda report: report.status.job)

    def _ended_ns(self, report: JobReport) -> int:
        """When the job was last fed."""
        return self._last_ns[self._judge.traced_name(report.status.job)]
