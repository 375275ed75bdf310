"""Imbalance: the work is shared unevenly by design or by its data. No machine is at fault."""

from collections.abc import Iterator
from statistics import median_low

import msgspec

from rankwatch.lifecycle import Cause, Kind
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.base.finding import Finding, agree
from rankwatch.streams.detect.slow.detector import Context, PaceDetector
from rankwatch.streams.detect.slow.step import Step
from rankwatch.units import SECOND, duration

_OPENS_AT, _CLOSES_AT, _FULL = 20, 0, 40
_USUALLY, _RECENT = 14, 20
"""A rank that is late in more than 14 of 20 steps is a straggler, or has slack."""


class _Tally(msgspec.Struct):
    """Rises with each uneven step, and falls faster with each even one."""

    score: int = 0
    active: bool = False
    age_ns: int = 0
    lost_ns: int = 0
    longest_ns: int = 0
    typical_ns: int = 0

    def add(self, wall_ns: int, uneven: tuple[int, int] | None) -> None:
        self.score = min(max(self.score + (1 if uneven else -2), 0), _FULL)
        self.active = self.score > _CLOSES_AT if self.active else self.score >= _OPENS_AT
        self.age_ns = self.age_ns + wall_ns if self.score else 0
        self.lost_ns = self.lost_ns if self.score else 0
        if uneven:
            self.longest_ns, self.typical_ns = uneven
            self.lost_ns += self.longest_ns - self.typical_ns


class Imbalance(PaceDetector):
    stage: _Tally = msgspec.field(default_factory=_Tally)
    rotating: _Tally = msgspec.field(default_factory=_Tally)
    heavy: list[int] = msgspec.field(default_factory=list)
    heavy_roles: list[str] = msgspec.field(default_factory=list)
    slowest: list[int] = msgspec.field(default_factory=list)
    """The rank that was furthest behind its role in each recent uneven step."""
    late_steps: dict[int, int] = msgspec.field(default_factory=dict)
    """For those ranks, a bit for each recent uneven step in which it was behind its role too."""

    @property
    def kind(self) -> Kind:
        return Kind.IMBALANCE

    def observe(self, step: Step, context: Context) -> None:
        enough_ns = context.rules.imbalance_cost * step.wall_ns
        self.stage.add(step.wall_ns, self._heavy_stage(step, enough_ns))
        self.rotating.add(step.wall_ns, self._laggard(step, enough_ns))

    def _heavy_stage(self, step: Step, enough_ns: float) -> tuple[int, int] | None:
        stages = [role for role in step.roles if role.in_pipeline]
        if len(stages) < 2:
            return None
        # The odd ranks whose records were lost in this step form small roles of their own.
        largest = max(len(role.rows) for role in stages)
        stages = [role for role in stages if 2 * len(role.rows) > largest]
        longest_ns = max(role.typical_own_ns for role in stages)
        typical_ns = median_low([role.typical_own_ns for role in stages])
        if longest_ns - typical_ns < enough_ns:
            return None
        heavy = [role for role in stages if longest_ns - role.typical_own_ns < enough_ns / 2]
        keys = sorted(role.key for role in heavy)
        ranks = [number for role in heavy for number in step.ranks[role.rows].tolist()]
        if keys != self.heavy_roles and self.stage.score:
            return None
        if keys != self.heavy_roles or len(ranks) >= len(self.heavy):
            self.heavy, self.heavy_roles = ranks, keys
        return longest_ns, typical_ns

    def _laggard(self, step: Step, enough_ns: float) -> tuple[int, int] | None:
        row = int(step.excess_ns.argmax())
        if step.excess_ns[row] < enough_ns:
            return None
        slowest, longest_ns = int(step.ranks[row]), int(step.own_ns[row])
        self.slowest = [*self.slowest[1 - _RECENT :], slowest]
        history = {number: self.late_steps.get(number, 0) for number in self.slowest}
        rows = step.rows_of(history)
        late = step.ranks[rows[step.excess_ns[rows] >= enough_ns / 2]].tolist()
        self.late_steps = {
            number: (bits << 1 | (number in late)) % 2**_RECENT for number, bits in history.items()
        }
        # Several stragglers take turns at being the slowest, but each of them is always late.
        if self.late_steps[slowest].bit_count() > _USUALLY:
            return None
        return longest_ns, longest_ns - int(step.excess_ns[row])

    def findings(self, context: Context) -> list[Finding]:
        if context.pace.straggler_delay_ns is not None:
            return []  # A named straggler makes the work look uneven too.
        return list(self._uneven(context.world))

    def _uneven(self, world: int) -> Iterator[Finding]:
        if self.stage.active:
            count = len(self.heavy)
            yield _finding(
                Cause.STAGE,
                self.stage,
                sorted(self.heavy),
                world - count,
                f"The pipeline stage of {name_ranks(self.heavy)} always has the most work.",
                f"{agree(count, 'Its rank spends', 'Its ranks spend')} {{}} a step outside "
                "communication, and the other stages' {}.",
                "Move layers off this stage. No machine is at fault.",
            )
        if self.rotating.active:
            yield _finding(
                Cause.ROTATING,
                self.rotating,
                [],
                world - 1,
                "The slowest rank changes from step to step, and the others wait for it.",
                "The slowest rank spends {} a step outside communication, and its peers {}.",
                "Even out the batches, say by packing sequences. No machine is at fault.",
            )


def _finding(
    cause: Cause,
    tally: _Tally,
    culprits: list[int],
    idle: int,
    summary: str,
    comparison: str,
    advice: str,
) -> Finding:
    return Finding(
        key=f"imbalance/{cause}",
        kind=Kind.IMBALANCE,
        cause=cause,
        severity="info",
        culprits=culprits,
        hosts=[],
        age_ns=tally.age_ns,
        gpu_seconds_lost=idle * tally.lost_ns / SECOND,
        summary=summary,
        evidence=[comparison.format(duration(tally.longest_ns), duration(tally.typical_ns))],
        advice=advice,
    )
