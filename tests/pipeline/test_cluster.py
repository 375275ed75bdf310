"""Trace files to Slack, through four tailers, Kafka, two workers and Redis."""

import pytest
from kafka.partitioner import murmur2

from lab.cluster import Cluster
from lab.playback import DATA, Playback
from lab.processes import wait_until
from lab.slack import FakeSlack


@pytest.fixture
def slack():
    with FakeSlack() as server:
        yield server


@pytest.fixture
def playback(tmp_path):
    return Playback(DATA / "stuck-3d", tmp_path / "traces")


@pytest.fixture
def cluster(tmp_path, kafka, redis_server, prefix, slack, playback):
    services = {"kafka": kafka.address, "redis": redis_server.url, "prefix": prefix}
    # On a loaded machine a test can outlast the minute after which a hang escalates.
    with Cluster(
        tmp_path, **services, slack_webhook=slack.webhook_url, critical_after_s=600
    ) as cluster:
        cluster.start_tails(playback.folders)
        cluster.start_workers(2)
        yield cluster


def assert_rank_6_is_named_once(cluster, playback, slack):
    wait_until(lambda: slack.messages, 90, "the alert")
    wait_until(lambda: (job := cluster.job()) and job.incidents, what="the incident in Redis")
    (analyzed,) = cluster.output("analyze", *playback.folders)["jobs"]
    wait_until(lambda: cluster.job().spans >= analyzed["spans"], what="every span")
    (live,) = cluster.output("status")["jobs"]

    assert live["spans"] == analyzed["spans"] > 0
    assert live["state"] == "hung"
    found = [(each["kind"], each["culprits"], each["hosts"]) for each in live["incidents"]]
    assert found == [("hang", [6], ["node-3"])]
    living = [worker for worker in cluster.workers if worker.poll() is None]
    for worker in living:
        worker.terminate()
    assert [worker.wait(60) for worker in living] == [0] * len(living)
    (message,) = slack.messages
    assert "Rank 6 on node-3" in message.text


def test_a_hang_reaches_redis_and_slack(cluster, playback, slack):
    with playback:
        assert_rank_6_is_named_once(cluster, playback, slack)

    assert not list(cluster.cwd.iterdir())
    for worker in cluster.workers:
        assert all(" INFO " in line for line in worker.err.splitlines()), worker.err


def test_killing_the_worker_that_judges_the_job_loses_nothing(cluster, playback, slack):
    with playback:
        # About half of the spans: by then it has both saved and unsaved state.
        job = wait_until(
            lambda: (job := cluster.job()) and (job.step or 0) >= 30 and job, what="step 30"
        )
        partition = (murmur2(job.job.encode()) & 0x7FFFFFFF) % cluster.settings.partitions
        (victim,) = [w for w in cluster.workers if partition in cluster.partitions_of(w)[1]]
        victim.kill()
        victim.wait()

        assert_rank_6_is_named_once(cluster, playback, slack)
