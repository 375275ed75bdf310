"""Crashes, cancellations and restarts."""

import pytest

from rankwatch.events import Note
from tests.support.timeline import Timeline, running


def crash(job, rank):
    job.stall(rank)
    job.exit([rank], code=1)
    job.wait(0.5)
    job.exit(but=[rank], code=1)
    job.wait(6)


def test_the_rank_that_never_entered_is_the_one_that_crashed():
    job = running()
    job.stall(2)
    job.end(but=[2], error="Connection reset by peer")
    job.exit(but=[2], code=1)
    job.wait(1)
    job.exit([2], code=1)  # Its clock says that it died last.
    job.wait(5)
    assert (job.verdicts, job.status.state) == ([("crash", "failed", [2], None)], "failed")


def test_a_rank_that_finishes_early_has_left():
    job = running()
    job.stall(1)
    job.exit([1])
    job.wait(6)
    assert job.verdicts == [("crash", "left", [1], None)]


@pytest.mark.parametrize("failing", [[], [0], [0, 2, 3]])
def test_a_rank_that_finishes_early_with_a_call_open_has_left(failing):
    job = running()
    job.stall()
    job.wait(0.5)
    job.exit([1])
    job.end(but=[1])
    job.enter(but=[1])
    job.end(failing, error="Connection closed by peer")
    job.exit(failing, code=1)
    job.wait(7)
    assert job.verdicts == [("crash", "left", [1], None)]


def test_ranks_that_leave_with_and_without_a_call_open_are_both_named():
    job = running()
    job.stall()
    job.wait(0.5)
    job.end(but=[1])
    job.exit([1, 2])
    job.enter(but=[1, 2])
    job.wait(7)
    assert job.verdicts == [("crash", "left", [1, 2], None)]


def test_a_rank_that_leaves_while_it_waits_for_a_stuck_one_is_not_blamed():
    job = running()
    job.stall(2)
    job.exit([1])
    job.enter(but=[1, 2])
    job.wait(7)
    assert job.verdicts == [("hang", "never_entered", [2], None)]


def test_a_rank_that_leaves_the_call_in_which_the_others_wait_has_left():
    job = running()
    job.stall()
    job.exit([1])
    job.wait(7)
    assert job.verdicts == [("crash", "left", [1], None)]


def test_a_last_call_without_an_end_is_no_crash_while_another_host_reports_late():
    job = running()
    job.stall(1)
    job.begin("phase", "checkpoint", [1])
    job.wait(20)
    job.end([1])
    job.enter([1])
    job.silent_hosts.add("host-1")
    job.end(but=[1])
    job.exit()
    job.wait(6)
    job.silent_hosts.clear()
    job.wait(6)
    assert (job.verdicts, job.status.state) == ([], "finished")


def test_a_crash_is_named_although_the_launcher_stops_the_rest_at_once():
    job = running()
    job.exit([1], code=1)
    job.exit(but=[1], code=143, signal=15)
    job.wait(6)
    assert job.verdicts == [("crash", "failed", [1], None)]


def test_a_mismatch_outranks_the_crash_that_follows():
    job = running()
    job.stall(2)
    job.enter([2], size=8192)
    job.wait(1)
    job.exit([0], code=1)
    job.wait(10)
    assert (job.verdicts, job.announced) == ([("mismatch", "size", [2], None)], ["open"])


@pytest.mark.parametrize("name", ["all_to_all", "all_gather", "gather", "scatter"])
def test_sizes_that_may_differ_are_no_mismatch(name):
    job = running()
    for rank in job.ranks:
        job.enter([rank], name=name, size=100 + rank)
    job.wait(3)
    assert job.verdicts == []


def test_two_ranks_that_disagree_have_no_culprit():
    job = running(2)
    job.stall(1)
    job.enter([1], name="broadcast")
    job.wait(1)
    assert job.verdicts == [("mismatch", "operation", [], None)]


