import pytest

from rankwatch.events import Off
from tests.support.timeline import Timeline, running


def test_a_hang_opens_escalates_and_resolves_under_one_id():
    job = running()
    job.stall(3)
    job.wait(4)
    assert job.verdicts == []
    job.wait(2)
    (incident,) = job.status.incidents
    assert (incident.culprits, incident.hosts, incident.waiting) == ([3], ["node-1"], [0, 1, 2])
    assert incident.summary.startswith("Rank 3 on node-1 never entered all_reduce #12 of group")
    assert (job.status.state, incident.severity) == ("hung", "warning")
    job.wait(30)
    job.take_over()
    job.wait(30)
    assert job.status.incidents[0].severity == "critical"
    job.enter([3])
    job.finish_step()
    job.steps(1)
    assert job.announced == ["open", "escalate", "resolve"]
    assert {change.incident.id for change in job.changes} == {incident.id}
    assert (job.status.state, job.status.incidents[0].outcome) == ("running", "recovered")


def test_a_rank_frozen_inside_the_call_is_named():
    job = running()
    job.stall()
    job.freeze(2)
    job.wait(6)
    assert job.verdicts == [("hang", "unresponsive", [2], None)]


def test_nobody_is_named_when_all_have_entered():
    job = running()
    job.stall()
    job.wait(6)
    assert job.verdicts == [("hang", "all_entered", [], None)]
    assert job.status.incidents[0].hosts == []


@pytest.mark.parametrize("phase", ["checkpoint", "eval", "compile"])
def test_a_phase_is_excused_until_its_budget_is_spent(phase):
    job = running(phase_budget_s=30)
    job.pause(0, 28, phase)
    assert job.verdicts == []
    job.pause(0, 32, phase)
    job.steps(1)
    assert job.verdicts == [("hang", "phase_overrun", [0], "recovered")]


def test_an_undeclared_pause_is_learned_for_its_place_until_that_expires():
    job = running(learned_pause_ttl_s=60)
    for rank in (0, 1):
        job.pause(rank, 10)
        job.steps(10)
    assert len(job.verdicts) == 1
    job.pause(0, 10, "elsewhere")
    job.steps(70)
    assert len(job.verdicts) == 2
    job.pause(2, 10)
    assert len(job.verdicts) == 3


def test_a_pause_in_data_is_never_learned():
    job = running()
    for _ in range(2):
        job.pause(1, 10, "data")
        job.steps(10)
    assert job.verdicts == [("hang", "never_entered", [1], "recovered")] * 2
    assert "data loader" in job.status.incidents[0].advice


def test_all_ranks_starving_for_data_is_a_hang_without_a_culprit():
    job = running()
    job.begin("phase", "data")
    job.wait(7)
    assert job.verdicts == [("hang", "phase_overrun", [], None)]


@pytest.mark.parametrize("in_rendezvous", [False, True])
def test_a_rank_that_never_starts_is_named_after_the_start_up_budget(in_rendezvous):
    job = Timeline(startup_budget_s=40)
    job.launch(without=[2])
    job.begin("phase", "init") if in_rendezvous else job.enter()
    job.wait(38)
    assert (job.status.state, job.verdicts) == ("starting", [])
    job.wait(4)
    assert job.verdicts == [("hang", "never_started", [2], None)]


def test_a_rank_inside_an_opaque_span_is_never_blamed():
    job = running()
    job.stall(1)
    job.begin("opaque", "graph", [1])
    job.wait(8)
    assert [(kind, culprits) for kind, _, culprits, _ in job.verdicts] == [("hang", [])]


def test_a_rank_that_stopped_tracing_is_unobserved():
    job = running()
    job.ranks[1].write(Off(job.now, "disk full"))
    job.freeze(1)
    job.stall(1)
    job.wait(8)
    assert job.verdicts == [("no_signal", "stalled_unseen", [], None)]


def test_ranks_that_die_of_the_watchdog_do_not_change_the_verdict():
    job = running()
    job.stall(3)
    job.wait(20)
    job.exit(but=[3], code=-6, signal=6)
    job.wait(1)
    job.exit([3], code=143, signal=15)
    job.wait(10)
    assert job.verdicts == [("hang", "never_entered", [3], None)]
    assert job.status.state == "failed"


def test_no_verdict_comes_before_the_root_itself_has_been_quiet_long_enough():
    job = running()
    job.stall(3)
    job.wait(1.5)
    job.begin("phase", "work", [3])
    job.wait(10)
    assert [(change.event, change.incident.culprits) for change in job.changes] == [("open", [3])]


def test_a_lost_end_before_a_call_that_hangs_for_all_blames_nobody():
    job = running(8)
    job.ranks[5].open.append(10_000)
    job.end([5])  # An end without a begin: records do get lost in this job.
    job.stall()
    job.end(but=[2])
    job.enter()
    job.wait(7)
    assert job.verdicts == [("hang", "all_entered", [], None)]
