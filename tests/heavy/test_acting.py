"""From trace files to a real API server, through `watch` and `worker` as processes."""

import asyncio

import pytest

from lab.cluster import Cluster
from lab.playback import DATA, Playback
from lab.processes import wait_until
from lab.slack import FakeSlack
from rankwatch.cli.checks import actions as doctor
from tests.kubernetes.conftest import apiserver as apiserver
from tests.support.acting import Site, pod
from tests.support.acting import brisk as brisk
from tests.support.acting import entitled as entitled
from tests.support.acting import site as site


@pytest.mark.parametrize("command", ["watch", "worker"])
def test_a_hung_job_is_evicted_and_its_thread_is_told(site, tmp_path, request, command):
    [node], name = site.machines(), "node-3"  # The culprit's host in the traces is its pod.
    site.server.kubectl("delete", "pod", name, "-n", site.space, "--force", "--ignore-not-found")
    site.server.create(pod(name, node), site.space)
    settings = {key.removeprefix("RANKWATCH_").lower(): value for key, value in site.env.items()}
    settings |= {"act_dry_run": False, "critical_after_s": 8}
    if command == "worker":
        settings |= {"kafka": request.getfixturevalue("kafka").address, "partitions": 1}
    place = {"RANKWATCH_NODE": node, "RANKWATCH_POD": name, "RANKWATCH_NAMESPACE": site.space}
    playback = Playback(DATA / "stuck-3d", tmp_path / "traces")
    with FakeSlack() as slack, Cluster(tmp_path, **settings, **slack.bot_settings) as cluster:
        if command == "worker":
            cluster.start_workers(1)
            cluster.start_tails([tmp_path / "traces"], env=place)
        else:
            cluster.start("watch", tmp_path / "traces", env=place)
        playback.start()
        try:
            wait_until(lambda: any("Done: evict" in m.text for m in slack.messages), 120, "Slack")
        finally:
            playback.stop()
        assert site.states() == ["event done", "evict done"]
        assert "deletionTimestamp" in site.get("pod", name)["metadata"]
        assert {m.thread_ts for m in slack.messages[1:]} == {slack.messages[0].ts}
        (incident,) = (i for i in cluster.job().incidents if i.kind == "hang")
        assert [action.kind for action in incident.actions] == ["event", "evict"]


def test_the_right_to_set_a_condition_allows_nothing_else(apiserver, tmp_path, site):
    narrow = Site(apiserver, tmp_path, condition=True, namespaces=[site.space])
    try:
        findings = asyncio.run(doctor.look(narrow.settings(act="event,cordon,evict")))
        assert [finding.detail for finding in findings] == [
            f"may not create events in {site.space}",
            "may not patch nodes",
            f"may not create pods/eviction in {site.space}",
        ]
        [name] = site.machines()
        login = narrow.settings().act_kubeconfig
        site.handle(site.fault(name), act="condition,cordon,evict", act_kubeconfig=login)
        assert site.states() == ["condition done", "cordon failed", "evict refused"]
    finally:
        narrow.close()