@pytest.mark.parametrize(
    ("exit_records", "peers_fail"), [(True, True), (True, False), (False, False)]
)
def test_pods_that_stop_half_a_minute_apart_page_nobody(exit_records, peers_fail):
    job = running()
    job.stall(2, 3)
    if exit_records:
        job.exit([2, 3], code=143, signal=15)
    job.wait(1)
    # Without exit records, the producer was stopped together with ranks that still ran.
    job.goodbye("host-1")
    if peers_fail:
        job.exit([0, 1], code=1)
    job.wait(30)
    job.goodbye("host-0")
    job.wait(90)
    assert (job.status.state, job.changes) == ("stopped", [])


def test_ranks_left_waiting_by_a_stopped_pod_warn():
    job = running()
    job.stall(2, 3)
    job.exit([2, 3], code=143, signal=15)
    job.wait(50)
    assert job.verdicts == [("crash", "stopped", [2, 3], None)]
    assert job.status.incidents[0].severity == "warning"


def test_cancelling_a_hung_job_resolves_its_incident():
    job = running()
    job.stall(1)
    job.wait(7)
    job.exit(code=143, signal=15)
    job.wait(1)
    assert (job.verdicts, job.status.state) == (
        [("hang", "never_entered", [1], "stopped")],
        "stopped",
    )


@pytest.mark.parametrize("world", [4, 6, 2])
def test_a_restart_is_a_new_attempt_that_resolves_the_crash(world):
    job = running()
    crash(job, 1)
    job.launch(world, step=10)
    job.steps(8)
    status = job.status
    assert (status.attempt, status.state, status.world) == (1, "running", world)
    assert job.verdicts == [("crash", "failed", [1], "restarted")]
    job.wait(0.5)
    assert job.status.spans == 2 * (4 * 12 + world * 8)


def test_restarts_without_progress_are_one_critical_incident():
    job = running()
    for _ in range(4):
        crash(job, 3)
        job.launch()
        job.steps(5)
    assert job.verdicts == [("crash", "crash_loop", [3], None)]
    job.steps(20)
    assert job.verdicts == [("crash", "crash_loop", [3], "restarted")]
    assert len({change.incident.id for change in job.changes}) == 1


def test_two_crashes_with_progress_between_them_are_two_incidents():
    job = running()
    crash(job, 3)
    job.launch(step=12)
    job.steps(12)
    crash(job, 0)
    assert job.verdicts == [("crash", "failed", [3], "restarted"), ("crash", "failed", [0], None)]


@pytest.mark.parametrize(("signal", "cause"), [(9, "killed"), (None, "failed")])
def test_a_rank_that_dies_with_a_call_open_is_named_although_the_rest_is_stopped(signal, cause):
    job = running()
    job.stall()
    job.exit([1], code=1, signal=signal)
    job.wait(1)
    job.exit(but=[1], code=143, signal=15)
    job.wait(6)
    assert job.verdicts == [("crash", cause, [1], None)]


def test_a_rank_that_is_killed_after_the_grace_period_was_cancelled_too():
    job = running()
    job.exit(but=[0], code=143, signal=15)
    job.begin("phase", "checkpoint", [0])
    job.wait(30)
    job.exit([0], code=137, signal=9)
    job.wait(10)
    assert (job.status.state, job.changes) == ("stopped", [])


def test_a_watchdog_that_fires_within_the_start_up_budget_names_the_late_rank():
    job = Timeline()
    job.stall(2)
    job.wait(20)
    job.exit([0], code=-6, signal=6)
    job.wait(1)
    job.exit(but=[0], code=143, signal=15)
    job.wait(6)
    assert job.verdicts == [("hang", "never_entered", [2], None)]


def test_a_crash_loop_ends_when_an_attempt_finishes():
    job = running()
    for _ in range(3):
        crash(job, 3)
        job.launch()
        job.steps(5)
    job.exit()
    job.wait(1)
    assert (job.verdicts, job.status.state) == (
        [("crash", "crash_loop", [3], "restarted")],
        "finished",
    )


@pytest.mark.parametrize("lag_s", [0.5, 1, 3])
def test_a_preemption_pages_nobody_although_its_victims_are_heard_first(lag_s):
    job = running()
    job.stall()
    job.end([2, 3], error="Connection reset by peer")
    job.exit([2, 3], code=1)
    job.freeze(0, 1)
    job.wait(lag_s)
    job.exit([0, 1], code=143, signal=15)
    job.wait(60)
    assert (job.status.state, job.changes) == ("stopped", [])


