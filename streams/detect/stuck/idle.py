"""Hangs in which nobody is in a call, and yet nobody moves."""

from rankwatch.lifecycle import Cause, Kind
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import GONE, Condition, View
from rankwatch.streams.detect.base.finding import NOT_MINE, Answer, Finding, who
from rankwatch.streams.detect.stuck import hang_text
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.units import SECOND, counted, duration, to_ns

_ABSENT_PER_SEEN = 256


def find_idle(view: View, stall: Stall | None) -> Answer:
    if (
        stall
        or "calls" in view.attempt.gaps
        or view.longest_quiet_ns < to_ns(view.rules.stall_min_s)
    ):
        return NOT_MINE
    threshold_ns = view.pause_ns()
    alive = [view.ranks[number] for number in view.seen[Condition.ALIVE]]
    if view.longest_quiet_ns < threshold_ns:
        return NOT_MINE
    if view.any_in(*GONE):
        return _left_alone(view)
    # Without heartbeats this looks the same as a job that has ended and left no exit record.
    if not alive or not all(rank.window.heartbeat_ns for rank in alive):
        return NOT_MINE
    quiet_ns = min(rank.window.quiet_ns for rank in alive)
    phases = {rank.phase.name if rank.phase else None for rank in alive}
    rules = view.rules
    never_started = len(view.ranks) < view.attempt.size and not any(
        rank.calls_done for rank in alive
    )
    may_be_a_pause = view.tells_pauses and not never_started
    if may_be_a_pause:
        budget_ns = threshold_ns
    elif not view.attempt.pace.started:
        budget_ns = view.stall_ns()
    elif any(rank.excuse for rank in alive):
        budget_ns = to_ns(rules.phase_budget_s)
    else:
        budget_ns = threshold_ns if phases == {"data"} else to_ns(rules.stall_max_s)
    if quiet_ns < budget_ns or len(alive) < len(view.ranks):
        return NOT_MINE
    phase = phases.pop() if len(phases) == 1 else None
    where = f"in phase {phase}" if phase else "outside any call"
    finding = Finding(
        kind=Kind.HANG,
        cause=Cause.PHASE_OVERRUN,
        severity="warning",
        waiting=sorted(view.ranks),
        age_ns=quiet_ns,
        gpu_seconds_lost=view.attempt.size * quiet_ns / SECOND,
        summary=f"Every rank has been {where} for {duration(quiet_ns)}; none stands out.",
        evidence=["All ranks are alive, and none waits for another."],
        advice="Look at what the ranks share: storage, the data service, or the rendezvous.",
        may_be_a_pause=may_be_a_pause,
    )
    if never_started:
        missing = view.attempt.size - len(view.ranks)
        subject = counted(missing, "rank")
        # A trace can claim any size, so only so many are listed for each rank that was seen.
        if missing <= _ABSENT_PER_SEEN * len(view.ranks):
            finding.culprits = [n for n in range(view.attempt.size) if n not in view.ranks]
            subject = name_ranks(finding.culprits)
        finding.cause, finding.evidence = Cause.NEVER_STARTED, [f"No trace of {subject} was seen."]
        finding.summary = (
            f"{subject.capitalize()} never started; "
            f"{counted(len(alive), 'rank')} waited {duration(quiet_ns)} {where}."
        )
        finding.advice = hang_text.ADVICE[Cause.NEVER_STARTED]
    return finding


def _left_alone(view: View) -> Answer:
    """The other ranks have finished, and these hold the job's GPUs."""
    last = sorted(view.seen[Condition.ALIVE])
    if len(last) + len(view.seen[Condition.EXITED]) < len(view.ranks) or not view.tells_pauses:
        return NOT_MINE
    quiet_ns = min(view.ranks[number].window.quiet_ns for number in last)
    if quiet_ns < view.pause_ns():
        return NOT_MINE
    return Finding(
        kind=Kind.HANG,
        cause=Cause.PHASE_OVERRUN,
        severity="warning",
        culprits=last,
        age_ns=quiet_ns,
        gpu_seconds_lost=view.attempt.size * quiet_ns / SECOND,
        summary=f"{who(last, view.ranks)} stood still for {duration(quiet_ns)}; the rest finished.",
        evidence=[line for number in last[:4] for line in hang_text.stack(number, view)],
        advice="See what its line of code waits for. The job holds its GPUs until it ends.",
        may_be_a_pause=True,
    )
