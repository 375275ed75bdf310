"""The words in which a pause explains itself, and a hang that had been one."""

from rankwatch.lifecycle import Cause
from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.base.finding import Finding, agree, who
from rankwatch.streams.detect.base.stacks import line_of
from rankwatch.streams.detect.stuck import hang_text
from rankwatch.units import counted, duration, to_ns


def as_pause(pause: Finding, paused: list[int], what: str | None, view: View) -> Finding:
    rules, started = view.rules, view.attempt.pace.started
    subject = who(paused, view.ranks) if pause.culprits else "Every rank"
    verb = agree(len(pause.culprits) or 1, "is", "are")
    line = line_of(view.ranks[paused[0]])
    waited = f"{counted(len(pause.waiting), 'rank')} waited"
    waited = waited if pause.culprits and pause.waiting else "it has taken"
    pause.summary = (
        f"{subject} {verb} {what or 'paused'}{f', at {line}' if line else ''}; "
        f"{waited} {duration(pause.age_ns)}."
    )
    if pause.cause is Cause.LEARNED:
        until = "The job has come back from a pause at this place before."
    elif pause.cause is Cause.UNKNOWN:
        grace_s = rules.pause_grace_s if started else rules.startup_grace_s
        until = f"It counts as a hang after {duration(to_ns(grace_s))} without a sign of work."
    else:
        budget_s = rules.phase_budget_s if started else rules.startup_budget_s
        until = f"It counts as a hang after {duration(to_ns(budget_s))}."
    pause.evidence = [until] if pause.culprits else []
    pause.advice = "This is no fault. To save the time, spread the work or do it in the background."
    return pause


def as_hang(hang: Finding, overdue: list[int], what: str | None, busy: bool, view: View) -> Finding:
    if line := line_of(view.ranks[overdue[0]]):
        subject = "It" if hang.culprits == overdue[:1] else f"Rank {overdue[0]}"
        hang.summary += f" {subject} is {f'{what}, ' if what else ''}at {line}."
    if busy:
        hang.advice = hang_text.ADVICE[Cause.PHASE_OVERRUN]
    return hang