def kill(job, *ranks, recorded):
    """SIGKILL. Only a capture whose companion outlives the rank records it."""
    job.exit(ranks, code=None, signal=9) if recorded else job.freeze(*ranks)


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("peers", ["compute", "wait", "fail"])
@pytest.mark.parametrize("answer_s", [0, 0.5, 5])
@pytest.mark.parametrize("restart", [False, True])
def test_a_killed_rank_is_named_although_the_launcher_stops_the_rest(
    recorded, peers, answer_s, restart
):
    job = running()
    if peers != "compute":
        job.stall(1)
    kill(job, 1, recorded=recorded)
    if peers == "fail":
        job.end(but=[1], error="Connection closed by peer")
    job.wait(answer_s)
    job.exit(but=[1], code=None, signal=15)
    job.wait(3 if restart else 20)
    if restart:
        job.launch(step=12)
        job.steps(8)
    assert job.verdicts == [("crash", "killed", [1], "restarted" if restart else None)]
    assert job.status.state == ("running" if restart else "failed")


def test_an_oom_kill_is_told_with_its_figures():
    job = running()
    job.ranks[2].write(Note(job.now, "oom", "its cgroup used 7.9 GiB of a limit of 8.0 GiB"))
    job.exit(code=None, signal=9)
    job.wait(6)
    (crash,) = job.status.incidents
    assert (crash.culprits, crash.hosts) == ([2], ["node-1"])
    assert "out of memory" in crash.summary
    assert "7.9 GiB of a limit of 8.0 GiB" in " ".join(crash.evidence)


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("code", "cause"), [(0, "left"), (1, "failed")])
@pytest.mark.parametrize("computing", [[], [0]])
def test_an_exit_is_named_although_the_peers_get_sigkill(recorded, code, cause, computing):
    job = running()
    job.stall(1, *computing)
    job.exit([1], code=code)
    job.wait(0.5)
    kill(job, 0, 2, 3, recorded=recorded)
    job.wait(10)
    assert (job.verdicts, job.status.state) == ([("crash", cause, [1], None)], "failed")


def test_a_rank_killed_before_the_launcher_kills_the_rest_is_named():
    job = running(2)
    kill(job, 1, recorded=True)
    job.wait(1)
    kill(job, 0, recorded=True)
    job.wait(6)
    assert job.verdicts == [("crash", "killed", [1], None)]


def test_ranks_killed_at_one_stroke_have_no_culprit():
    job = running()
    kill(job, *job.ranks, recorded=True)
    job.wait(6)
    assert job.verdicts == [("crash", "all_failed", [], None)]


@pytest.mark.parametrize(
    ("peers_fail", "goodbye_s"), [(True, 0), (True, 1), (False, 1), (False, 8)]
)
def test_a_killed_container_is_named_although_its_sidecar_says_goodbye(peers_fail, goodbye_s):
    job = running()
    job.stall(3)
    job.freeze(2, 3)
    job.wait(goodbye_s)
    job.goodbye("host-1")
    if peers_fail:
        job.end([0, 1], error="remote process exited")
        job.exit([0, 1], code=1)
        job.wait(2)
        job.goodbye("host-0")
    job.wait(7)
    assert (job.verdicts, job.status.state) == ([("crash", "killed", [2, 3], None)], "failed")
    assert job.status.incidents[0].hosts == ["node-1"]


def test_a_job_in_one_killed_container_has_failed():
    job = running(2)
    job.freeze(0, 1)
    job.wait(1)
    job.goodbye("host-0")
    job.wait(20)
    assert (job.verdicts, job.status.state) == ([("crash", "killed", [], None)], "failed")


def test_a_rank_that_obeys_a_cancellation_late_and_leaves_no_record_is_no_crash():
    job = running()
    job.exit(but=[0], code=None, signal=15)
    job.wait(30)
    job.freeze(0)
    job.wait(30)
    assert (job.status.state, job.changes) == ("stopped", [])


