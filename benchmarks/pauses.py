"""Undeclared pauses of 5 s to 5 minutes, and the delay until each sort of hang is named.

Run from the repository root: `python -m benchmarks.pauses`. In a random job of 8 to 32 ranks with
steps of up to 1 s, one rank stops for a while, or for good, and its trace shows stacks and signs of
work. The rules are the defaults.
"""

import math
import random
import statistics
from dataclasses import replace

import click

from lab.sim import draw_spec, grade, judge
from lab.sim.program import NEVER, Drain, Halt, Host
from lab.sim.scenario import Scenario

PAUSES = {
    "working, in unknown code": ("unknown", True, 300),
    "working, inside a step": ("step", True, 300),
    "recognised, without work": ("saving", False, 300),
    "unknown, without work": ("unknown", False, 30),
}
"""Where the rank is, whether it works, and the longest pause that must raise no alert."""

HANGS = {
    "frozen": (Halt(), 12, 30),
    "blocked inside a step": (Host(NEVER, where="step"), 12, 30),
    "blocked on a batch": (Host(NEVER, "data", where="data"), 12, 30),
    "unknown, without work": (Host(NEVER, where="unknown"), 12, 60),
    "blocked in the first step": (Host(NEVER, where="step"), 0, 200),
    "recognised": (Host(NEVER, where="saving"), 12, 590),
    "working for ever": (Host(NEVER, where="unknown", works=True), 12, 590),
}
"""What the rank does, in which step, and for how long the job is then recorded."""


def _job(seed: str, operation, step: int) -> Scenario:
    rng = random.Random(seed)
    spec = draw_spec(rng, rng.choice((8, 8, 16, 32)))
    spec = replace(spec, step_s=min(spec.step_s, 1), heartbeats=True, stacks=True, lost=0)
    job = Scenario(spec, rng.getrandbits(32))
    job.step = step
    job.insert(job.victim, Drain(), operation)
    job.play(step + 12)
    job.record()
    return job


def pause_run(row: str, seed: str):
    where, works, longest_s = PAUSES[row]
    seconds = math.exp(random.Random(seed).uniform(math.log(5), math.log(longest_s)))
    return _job(seed, Host(seconds, where=where, works=works), 12).finish()


def hang_run(row: str, seed: str):
    operation, step, wait_s = HANGS[row]
    job = _job(seed, operation, step)
    return job.finish(("hang",), [job.victim], job.stood_still([job.victim]), wait_s)


@click.command(help=__doc__)
@click.option("--cases", type=click.IntRange(min=1), default=20, help="For each row.")
@click.option("--seed", type=int, default=0, show_default=True)
def main(cases: int, seed: int) -> None:
    print(f"{'a pause':<30}cases  alerts")
    for row in PAUSES:
        runs = (pause_run(row, f"{seed}/{row}/{index}") for index in range(cases))
        print(f"{row:<30}{cases:5}{sum(not grade(run, judge(run)).found for run in runs):8}")
    print(f"\n{'a hang':<30}cases   named  wrong names  median delay")
    for row in HANGS:
        runs = (hang_run(row, f"{seed}/{row}/{index}") for index in range(cases))
        grades = [grade(run, judge(run)) for run in runs]
        delays = [marks.delay_s for marks in grades if marks.found]
        wrong = sum(len(marks.innocent) for marks in grades)
        median = statistics.median(delays or [math.nan])
        print(f"{row:<30}{cases:5}{len(delays):8}{wrong:13}{median:12.1f} s", flush=True)


if __name__ == "__main__":
    main()
