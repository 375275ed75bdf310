"""Our silence is not the job's."""

import pytest

from rankwatch.events import Off
from rankwatch.units import SECOND
from tests.support.timeline import Timeline, running


def test_a_kafka_outage_is_no_hang():
    job = running()
    job.kafka_up = False
    job.steps(70)
    assert (job.status.state, job.verdicts) == ("no_signal", [("no_signal", "pipeline", [], None)])
    job.kafka_up = True
    job.steps(3)
    assert job.verdicts == [("no_signal", "pipeline", [], "recovered")]


def test_a_hang_that_began_in_an_outage_is_announced_after_it():
    job = running()
    job.kafka_up = False
    job.steps(5)
    job.stall(0)
    job.wait(20)
    job.kafka_up = True
    job.wait(1)
    assert (job.verdicts, job.announced) == ([("hang", "never_entered", [0], None)], ["open"])


def test_an_outage_does_not_resolve_a_hang():
    job = running()
    job.stall(0)
    job.wait(7)
    job.kafka_up = False
    job.wait(90)
    assert job.verdicts == [("hang", "never_entered", [0], None)]


def test_a_dead_sidecar_is_no_hang_and_the_rest_is_still_judged():
    job = running(6)
    job.silent_hosts.add("host-2")
    job.steps(30)
    assert (job.status.state, job.verdicts) == ("running", [])
    job.stall(1)
    job.wait(7)
    assert job.verdicts == [("hang", "never_entered", [1], None)]


def test_a_stall_behind_a_long_dead_sidecar_names_nobody():
    job = running()
    job.silent_hosts.add("host-1")
    job.steps(30)
    job.stall(3)
    job.wait(10)
    assert job.verdicts == [("no_signal", "stalled_unseen", [], None)]


def test_a_host_that_falls_silent_with_the_stall_is_lost():
    job = running(6)
    job.silent_hosts.add("host-1")
    job.stall(2, 3)
    job.wait(10)
    assert job.verdicts == [("hang", "node_lost", [2, 3], None)]
    assert [incident.hosts for incident in job.status.incidents] == [["node-1"]]


def test_a_job_that_vanishes_whole_warns_and_turns_critical():
    job = running()
    job.silent_hosts |= {"host-0", "host-1"}
    job.wait(65)
    assert job.verdicts == [("no_signal", "vanished", [], None)]
    assert job.announced == ["open", "escalate"]


@pytest.mark.parametrize("in_call", [False, True])
def test_a_job_whose_tracing_is_all_off_has_no_signal_and_says_why(in_call):
    job = running()
    if in_call:
        job.stall(0)
    for process in job.each():
        process.write(Off(job.now, "No space left on device"))
    job.freeze(*job.ranks)
    job.wait(2)
    assert job.verdicts == [("no_signal", "tracing_off", [], None)]
    assert job.status.state == "no_signal"
    assert "No space left on device" in job.status.summary


def test_a_job_is_not_called_well_while_any_rank_is_unseen():
    job = running()
    job.ranks[1].write(Off(job.now, "disk full"))
    job.steps(2)
    assert job.status.summary.endswith("; rank 1 not traced. No verdict yet.")
    job.kafka_up = False
    job.wait(10)
    assert (job.status.state, job.verdicts) == ("no_signal", [])


def test_a_vanished_job_becomes_one_crash_once_it_is_surely_dead():
    job = running(history_s=100)
    job.freeze(*job.ranks)
    job.wait(110)
    assert (job.verdicts, job.status.state) == ([("crash", "killed", [], None)], "failed")


def test_a_job_that_was_suspended_for_long_recovers():
    job = running(history_s=100)
    job.freeze(*job.ranks)
    job.wait(110)
    for process in job.each():
        process.beating = True
    job.steps(3)
    assert (job.verdicts, job.status.state) == ([("crash", "killed", [], "recovered")], "running")


def test_a_finished_job_frees_its_state():
    job = running(forget_after_s=20)
    job.exit()
    job.wait(1)
    assert job.status.state == "finished"
    job.wait(25)
    assert (job.judge.jobs, job.changes) == (0, [])


@pytest.mark.parametrize("workers_are_down", [False, True])
def test_a_hang_outlasts_an_outage_longer_than_a_silent_job_is_kept(workers_are_down):
    job = running(2)
    job.stall(1)
    job.wait(7)
    spans = job.status.spans
    job.kafka_up = False
    job.now += 7200 * SECOND
    if workers_are_down:
        job.take_over()
    job.wait(2)
    job.kafka_up, job.silent_hosts = True, {"host-0"}  # The producer is slower to come back.
    job.wait(3)
    job.silent_hosts.clear()
    job.wait(70)
    assert (job.status.spans, job.status.lost_records) == (spans, 0)
    assert job.verdicts == [("hang", "never_entered", [1], None)]
    assert job.announced == ["open", "escalate"]


def test_restarting_the_producers_in_mid_hang_gives_no_all_clear():
    job = running(2)
    job.stall(1)
    job.wait(7)
    job.goodbye("host-0")
    job.wait(5)
    job.silent_hosts.clear()
    job.wait(30)
    assert (job.verdicts, job.announced) == ([("hang", "never_entered", [1], None)], ["open"])


def test_producers_on_a_shared_disk_do_not_lend_their_node_names():
    job = running()
    job.stall(3)
    for tick in range(20):
        job.node = f"reader-{tick % 2}"
        job.wait(0.5)
    assert (job.status.incidents[0].hosts, job.announced) == (["host-1"], ["open"])


def test_a_hung_job_that_writes_nothing_is_not_forgotten():
    job = Timeline(forget_after_s=20)
    job.freeze(*job.ranks)
    job.steps(12)
    job.stall(0)
    job.wait(50)
    assert (job.status.state, job.announced) == ("hung", ["open"])


def test_a_forgotten_job_that_comes_back_does_not_repeat_its_ids():
    job = Timeline(forget_after_s=20)
    job.freeze(*job.ranks)
    for _ in range(2):
        job.steps(12)
        job.pause(0, 7)
        job.wait(25)
        assert job.judge.jobs == 0
    assert len({change.incident.id for change in job.changes}) == 2
