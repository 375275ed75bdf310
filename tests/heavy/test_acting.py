"""From trace files to a real API server, through `watch` and `worker` as processes."""

import asyncio
import time

import pytest

from lab.cluster import Cluster
from lab.playback import DATA, Playback
from lab.processes import wait_until
from lab.slack import FakeSlack
from rankwatch.cli.checks import actions as doctor
from rankwatch.units import SECOND
from tests.kubernetes.conftest import apiserver as apiserver
from tests.pipeline.test_hardware import Job, xid
from tests.support.acting import Site, conditions, pod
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


def test_an_xid_in_a_kernel_log_marks_its_node_and_no_other(site, tmp_path, kafka):
    nodes = innocent, faulty = site.machines(2)
    pods = [f"llama-worker-{number}" for number in range(2)]
    site.server.create(list(map(pod, pods, nodes)), site.space)
    before = [site.get("node", node) for node in nodes]
    settings = {key.removeprefix("RANKWATCH_").lower(): value for key, value in site.env.items()}
    settings |= {"act": "condition", "act_dry_run": False, "stall_min_s": 2}
    with Cluster(tmp_path, **settings, kafka=kafka.address, partitions=2) as cluster:
        cluster.start_workers(1)
        job = Job(tmp_path, "llama", time.time_ns() - 10 * SECOND, pods).run_until(time.time_ns())
        job.step(ends=False)
        for number, (node, name, code) in enumerate(zip(nodes, pods, (45, 79), strict=True)):
            traces, log = tmp_path / name, tmp_path / f"{node}.log"
            traces.mkdir()
            for path in job.paths[2 * number : 2 * number + 2]:
                path.rename(traces / path.name)
            log.write_text(xid(job.now, node, code))
            # The node's producer knows no namespace and no pod. The sidecar knows no GPU's fault.
            on_node = {"RANKWATCH_NODE": node, "RANKWATCH_KERNEL_LOG": log}
            cluster.start("tail", "--state-dir", tmp_path / node, env=on_node)
            place = {"RANKWATCH_POD": name, "RANKWATCH_NAMESPACE": site.space}
            cluster.start_tails([traces], env={"RANKWATCH_NODE": node, **place})
        wait_until(lambda: "condition done" in site.states(), 120, "the condition")
        (incident,) = (i for i in cluster.job().incidents if i.kind == "hang")
        assert (incident.domain, incident.culprits) == ("infrastructure", [3])
        assert (incident.hosts, incident.pods) == ([faulty], pods[1:])
        assert "Xid 79" in conditions(site.get("node", faulty))["RankwatchFault"]["message"]
        assert site.get("node", innocent) == before[0]
        site.undo("condition")
        assert site.get("node", faulty)["status"] == before[1]["status"]
        assert site.states() == ["condition undone"]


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
