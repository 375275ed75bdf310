"""Random jobs, each reproducible from a seed."""

import math
import random

from lab.sim.faults import simulate
from lab.sim.scenario import UnfitError
from lab.sim.spec import JobSpec

WORLDS = {8: 32, 16: 26, 32: 20, 64: 12, 128: 6, 256: 2, 512: 2}
"""Sizes with their weights. A job's cost grows with its size, so large ones are rare."""


def draw_spec(rng, world):
    """A job of `world` ranks, a power of two, with a random layout and random options."""
    tp = rng.choice([n for n in (1, 1, 2, 4, 8) if n <= world])
    pp = rng.choice([n for n in (1, 1, 1, 2, 4, 8) if n * tp <= world])
    dp = world // tp // pp
    small = world <= 32
    lost = rng.choice((0.0, 0.0, 0.001))
    ahead = rng.choice((0, 0, 0, 10, 100, 100))
    return JobSpec(
        tp=tp,
        pp=pp,
        dp=dp,
        ep=rng.choice([n for n in (1, 1, 1, 1, 2, 8) if n <= dp]),
        step_s=round(math.exp(rng.uniform(math.log(0.05), math.log(60))), 2),
        microbatches=rng.choice((2, 4, 6) if small else (2, 3)) if pp > 1 else 1,
        layers=rng.choice((1, 2, 4)) if small and pp == 1 else 1,
        buckets=rng.randint(1, 4 if small else 2),
        overlap=rng.random() < 0.5,
        world_sync=rng.random() < 0.7,
        ahead=ahead,
        lead_steps=rng.choice((0, 0, 1, 3)) if ahead else 0,
        stage_spread=rng.choice((0.0, 0.1, 0.25)) if pp > 1 else 0.0,
        noise=rng.choice((0.005, 0.015, 0.03)),
        init_s=rng.choice((1.0, 2.0, 8.0)),
        step_spans=rng.random() < 0.8,
        heartbeats=bool(lost) or rng.random() < 0.75,
        heartbeat_marks=bool(lost) or rng.random() < 0.6,
        skew_s=rng.choice((0.0, 0.05, 3.0, 600.0)),
        lost=lost,
        repeated=rng.choice((0.0, 0.0, 0.002)),
        renumber=rng.random() < 0.2,
    )


def draw_case(fault, seed, worlds=WORLDS):
    """A run of the first random job that can have the fault."""
    rng = random.Random(f"case {seed}")
    for _ in range(1000):
        (world,) = rng.choices(list(worlds), list(worlds.values()))
        try:
            return simulate(draw_spec(rng, world), fault, rng.getrandbits(32))
        except UnfitError:
            continue
    raise UnfitError(f"no job of {list(worlds)} ranks can have {fault}")