def test_cancelling_a_job_with_a_frozen_rank_leaves_it_a_hang():
    job = running()
    job.stall(1)
    job.freeze(1)
    job.wait(30)
    job.exit(but=[1], code=None, signal=15)
    job.wait(10)
    assert job.verdicts == [("hang", "unresponsive", [1], "stopped")]


def test_a_rank_that_fails_after_the_others_have_finished_has_an_incident():
    job = running()
    job.exit(but=[0])
    job.wait(3)
    job.exit([0], code=None, signal=11)
    job.wait(6)
    assert (job.verdicts, job.status.state) == ([("crash", "killed", [0], None)], "failed")


def test_an_ending_that_no_rule_explains_says_just_that():
    job = running()
    job.exit(but=[0])
    job.freeze(0)
    job.wait(30)
    assert (job.verdicts, job.status.state) == ([], "no_signal")
    job.wait(35)
    assert (job.verdicts, job.status.state) == ([("crash", "unexplained", [], None)], "failed")
    assert "do not show why: rank 0 died without an exit record" in job.status.summary


def test_a_cancelled_mismatch_resolves_once():
    job = running()
    job.stall(2)
    job.enter([2], size=8192)
    job.wait(3)
    job.exit(code=None, signal=15)
    job.wait(10)
    assert job.verdicts == [("mismatch", "size", [2], "stopped")]
    assert job.announced == ["open", "resolve"]


@pytest.mark.parametrize("launcher_answers", [False, True])
def test_a_rank_that_is_killed_while_it_waits_for_a_save_is_the_culprit(launcher_answers):
    job = running()
    job.stall(0)
    job.begin("phase", "checkpoint", [0])
    job.wait(20)
    kill(job, 2, recorded=True)
    job.wait(0.5)
    if launcher_answers:
        job.exit(but=[2], code=None, signal=15)
    job.wait(20)
    assert job.verdicts == [("crash", "killed", [2], None)]


def test_a_preemption_during_a_save_pages_nobody():
    job = running()
    job.stall(0)
    job.begin("phase", "checkpoint", [0])
    job.wait(20)
    job.exit([2, 3], code=None, signal=15)
    job.end([1], error="Connection reset by peer")
    job.exit([1], code=1)
    job.wait(0.5)
    job.exit([0], code=None, signal=15)
    job.wait(60)
    assert (job.status.state, job.changes) == ("stopped", [])


@pytest.mark.parametrize("answer_s", [3, 7, 30])
def test_a_lost_node_is_named_although_the_scheduler_stops_the_rest(answer_s):
    job = running()
    job.silent_hosts.add("host-1")
    job.wait(answer_s)
    job.exit([0, 1], code=None, signal=15)
    job.wait(20)
    assert (job.verdicts, job.status.state) == ([("crash", "killed", [2, 3], None)], "failed")


@pytest.mark.parametrize("goodbye", [False, True])
@pytest.mark.parametrize(
    ("ending", "verdicts", "state"),
    [
        ({"code": None, "signal": 15}, [], "stopped"),
        ({"code": None, "signal": 9}, [("crash", "killed", [1], None)], "failed"),
    ],
)
def test_a_producer_that_left_long_ago_explains_no_ending(goodbye, ending, verdicts, state):
    job = running()
    job.goodbye("host-1") if goodbye else job.silent_hosts.add("host-1")
    job.steps(50)
    job.exit([1], **ending)
    job.wait(0.5)
    job.exit([0], code=None, signal=15)
    job.wait(20)
    assert (job.verdicts, job.status.state) == (verdicts, state)


def test_an_early_exit_is_named_although_the_waiting_peers_get_sigterm():
    job = running()
    job.stall(1)
    job.exit([1])
    job.wait(0.5)
    job.exit(but=[1], code=None, signal=15)
    job.wait(10)
    assert job.verdicts == [("crash", "left", [1], None)]


def test_the_first_sigkill_is_named_by_its_own_host_s_clock():
    job = running()
    kill(job, 3, recorded=True)
    job.wait(0.5)
    kill(job, 0, 1, 2, recorded=True)
    job.wait(10)
    assert job.verdicts == [("crash", "killed", [3], None)]
