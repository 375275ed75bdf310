"""Hangs in a source that shows steps and phases, and no communication."""

from collections import Counter

from rankwatch.lifecycle import Cause, Kind
from rankwatch.streams.detect.attempt.view import GONE, Condition, View
from rankwatch.streams.detect.base.finding import (
    NOT_MINE,
    Answer,
    Finding,
    who,
)
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.units import SECOND, counted, duration, to_ns


def find_step_hang(view: View, stall: Stall | None) -> Answer:
    """All ranks stand still inside a step. A minority that has not begun it holds them up."""
    if "calls" not in view.attempt.gaps or view.longest_quiet_ns < to_ns(view.rules.stall_min_s):
        return NOT_MINE
    threshold_ns = view.stall_ns()
    alive = {number: view.ranks[number] for number in view.seen[Condition.ALIVE]}
    if not alive or view.any_in(*GONE):
        return NOT_MINE
    if any(rank.excuse for rank in alive.values()):
        threshold_ns = max(threshold_ns, to_ns(view.rules.phase_budget_s))
    quiet_ns = min(rank.window.quiet_ns for rank in alive.values())
    (step, inside), count = Counter(map(_position, alive.values())).most_common(1)[0]
    if quiet_ns < threshold_ns or not (inside or any(rank.excuse for rank in alive.values())):
        return NOT_MINE
    behind = [number for number, rank in alive.items() if _position(rank)[0] < step]
    culprits = sorted(behind) if inside and 2 * count > len(alive) else []
    waited = f"{counted(count, 'rank')} stood still in step {step} for {duration(quiet_ns)}"
    return Finding(
        kind=Kind.HANG,
        cause=Cause.NEVER_ENTERED if culprits else Cause.ALL_ENTERED,
        severity="warning",
        culprits=culprits,
        waiting=sorted(alive.keys() - culprits),
        age_ns=quiet_ns,
        gpu_seconds_lost=view.attempt.size * quiet_ns / SECOND,
        summary=(
            f"{who(culprits, alive)} never began step {step}; {waited}."
            if culprits
            else f"{waited}, and none is behind."
        ),
        evidence=[
            f"{duration(threshold_ns)} counts as a stall in this job.",
            "This source shows no communication, and a killed process looks the same.",
        ],
        advice="Take stacks of the ranks (py-spy dump). `rankwatch run` would show the calls.",
        place=None if not view.attempt.pace.started else f"step/{inside}/{bool(culprits)}",
    )


def _position(rank: Rank) -> tuple[int, bool]:
    return rank.window.step or 0, rank.window.in_step
