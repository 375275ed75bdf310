"""What is normal for a job: its step time, and its longest stretch without progress."""

from statistics import median_low

import msgspec

from rankwatch.rules import Rules
from rankwatch.streams.detect.slow.step import Step
from rankwatch.units import to_ns

_GAPS_KEPT = 256
_STEPS_KEPT = 15
_CALLS_TO_START = 12


class Pace(msgspec.Struct):
    started: bool = False
    """Start-up is over."""
    steps: int = 0
    elapsed_ns: int = 0
    calls: float = 0
    walls: list[int] = []
    before_stragglers_ns: int | None = None
    """The step time before the ranks that are now named as stragglers stood out."""
    straggler_delay_ns: int | None = None
    """How much of the last step those stragglers may account for. None without any."""
    gaps: list[int] = []
    """The longest wait or stretch of own time in each recent step, stalls left out."""
    latest_gaps: list[int] = []
    """The same for the last few steps, stalls included, so that a lasting change is accepted."""

    @property
    def step_ns(self) -> int | None:
        return median_low(self.walls) if self.walls else None

    @property
    def healthy_step_ns(self) -> int | None:
        """The step time that a new suspect is measured against, once enough steps show it."""
        return self.before_stragglers_ns or (self.step_ns if len(self.walls) >= 5 else None)

    @property
    def normal_gap_ns(self) -> int:
        if not self.gaps:
            return 0
        # The third longest, so that one or two hiccups do not blunt the threshold.
        recurring = sorted(self.gaps)[-3] if len(self.gaps) >= 8 else max(self.gaps)
        return max(recurring, median_low(self.latest_gaps))

    def stall_ns(self, rules: Rules) -> int:
        """The wait that counts as a stall, once start-up is over."""
        learned = int(rules.stall_factor * self.normal_gap_ns)
        return min(max(learned, to_ns(rules.stall_min_s)), to_ns(rules.stall_max_s))

    def observe(self, step: Step, stepless: bool, whole: bool, rules: Rules) -> None:
        """`whole` is False for a repeat of calls that may be only one layer of a step."""
        gap = max(step.longest("longest_own_ns"), step.longest("longest_wait_ns"))
        self.steps += 1
        if not self.started:
            self._start_up(step, gap, stepless, whole, rules)
        elif not step.excused:
            self.walls = [*self.walls[1 - _STEPS_KEPT :], step.wall_ns]
            usual = gap < to_ns(rules.stall_min_s) or gap < self.stall_ns(rules)
            if usual:
                self.gaps.append(gap)
                del self.gaps[:-_GAPS_KEPT]
            if usual or 2 * step.longest("data_ns") < gap:
                self.latest_gaps = [*self.latest_gaps[-4:], gap]

    def _start_up(self, step: Step, gap: int, stepless: bool, whole: bool, rules: Rules) -> None:
        """Only the quickest step of start-up is kept: the first ones load and compile.

        Of the repeats of a call pattern, which may each be part of a step, all but the first are.
        """
        keep = max if stepless and self.steps > 2 else min
        self.gaps = [keep([gap, *self.gaps])]
        self.latest_gaps = list(self.gaps)
        self.calls += step.calls or 1  # A repeat without calls is a graph's replay.
        self.elapsed_ns += step.wall_ns if self.steps > 1 else 0
        is_a_step = whole or self.elapsed_ns >= to_ns(rules.stall_min_s)
        enough = not stepless or self.calls >= _CALLS_TO_START
        self.started = self.steps >= rules.startup_steps and is_a_step and enough
