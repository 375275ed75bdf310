"""Live, the hosts' windows come at different times, so no tick sees one moment of the job."""

import pytest

from lab.sim import JobSpec, grade, judge, with_late_hosts
from lab.sim.program import Host
from lab.sim.scenario import Scenario
from rankwatch.limits import MAX_COMPARED_CALLS
from rankwatch.units import SECOND
from tests.support.timeline import Timeline, running

SPECS = [
    JobSpec(dp=32),
    JobSpec(tp=4, dp=8, renumber=True),
    JobSpec(tp=4, dp=8, overlap=True, ahead=10, heartbeat_marks=False, renumber=True),
]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("spec", SPECS, ids=["data", "tensor", "enqueued"])
def test_the_last_hosts_to_report_a_recovery_are_not_blamed(spec, seed):
    job = Scenario(spec, seed)
    job.insert(job.victim, Host(15))
    job.play(job.step + 10)
    job.record()
    run = job.finish(("hang",), [job.victim])
    verdict = judge(run, slices=with_late_hosts(run.slices(), seed))
    marks = grade(run, verdict)
    assert (marks.found, marks.innocent, marks.extra) == (True, set(), 0)
    (hang,) = verdict.status.incidents
    assert (hang.outcome, len(hang.waiting)) == ("recovered", spec.world - 1)


def test_a_quick_restart_blames_no_rank_whose_exit_is_on_its_way():
    job = running(8)
    job.stall()
    job.wait(0.5)
    job.silent_hosts.add("host-0")
    job.end(error="connection reset")
    job.exit(code=1)
    job.wait(1)
    job.launch()
    job.wait(2)
    assert [incident.culprits for incident in job.status.incidents] == [[]]


def test_a_recovery_that_one_host_reports_late_opens_no_incident_at_a_learned_pause():
    job = running(8)
    job.pause(7, 8)
    job.steps(8)
    job.stall(7)
    job.wait(8)
    job.silent_hosts.add("host-0")
    job.enter([7])
    job.finish_step()
    job.steps(2)
    job.silent_hosts.clear()
    job.steps(3)
    assert job.verdicts == [("hang", "never_entered", [7], "recovered")]


def test_calls_that_came_too_fast_to_be_compared_are_counted():
    job = running(2)
    assert job.status.uncompared_calls == 0
    for _ in range(MAX_COMPARED_CALLS + 44):
        job.enter()
        job.end()
    job.wait(1)
    assert job.status.uncompared_calls == 2 * 44


def test_a_quick_restart_takes_no_old_stretch_of_compute_for_a_hang():
    job = Timeline(8)
    for _ in range(6):
        job.pause(0, 7)  # Rank 0 always computes for 7 s longer.
    job.stall(0)
    job.wait(6)
    job.silent_hosts.add("host-0")
    job.end(but=[0], error="connection reset")
    job.exit(code=1)
    for host in ("host-1", "host-2", "host-3"):
        job.publish(host)
    job.launch()
    job.wait(2)
    assert not any(
        incident.culprits for incident in job.status.incidents if incident.kind == "hang"
    )


@pytest.mark.parametrize("ends", [False, True])
def test_a_host_whose_queued_messages_trickle_in_is_not_blamed(ends):
    job = running()
    queue = job.queued["host-0"] = []
    job.steps(12)
    job.pause(3, 15)
    job.steps(8)
    job.exit() if ends else job.begin("phase", "checkpoint")
    while queue[1:]:
        job.deliver(queue.pop(0))
        job.deliver(queue.pop(0))
        job.wait(0.5)
    assert not [c for c in job.changes if c.announce and "node-0" in c.incident.hosts]
    assert [v for v in job.verdicts if v[0] != "no_signal"] == [
        ("hang", "never_entered", [3], "recovered")
    ]


@pytest.mark.parametrize("step_s", [-3600, -20, 20, 3600])
@pytest.mark.parametrize("stepped", [[0, 1], [2, 3], [0, 1, 2, 3]])
@pytest.mark.parametrize("in_call", [False, True])
def test_a_stepped_clock_raises_no_alarm_and_hides_no_hang(step_s, stepped, in_call):
    job = running()
    job.stall() if in_call else job.begin("step", "step", step=job.step)
    for process in job.each(stepped):
        process.clock_ns = step_s * SECOND
    job.wait(1)
    if not in_call:
        job.enter()
    job.finish_step()
    job.steps(20)
    assert job.status.incidents == []
    job.stall(3)
    job.wait(6)
    assert job.verdicts == [("hang", "never_entered", [3], None)]


@pytest.mark.parametrize("odd_at", [0, 255, 1700, 3999])
@pytest.mark.parametrize("late_s", [0, 3])
def test_at_a_thousand_calls_a_second_one_wrong_size_is_found_wherever_it_falls(odd_at, late_s):
    job = running()
    job.silent_hosts.add("host-1")
    for call in range(4000):
        job.enter(but=[3])
        job.enter([3], size=8192 if call == odd_at else 4096)
        if call < 3100:  # The hosts run 900 calls ahead of the devices.
            job.end()
        if call == 1000 * late_s:
            job.silent_hosts.clear()
        if call % 500 == 499:
            job.wait(0.5)
    assert job.verdicts == [("mismatch", "size", [3], None)]
    assert job.status.uncompared_calls == 0


def test_a_lost_begin_on_the_earliest_host_hides_no_mismatch_among_the_others():
    job = running(8)
    job.silent_hosts |= {"host-1", "host-2", "host-3"}
    for call in range(20):
        job.enter(but=[5])
        job.enter([5], size=8192 if call == 3 else 4096)
        if call == 10:
            job.ranks[0].unsent.pop()
        job.end()
    job.wait(1)
    job.silent_hosts.clear()
    job.wait(3)
    assert job.verdicts == [("mismatch", "size", [5], None)]
