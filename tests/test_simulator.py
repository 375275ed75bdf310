"""The simulator is the detectors' yardstick, so it is checked by itself, without them."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from statistics import median

import pytest

from lab.sim import FAULTS, JobSpec, UnfitError, draw_case, simulate
from rankwatch.events import Begin, End, Exit, Heartbeat, Meta
from rankwatch.producers.replay.replay import Replay

BLOCKING = JobSpec(tp=2, dp=2, pp=2, ep=2, microbatches=3, step_s=0.2, steps=8)
AHEAD = replace(BLOCKING, ahead=100, lead_steps=3, overlap=True, buckets=3)


def spans(trace):
    """`(begin, end)`, where the end of an open span is None."""
    ends = {event.id: event for event in trace.events if type(event) is End}
    return [(event, ends.get(event.id)) for event in trace.events if type(event) is Begin]


def open_calls(trace):
    return [begin for begin, end in spans(trace) if begin.group and not end]


def step_ns(ends):
    return median(later - earlier for earlier, later in pairwise(ends))


@pytest.mark.parametrize("spec", [BLOCKING, AHEAD])
def test_a_call_ends_for_all_members_at_once_after_the_last_has_arrived(spec):
    run = simulate(spec)
    meetings = defaultdict(list)
    for trace in run.traces:
        assert trace.events[-1] == Exit(trace.events[-1].ts, 0)
        for begin, end in spans(trace):
            pair = {"send": (trace.meta.rank, begin.peer), "recv": (begin.peer, trace.meta.rank)}
            if begin.group:
                arrival = begin.ts if end.dur_ns is None else end.ts - end.dur_ns
                assert arrival >= begin.ts - 1
                meetings[begin.group, begin.seq, pair.get(begin.name)].append((arrival, end.ts))

    assert {group[:2] for group, _, _ in meetings} == {"tp", "dp", "ep", "pp", "wo"}
    for (group, _, _), members in meetings.items():
        arrivals, ends = zip(*members, strict=True)
        assert len(members) == (8 if group == "world" else 2)
        assert max(arrivals) < min(ends) == max(ends)


def test_the_pipeline_bubble_has_its_textbook_size():
    def busy_share(microbatches):
        run = simulate(JobSpec(dp=1, pp=4, microbatches=microbatches, steps=8, noise=0))
        calls = [(b, e) for b, e in spans(run.traces[0]) if b.ts > run.step_ends_ns[2]]
        waited = sum(end.ts - begin.ts for begin, end in calls if begin.name == "recv")
        return 1 - waited / (run.step_ends_ns[-1] - run.step_ends_ns[2])

    for microbatches in (2, 12):
        assert busy_share(microbatches) == pytest.approx(microbatches / (microbatches + 3), abs=0.1)


def test_overlap_hides_communication():
    plain = JobSpec(buckets=4, steps=12)
    hidden, shown = (simulate(replace(plain, overlap=on)).step_ends_ns for on in (True, False))
    assert step_ns(hidden) < 0.97 * step_ns(shown)


def test_only_the_stuck_rank_has_no_open_call():
    run = simulate(BLOCKING, "stuck_compute", 3)
    assert tuple(t.meta.rank for t in run.traces if not open_calls(t)) == run.truth.culprits


def test_the_host_of_a_stuck_gpu_runs_ahead_and_only_its_heartbeat_tells():
    run = simulate(replace(AHEAD, ahead=40, overlap=False), "gpu_stuck", 3)
    assert all(39 <= len(open_calls(trace)) <= 41 for trace in run.traces)
    idle = [t.meta.rank for t in run.traces if t.heartbeat(run.end).reached < open_calls(t)[0].id]
    assert tuple(idle) == run.truth.culprits


def test_a_frozen_rank_stops_beating_inside_its_call():
    run = simulate(BLOCKING, "frozen_in_call", 3)
    assert all(open_calls(trace) for trace in run.traces)
    assert tuple(t.meta.rank for t in run.traces if not t.heartbeat(run.end)) == run.truth.culprits


@pytest.mark.parametrize("fault", ["straggler", "straggler_mild", "slow_host"])
def test_the_job_pays_for_a_straggler(fault):
    run = draw_case(fault, 1, {32: 1})
    before = [end for end in run.step_ends_ns if end < run.truth.onset_ns][2:]
    assert step_ns(run.step_ends_ns[-20:]) > 1.05 * step_ns(before)


def test_a_slow_rank_that_costs_too_little_is_not_called_a_straggler():
    with pytest.raises(UnfitError, match="would wait for"):
        simulate(JobSpec(dp=2, pp=8, microbatches=1), "straggler_mild")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seed_gives_the_same_run_again(fault):
    worlds = {32 if fault == "slow_host" else 8: 1}
    first, second = (draw_case(fault, 0, worlds) for _ in range(2))
    assert first.truth == second.truth
    assert [trace.events for trace in first.traces] == [trace.events for trace in second.traces]


def test_files_and_slices_hold_the_same_events(tmp_path):
    def events(slices):
        found = defaultdict(list)
        for _, batches in slices:
            for chunk in (chunk for batch in batches for chunk in batch.chunks):
                kept = [event for event in chunk.events if type(event) not in (Heartbeat, Meta)]
                found[chunk.meta.process] += kept
        return found

    run = simulate(replace(AHEAD, ranks_per_host=4, skew_s=30, lost=0.01, repeated=0.01), "restart")
    run.write(tmp_path)
    assert len(events(run.slices())) == 16
    assert events(Replay([tmp_path])) == events(run.slices())
