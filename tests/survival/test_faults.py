"""Each part fails in turn, on one pipeline. The audit covers the jobs of all earlier faults too."""

import os
from functools import partial

import pytest

from lab.chaos import faults
from lab.chaos.rig import PATIENCE_S, Audit, Rig
from lab.processes import wait_until


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RANKWATCH_")]:
            patch.delenv(name)  # The fixture that does this for each test comes too late.
        with Rig(tmp_path_factory.mktemp("survival")) as rig:
            rig.start_services()
            yield rig


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    for process in [*shared_rig.cluster.workers, *shared_rig.tailers]:
        print(f"{process.stderr_path}\n{process.err[-3000:]}")


def test_after_a_start_without_any_service_a_worker_is_killed(rig):
    rig.run(faults.kill_worker)

    assert rig.audit() == Audit()


def test_a_worker_joins_and_another_leaves_while_slack_is_down(rig):
    rig.run(faults.join_and_leave, faults.slack_down)

    assert rig.audit() == Audit()


def test_a_worker_is_frozen_past_its_timeout_and_resumed(rig):
    rig.run(faults.freeze_worker)

    assert rig.audit() == Audit()


def test_a_rolling_restart_keeps_the_incident_and_its_thread(rig):
    trial = rig.run(faults.rolling_restart)

    assert rig.audit() == Audit()
    (incident,) = rig.status(trial.doomed).incidents
    (message,) = rig.announcements(trial.doomed)
    (reply,) = wait_until(
        lambda: [reply for reply in rig.slack.messages if reply.thread_ts == message.ts],
        PATIENCE_S,
        "a reply in the hang's thread",
    )
    assert incident.id in str(message.earlier[0])
    assert incident.outcome == "recovered"
    assert "recovered" in reply.text.lower()


def test_kafka_is_down(rig):
    before = rig.counter("kafka_errors")
    # Starting the broker takes as long again.
    rig.run(partial(faults.kafka_down, seconds=rig.outage_s / 2))

    assert rig.audit() == Audit()
    wait_until(lambda: rig.counter("kafka_errors") > before, PATIENCE_S, "the outage's count")


def test_redis_is_restarted_and_a_worker_starts_without_it(rig):
    rig.run(partial(faults.start_without, "redis"))

    assert rig.audit() == Audit()


def test_a_tailer_is_killed_amid_bad_messages_bad_data_and_a_flood(rig):
    trial = rig.run(faults.kill_tailer, faults.bad_messages, faults.bad_data, faults.flood)

    assert rig.audit() == Audit()
    skipped = sorted(rig.status(job).skipped_lines for job in trial.jobs)
    assert skipped == [0, 0, 0, 2 * len(faults.BAD_LINES)]
    sent = 3 * 2 * rig.cluster.settings.partitions
    wait_until(lambda: rig.counter("set_aside") >= sent, PATIENCE_S, "the messages' count")
    assert rig.counter("set_aside") == sent


def test_redis_is_wiped(rig):
    rig.run(faults.wipe_redis)

    assert rig.audit() == Audit()


def test_the_job_that_streamed_through_it_all_is_whole(rig):
    rig.finish([rig.steady])

    assert rig.audit() == Audit()
    assert rig.status(rig.steady).lost_records == 0


def test_a_wipe_that_takes_the_workers_too_is_reported_as_a_gap(rig):
    """It comes last, since it spoils the audit of the jobs before it."""
    hung = [job for job in rig.jobs.all if job.has_hung and not job.finished]
    # One is left hanging. All of them, announced anew, would be gathered in a digest.
    rig.finish([rig.steady, *hung[:-1]])

    trial = rig.run(faults.wipe_redis_and_kill_workers)

    wait_until(
        lambda: all(len(rig.announcements(job)) == 2 for job in hung[-1:]),
        PATIENCE_S,
        "the earlier hang to be found again",
    )
    audit = rig.audit()
    assert (audit.false_alarms, audit.unplanned_exits, audit.spans_repeated) == ([], [], 0)
    assert trial.doomed.name not in audit.hangs_missed + audit.hangs_repeated
    assert rig.status(trial.healthy).lost_records > 0
    status = rig.cluster.start("status", trial.healthy.name)
    assert status.wait(PATIENCE_S) == 0
    assert "never arrived" in status.out
