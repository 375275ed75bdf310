"""Live jobs that share a name are judged apart, and retries of one job together."""

import pytest

from lab.sim import JobSpec, simulate
from rankwatch.rules import Rules
from rankwatch.streams.offline import Offline
from tests.support.timeline import Timeline, running


def start_another(job, **options):
    """The ranks so far hang on, and the timeline now scripts the new ones."""
    job.left_running += job.ranks.values()
    job.launch(**options)


def verdicts(job):
    return {
        name: (status.state, status.attempt, [(i.kind, i.culprits) for i in status.incidents])
        for name, status in job.statuses.items()
    }


@pytest.mark.parametrize("first_host", [0, 10])
@pytest.mark.parametrize("world", [2, 4, 6])
@pytest.mark.parametrize("take_over", [False, True])
def test_the_first_job_keeps_its_name_and_its_hang(first_host, world, take_over):
    job = running()
    job.stall(1)
    start_another(job, world=world, first_host=first_host)
    job.steps(8)
    if take_over:
        job.take_over()
    job.steps(12)
    assert verdicts(job) == {"job": ("hung", 0, [("hang", [1])]), "job~2": ("running", 0, [])}
    assert job.statuses["job~2"].ranks_seen == world


def test_a_restart_goes_to_the_job_that_had_ended():
    job = running()
    job.stall(1)
    start_another(job, first_host=10)
    job.steps(12)
    job.exit([3], code=1)
    job.exit(but=[3], code=None, signal=15)
    job.wait(6)
    job.launch(first_host=20, step=12)
    job.steps(12)
    assert verdicts(job) == {
        "job": ("hung", 0, [("hang", [1])]),
        "job~2": ("running", 1, [("crash", [3])]),
    }


@pytest.mark.parametrize("recorded", [True, False])
def test_retries_on_changing_hosts_are_one_job_in_a_loop(recorded):
    job = Timeline()
    for retry in range(1, 5):
        job.steps(5)
        job.exit([1], code=1)
        job.exit(but=[1], code=None, signal=9) if recorded else job.freeze(*job.ranks)
        job.wait(1)
        start_another(job, first_host=retry)
    job.steps(5)
    assert list(job.statuses) == ["job"]
    assert [(kind, cause) for kind, cause, *_ in job.verdicts] == [("crash", "crash_loop")]


def test_two_jobs_that_start_together_are_not_mixed():
    runs = [
        simulate(JobSpec(dp=4, buckets=1), "stuck_compute", seed=1),
        simulate(JobSpec(dp=4, buckets=3), seed=2),
    ]
    for launch, run in enumerate(runs):
        for trace in run.traces:
            trace.meta.launch = str(launch)
    slices = {}
    for run in runs:
        for now_ns, batches in run.slices():
            slices.setdefault(now_ns, []).extend(batches)
    first, second = slices[min(slices)]
    first.chunks[2:], second.chunks[2:] = second.chunks[2:], first.chunks[2:]
    offline = Offline(lambda job: Rules())
    changes = [
        change for now_ns in sorted(slices) for change in offline.feed(now_ns, slices[now_ns])
    ]
    assert {(c.incident.kind, *c.incident.culprits) for c in changes} == {
        ("hang", *runs[0].truth.culprits)
    }
    assert sorted(report.status.state for report in offline.finish()) == ["finished", "hung"]
