"""Alarms that the detectors raise on healthy simulated jobs. There should be none.

Run from the repository root: `python -m benchmarks.false_alarms`. Random jobs of 2 to 512 ranks run
until they add up to 1,000 rank-hours and a million rank-steps. All have slow first steps, declared
checkpoints, undeclared evals, one-off pauses of up to 3 s and 0.1% lost lines. The rules are the
defaults; the detectors are asked once a second or twice a step, whichever is rarer.
"""

import random
import time
from dataclasses import replace
from itertools import count

import click

from benchmarks.accuracy import explain
from lab.sim import Run, describe, draw_spec, grade, judge, simulate

RANK_HOURS = 1000
RANK_STEPS = 1_000_000
_WORLDS = {2: 8, 4: 8, 8: 30, 16: 24, 32: 16, 64: 8, 128: 3, 256: 2, 512: 1}


def healthy_run(seed: int, index: int) -> Run:
    rng = random.Random(f"healthy {seed}/{index}")
    (world,) = rng.choices(list(_WORLDS), list(_WORLDS.values()))
    steps = rng.randint(150, 400) if world <= 64 else 100
    spec = replace(
        draw_spec(rng, world),
        steps=steps,
        checkpoint_every=rng.randint(steps // 4, steps - 10),
        checkpoint_s=rng.choice((8.0, 20.0, 90.0)),
        eval_every=rng.randint(steps // 4, steps - 10),
        pause_rate=rng.choice((0.005, 0.02)),
        lost=0.001,
        heartbeats=True,
        heartbeat_marks=True,
    )
    return simulate(spec, seed=rng.getrandbits(32))


@click.command(help=__doc__)
@click.option(
    "--scale",
    type=click.FloatRange(min=0, min_open=True),
    default=1.0,
    help="Run this share of the rank-hours and rank-steps.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--case", type=click.IntRange(min=0), help="Show this one job in full.")
def main(scale: float, seed: int, case: int | None) -> None:
    if case is not None:
        run = healthy_run(seed, case)
        verdict = judge(run)
        explain(run, verdict, grade(run, verdict))
        return
    began = time.process_time()
    hours = steps = alarms = notes = 0
    for index in count():
        run = healthy_run(seed, index)
        hours += run.rank_seconds / 3600
        steps += run.rank_steps
        incidents = judge(run).status.incidents
        raised = [incident for incident in incidents if incident.severity != "info"]
        alarms += len(raised)
        notes += len(incidents) - len(raised)
        if raised:
            got = " ".join(describe(incident.kind, incident.culprits) for incident in raised)
            print(
                f"--seed {seed} --case {index}: {got}: {raised[0].summary} {run.spec}", flush=True
            )
        if hours >= RANK_HOURS * scale and steps >= RANK_STEPS * scale:
            break
    print(
        f"{index + 1} jobs, {hours:,.0f} rank-hours, {steps:,} rank-steps, "
        f"in {time.process_time() - began:.0f} CPU s"
    )
    print(f"{notes} incidents at info")
    print(f"{alarms} incidents above info (target: 0, {'missed' if alarms else 'met'})")


if __name__ == "__main__":
    main()
