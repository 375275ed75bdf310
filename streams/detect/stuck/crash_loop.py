"""Crash loops: a job restarts again and again, and gets no further."""

from dataclasses import replace

from rankwatch.streams.detect.attempt.restarts import Lineage
from rankwatch.streams.detect.attempt.view import Scene
from rankwatch.streams.detect.base.finding import STALL, Finding

_ADVICE = (
    "Restarting will not help: stop the job. If the same node fails each time, drain it; if not, "
    "look at the program, its checkpoint and its data."
)


def find_crash_loop(lineage: Lineage, failure: Finding | None, scene: Scene) -> Finding | None:
    """A loop, if `failure` ends one more barren attempt, or several ended without a verdict."""
    current = scene.attempt is lineage.attempt
    if not lineage.failures or lineage.attempt.gaps or lineage.has_progressed(scene.rules):
        return None
    if failure is not None and failure.kind == "hang" and lineage.barren < 2:
        failure = None  # It may yet recover.
    # The failure of an attempt that is over is already among the lineage's.
    failures = lineage.failures + (failure is not None and current)
    # After a hang that somebody stopped, the next failure may well be another one.
    again = failure is not None and failures >= 2 and lineage.died >= (1 if current else 2)
    if not again and lineage.barren < 2:
        return None
    summary = f"The job has failed {failures} times in a row without getting further."
    if failure is None:
        return Finding(
            slot=STALL,
            kind="crash",
            cause="crash_loop",
            severity="critical",
            age_ns=0,
            summary=summary,
            evidence=[f"It is now in attempt {lineage.attempt.number}."],
            advice=_ADVICE,
        )
    return replace(
        failure,
        kind="crash",
        cause="crash_loop",
        severity="critical",
        summary=f"{summary} The last time: {failure.summary}",
        advice=_ADVICE,
    )
