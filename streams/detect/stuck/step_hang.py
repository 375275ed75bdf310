"""Hangs in a source that shows steps and phases, and no communication."""

from collections import Counter

from rankwatch.streams.detect.attempt.view import GONE, Scene, Sight
from rankwatch.streams.detect.base.finding import STALL, Finding, who
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.units import SECOND, counted, duration, to_ns


def find_step_hang(scene: Scene, threshold_ns: int) -> Finding | None:
    """All ranks stand still inside a step. A minority that has not begun it holds them up."""
    alive = {number: scene.ranks[number] for number in scene.seen[Sight.ALIVE]}
    if not alive or any(scene.seen[sight] for sight in GONE):
        return None
    if any(rank.excuse for rank in alive.values()):
        threshold_ns = max(threshold_ns, to_ns(scene.rules.phase_budget_s))
    quiet_ns = min(rank.window.quiet_ns for rank in alive.values())
    (step, inside), count = Counter(map(_position, alive.values())).most_common(1)[0]
    if quiet_ns < threshold_ns or not (inside or any(rank.excuse for rank in alive.values())):
        return None
    behind = [number for number, rank in alive.items() if _position(rank)[0] < step]
    culprits = sorted(behind) if inside and 2 * count > len(alive) else []
    waited = f"{counted(count, 'rank')} stood still in step {step} for {duration(quiet_ns)}"
    return Finding(
        slot=STALL,
        kind="hang",
        cause="never_entered" if culprits else "all_entered",
        severity="warning",
        culprits=culprits,
        waiting=sorted(alive.keys() - culprits),
        age_ns=quiet_ns,
        gpu_seconds_lost=scene.attempt.size * quiet_ns / SECOND,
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
        place=None if not scene.attempt.pace.started else f"step/{inside}/{bool(culprits)}",
    )


def _position(rank: Rank) -> tuple[int, bool]:
    return rank.window.step or 0, rank.window.in_step
