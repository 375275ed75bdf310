"""Our silence is not the job's."""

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


def test_a_fault_in_old_files_is_stored_and_not_announced():
    job = Timeline()
    job.age = 3600 * SECOND
    job.steps(12)
    job.stall(1)
    job.wait(7)
    assert (job.verdicts, job.announced) == ([("hang", "never_entered", [1], None)], [])


def test_a_finished_job_frees_its_state():
    job = running(forget_after_s=20)
    job.exit()
    job.wait(1)
    assert job.status.state == "finished"
    job.wait(25)
    assert (job.judge.jobs, job.changes) == (0, [])
