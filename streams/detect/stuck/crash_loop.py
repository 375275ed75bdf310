"""Crash loops: a job restarts again and again, and gets no further."""

from dataclasses import replace

from rankwatch.lifecycle import Cause, Kind
from rankwatch.streams.detect.attempt.restarts import Attempts
from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.base.finding import (
    Finding,
)

_ADVICE = (
    "Restarting will not help: stop the job. If the same node fails each time, drain it; if not, "
    "look at the program, its checkpoint and its data."
)


def find_crash_loop(attempts: Attempts, failure: Finding | None, view: View) -> Finding | None:
    """A loop, if `failure` ends one more barren attempt, or several ended without a verdict."""
    current = view.attempt is attempts.attempt
    if not attempts.failures or attempts.attempt.gaps or attempts.has_progressed(view.rules):
        return None
    if failure is not None and failure.kind == Kind.HANG and attempts.barren < 2:
        failure = None  # It may yet recover.
    # The failure of an attempt that is over is already among the attempts's.
    failures = attempts.failures + (failure is not None and current)
    # After a hang that somebody stopped, the next failure may well be another one.
    again = failure is not None and failures >= 2 and attempts.died >= (1 if current else 2)
    if not again and attempts.barren < 2:
        return None
    summary = f"The job has failed {failures} times in a row without getting further."
    if failure is None:
        return Finding(
            kind=Kind.CRASH,
            cause=Cause.CRASH_LOOP,
            severity="critical",
            age_ns=0,
            summary=summary,
            evidence=[f"It is now in attempt {attempts.attempt.number}."],
            advice=_ADVICE,
        )
    return replace(
        failure,
        kind=Kind.CRASH,
        cause=Cause.CRASH_LOOP,
        severity="critical",
        summary=f"{summary} The last time: {failure.summary}",
        advice=_ADVICE,
    )
