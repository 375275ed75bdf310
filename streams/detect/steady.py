"""Tells when a replay may judge a job less often, and whether it has missed anything by that."""

from rankwatch.lifecycle import Kind, State
from rankwatch.rules import Rules
from rankwatch.streams.detect.job import Job
from rankwatch.streams.detect.slow.step import Step
from rankwatch.streams.tables.rows import BEHIND, EXITED, GOODBYE, OFF, TIMED_OUT
from rankwatch.units import to_ns

_PACE = (Kind.STRAGGLER, Kind.SLOWDOWN, Kind.IMBALANCE)
_GAP_SHARE = 0.45
"""Under a half, since one gap may lie on both sides of a tick."""


def harmless_gap_ns(job: Job, rules: Rules) -> int:
    """While no rank stands still for longer, only its steps and calls can change a job's verdict.

    It is 0 unless the job is in mid-run, with every rank in sight and nothing wrong but its pace.
    """
    if len(job.sources.by_name) != 1 or job.state not in (State.RUNNING, State.DEGRADED):
        return 0
    attempt = job.main.attempt
    ranks, pace = attempt.ranks, attempt.pace
    gap_ns = to_ns(_GAP_SHARE * min(rules.stall_min_s, rules.heartbeat_timeout_s, rules.silence_s))
    unsteady = (
        not pace.started
        or job.holds_verdict
        or job.heeds_nodes
        or attempt.gaps
        or attempt.unranked
        or attempt.groups.disputed
        or len(ranks) != attempt.size
        or any(case.incident.kind not in _PACE for case in job.cases.open.values())
        or ranks.having(EXITED | GOODBYE | OFF | BEHIND | TIMED_OUT).any()
        or ranks.quiet_ns.max(initial=0) > gap_ns
        # Ranks that are this far apart have their steps judged without some of them.
        or (len(attempt.steps.pending) - 1) * (pace.step_ns or 0) > to_ns(rules.silence_s / 2)
    )
    return 0 if unsteady else gap_ns


class Trial:
    """Watches a steady job through one long slice, for what a tick in between might have seen."""

    def __init__(self, job: Job, rules: Rules) -> None:
        self._job, self._rules = job, rules
        self._attempt = attempt = job.main.attempt
        self._context, self._detectors = attempt.context(rules), attempt.pace_detectors
        self._uncompared = attempt.groups.uncompared
        self._verdicts = self._verdicts_now()
        self._eventful = self._has_seen_a_step = False
        self._marked_ns = attempt.ranks.heard["mark_end_ns"].copy()
        """By slot, the end of each rank's last mark."""
        attempt.step_watchers.append(self._see)

    def end(self) -> bool:
        """Whether nothing has happened."""
        self._attempt.step_watchers.remove(self._see)
        return (
            not self._eventful
            and self._attempt.groups.uncompared == self._uncompared
            and harmless_gap_ns(self._job, self._rules) > 0
        )

    def _see(self, step: Step) -> None:
        self._eventful = (
            self._eventful or not self._is_next(step) or self._verdicts_now() != self._verdicts
        )

    def _is_next(self, step: Step) -> bool:
        """Whether it is every rank's next. If not, how marks line up depends on the ticks."""
        ends_ns, before_ns = step.marks["end_ns"], self._marked_ns[step.slots]
        self._marked_ns[step.slots] = ends_ns
        follows = ends_ns - step.marks["wall_ns"] <= before_ns
        if self._has_seen_a_step:  # The first may have been marked before this slice.
            follows &= ends_ns > before_ns
        self._has_seen_a_step = True
        return len(step.ranks) == len(self._marked_ns) and bool(follows.all())

    def _verdicts_now(self) -> list[object]:
        return [detector.verdict(self._context) for detector in self._detectors]
