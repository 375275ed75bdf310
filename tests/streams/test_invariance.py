"""What must not change a verdict, tried on one simulated job for each sort of fault."""

import random
from dataclasses import replace
from functools import cache

import pytest
from msgspec import structs

from lab.sim import JobSpec, judge, simulate
from lab.sim.run import numbering
from rankwatch.rules import Rules
from rankwatch.streams.detect.judge import Judge
from rankwatch.streams.join.joiner import Joiner

SEED = 5
DATA = JobSpec(dp=8, step_s=0.3, buckets=2, overlap=True, ranks_per_host=2)
MIXED = JobSpec(tp=2, dp=3, pp=2, microbatches=3, step_s=0.3, ranks_per_host=4)
AHEAD = replace(MIXED, ahead=100, lead_steps=1)
CASES = {
    None: replace(MIXED, checkpoint_every=15, checkpoint_s=8, eval_every=25, pause_rate=0.05),
    "stuck_compute": MIXED,
    "frozen_in_call": DATA,
    "gpu_stuck": AHEAD,
    "network_hang": MIXED,
    "deadlock": MIXED,
    "mismatch_size": DATA,
    "crash_exception": AHEAD,
    "crash_sigkill": MIXED,
    "crash_loop": DATA,
    "restart": DATA,
    "resize": DATA,
    "cancelled": MIXED,
    "straggler": replace(MIXED, microbatches=4),
    "slowdown_compute": DATA,
    "heavy_stage": MIXED,
}

pytestmark = pytest.mark.parametrize("fault", CASES)


def run_of(fault, **changes):
    return simulate(replace(CASES[fault], **changes), fault, SEED)


def essence(status):
    incidents = [(i.kind, i.cause, sorted(i.culprits), i.outcome) for i in status.incidents]
    return status.state, status.spans, incidents


@cache
def expected(fault):
    run = run_of(fault)
    status = judge(run).status
    # Otherwise a detector that says nothing would be invariant too.
    assert not run.truth.kinds or status.incidents
    return essence(status)


def test_renumbering_ranks(fault):
    run = run_of(fault, renumber=True)
    numbers = numbering(run.spec, SEED)
    state, spans, incidents = expected(fault)
    renamed = [
        (kind, cause, sorted(numbers[rank] for rank in culprits), outcome)
        for kind, cause, culprits, outcome in incidents
    ]
    assert numbers != sorted(numbers)
    assert essence(judge(run).status) == (state, spans, renamed)


@pytest.mark.parametrize("skew_s", [2.0, 86_400.0])
def test_skewing_clocks(fault, skew_s):
    assert essence(judge(run_of(fault, skew_s=skew_s)).status) == expected(fault)


def test_repeating_lines(fault):
    assert essence(judge(run_of(fault, repeated=0.05)).status) == expected(fault)


def recut(batch, rng):
    """The batch as many small ones, whose events overlap as they do after a producer's retry."""
    for chunk in rng.sample(batch.chunks, len(batch.chunks)):
        start = 0
        for cut in sorted(rng.sample(range(len(chunk.events)), min(2, len(chunk.events)))):
            events, first = chunk.events[start:cut], chunk.first + start
            part = structs.replace(chunk, events=events, first=first, idle_ns=0, behind=True)
            yield structs.replace(batch, chunks=[part])
            start = rng.choice((cut, rng.randint(start, cut)))
        rest = structs.replace(chunk, events=chunk.events[start:], first=chunk.first + start)
        yield structs.replace(batch, chunks=[rest])


@pytest.mark.parametrize("slice_s", [0.37, 1.0, 1.9])
def test_changing_batch_boundaries(fault, slice_s):
    run, rng = run_of(fault), random.Random(slice_s)
    slices = [
        (
            now_ns,
            [part for batch in rng.sample(batches, len(batches)) for part in recut(batch, rng)],
        )
        for now_ns, batches in run.slices(slice_s)
    ]
    assert essence(judge(run, slices=slices).status) == expected(fault)


def test_restoring_both_stages_from_snapshots(fault):
    run, rules = run_of(fault), Rules()
    slices = list(run.slices())
    restarts = random.Random(str(fault)).sample(range(1, len(slices)), 4)
    joiner, detect = Joiner(), Judge(lambda job: rules, live=False)
    for index, (now_ns, batches) in enumerate(slices):
        if index in restarts:
            joiner = Joiner(snapshot=joiner.snapshot())
            detect = Judge(lambda job: rules, detect.snapshot(), live=False)
        messages = [message for batch in batches for message in joiner.apply(batch, now_ns)]
        for message in messages + joiner.flush(now_ns, force=True):
            detect.apply(message, now_ns)
        detect.tick_job(run.spec.job, now_ns)
    detect.tick_job(run.spec.job, now_ns, final=True)
    (report,) = detect.reports(now_ns, force=True)
    assert essence(report.status) == expected(fault)
