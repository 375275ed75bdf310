from itertools import pairwise

import pytest

from rankwatch.sinks.redis.history import MAX_COLUMNS, Column, Recording, sample
from rankwatch.status import JobReport, RankStatus
from rankwatch.units import SECOND
from tests.support.timeline import running


def levels_of(*ranks):
    return sample(JobReport(running().status, list(ranks))).levels


def rank(number, state="running", excess=None):
    return RankStatus(rank=number, host="node", state=state, excess=excess)


def test_a_hang_marks_the_culprit_and_those_who_wait():
    job = running(8)
    job.stall(3)
    job.wait(10)
    column = sample(*job.judge.reports(job.now, force=True))
    assert (column.levels, column.state, column.time_ns) == ("w3Cw4", "hung", job.now)
    assert column.step_ns == SECOND


def test_excess_is_graded_only_for_a_rank_that_runs():
    excesses = [None, -0.3, 0.049, 0.05, 0.15, 0.4, 9.0]
    ranks = [rank(number, excess=excess) for number, excess in enumerate(excesses)]
    assert levels_of(*ranks, rank(7, "waiting", 0.5)) == "r3abc2w"


def test_missing_ranks_keep_their_place_and_unnumbered_processes_come_last():
    assert levels_of(rank(2), rank(5, "failed"), rank(None, "exited")) == "n2rn2Fx"
    assert levels_of() == ""


def test_a_large_job_with_one_culprit_takes_a_few_bytes():
    ranks = [rank(n, "culprit" if n == 9000 else "waiting") for n in range(16_384)]
    assert levels_of(*ranks) == "w9000Cw7383"


@pytest.mark.parametrize("seconds", [3, MAX_COLUMNS + 1, 100_000])
def test_a_recording_spans_the_trace_and_keeps_a_short_fault(seconds):
    recording = Recording()
    fault, sampled = seconds // 3, 0
    for second in range(seconds):
        if recording.is_due(second * SECOND) or second in (fault, fault + 1, seconds - 1):
            state = "hung" if second == fault else "running"
            recording.add(Column(time_ns=second * SECOND, attempt=0, state=state, levels="r"))
            sampled += 1
    columns = recording.history.columns
    times = [column.time_ns // SECOND for column in columns]
    assert times == sorted(set(times))
    assert (times[0], times[-1]) == (0, seconds - 1)
    assert min(seconds, MAX_COLUMNS // 2) <= len(columns) <= MAX_COLUMNS
    assert max(b - a for a, b in pairwise(times)) <= max(3, seconds // 25)
    assert [c.time_ns for c in columns if c.state == "hung"] == [fault * SECOND]
    assert sampled < 10 * MAX_COLUMNS
