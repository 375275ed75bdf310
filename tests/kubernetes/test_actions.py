"""Actions on a real API server, with the token of the chart's service account."""

import asyncio
import os
import signal
import subprocess
import sys
import time
import uuid

import orjson
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from rankwatch.cli import config
from rankwatch.cli.checks import actions as doctor
from rankwatch.cli.main import cli
from rankwatch.errors import RankwatchError, SettingsError
from rankwatch.sinks.actions import engine
from rankwatch.sinks.actions.kinds import configured_actuators, guest_actuators
from rankwatch.sinks.redis import outbox
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.store import RedisStore
from tests.sinks.samples import change, until
from tests.support.kubernetes import CHART, find, render

ALL = dict.fromkeys(["event", "condition", "cordon", "evict"], True)
ACCESS = {"ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"}
TAINT = {"key": "example.com/theirs", "effect": "NoSchedule"}
CONDITIONS = [{"type": "Ready", "status": "True"}, {"type": "GpuMemWatch", "status": "False"}]


class Site:
    """A training namespace, and what the chart gives a worker."""

    def __init__(self, server, folder, **actions):
        self.server, self.space = server, server.namespace(profile="privileged")
        objects = render({"actions": actions}, namespace=self.space)
        self.access = {"apiVersion": "v1", "kind": "List"}
        self.access["items"] = [o for o in objects if o["kind"] in ACCESS]
        server.kubectl("create", "-f", "-", stdin=self.access)
        pod = find(objects, "Deployment", "rankwatch-worker")["spec"]["template"]["spec"]
        server.create(manifest("Pod", "worker", spec=pod), self.space, dry_run=True)
        login = orjson.loads(server.kubeconfig.read_bytes())
        token = server.kubectl("create", "token", pod["serviceAccountName"], "-n", self.space)
        login["users"][0]["user"] = {"token": token.strip()}
        (folder / "kubeconfig").write_bytes(orjson.dumps(login))
        given = pod["containers"][0]["env"]
        self.env = {e["name"]: e["value"] for e in given if e["name"].startswith("RANKWATCH_ACT")}
        self.env["RANKWATCH_ACT_KUBECONFIG"] = str(folder / "kubeconfig")
        asyncio.run(until(self.has_rights))

    async def has_rights(self):
        return {finding.status for finding in await doctor.look(self.settings())} == {"ok"}

    def close(self):
        self.server.kubectl("delete", "--wait=false", "-f", "-", stdin=self.access)

    def settings(self, **overrides):
        return replace(config.resolve({}, self.env, None), **overrides)

    def machines(self, count=1, **spec):
        """Nodes, each with a pod of its name."""
        names = [f"n-{uuid.uuid4().hex[:8]}" for _ in range(count)]
        parts = {"spec": {"taints": [TAINT], **spec}, "status": {"conditions": CONDITIONS}}
        nodes = [manifest("Node", name, **parts) for name in names]
        self.server.create([*nodes, *(pod(name) for name in names)], self.space)
        return names

    def get(self, kind, name):
        return orjson.loads(self.server.kubectl("get", kind, name, "-n", self.space, "-o", "json"))

    def everything(self):
        return self.server.get("nodes,pods,events", self.space)

    def fault(self, name, **fields):
        usual = {"id": uuid.uuid4().hex, "job": name, "hosts": [name], "pods": [name]}
        usual |= {"namespace": self.space, "severity": "critical", "domain": "infrastructure"}
        return change(**usual | {"started_ns": time.time_ns()} | fields)

    def handle(self, *changes, **overrides):
        async def main():
            settings = self.settings(**overrides)
            async with connect(settings) as client:
                await (await RedisStore(client, settings).claim("detect", 0)).save(b"", 0, changes)
                running = engine.Engine(client, settings, configured_actuators(settings))
                task = asyncio.create_task(running.run())
                await running.settle()
                task.cancel()
                await asyncio.wait([task])

        asyncio.run(main())

    def command(self, *arguments):
        result = CliRunner().invoke(cli, arguments, env=self.env, catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    def actions(self):
        return orjson.loads(self.command("actions", "--json", "--limit", "1000"))["actions"]

    def states(self):
        return sorted(f"{action['kind']} {action['state']}" for action in self.actions())

    def undo(self, kind):
        [name] = [action["id"] for action in self.actions() if action["kind"] == kind]
        return self.command("actions", "undo", name)


def manifest(kind, name, **parts):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **parts}


def pod(name):
    made = manifest("Pod", name, spec={"nodeName": name})
    made["spec"]["containers"] = [{"name": "train", "image": "train"}]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "1", "controller": True}
    made["metadata"]["ownerReferences"] = [owner]
    return made


def conditions(node):
    return {each["type"]: each for each in node["status"]["conditions"]}


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(outbox, "RENEW_S", 0.02)
    monkeypatch.setattr(engine, "SETTLE_S", 120)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="module")
def entitled(apiserver, tmp_path_factory):
    site = Site(apiserver, tmp_path_factory.mktemp("login"), **ALL)
    yield site
    site.close()


@pytest.fixture
def site(entitled, redis_server, prefix):
    entitled.env |= {"RANKWATCH_REDIS": redis_server.url, "RANKWATCH_PREFIX": prefix}
    return entitled


def test_a_faulty_node_is_marked_and_restored_without_harm_to_the_rest(site):
    [name] = site.machines()
    before = site.get("node", name)
    site.handle(site.fault(name))
    assert site.states() == ["condition done", "cordon done", "event done", "evict done"]
    node = site.get("node", name)
    marked = conditions(node)
    ours = marked.pop("RankwatchFault")
    assert (ours["status"], ours["reason"]) == ("True", "TrainingHang")
    assert marked == conditions(before)
    assert node["spec"] == before["spec"] | {"unschedulable": True}
    assert TAINT in node["spec"]["taints"]
    assert "deletionTimestamp" in site.get("pod", name)["metadata"]
    assert "never entered" in site.server.kubectl("describe", "pod", name, "-n", site.space)

    assert site.undo("condition").startswith(f"Undone: condition {name}")
    site.undo("cordon")
    site.handle(site.fault(name, id=site.actions()[0]["incident"], revision=2))
    node = site.get("node", name)
    assert (node["spec"], node["status"]) == (before["spec"], before["status"])
    assert "annotations" not in node["metadata"]


def test_what_is_forged_harmless_or_a_dry_run_changes_nothing(site):
    name, victim = site.machines(2)
    before = site.everything()
    site.handle(
        site.fault(name, hosts=[victim]),
        site.fault(name, hosts=[f"{name}/../{victim}"]),
        site.fault(victim, namespace="default"),
        site.fault(victim, pods=[f"{victim}?x"]),
        site.fault(victim, namespace=f"default/../{site.space}"),
        site.fault(victim, pods=[]),
        site.fault(name, started_ns=time.time_ns() - 3600 * 10**9),  # The pod is a replacement.
        site.fault(name, kind="pause", severity="info"),
    )
    assert {action["state"] for action in site.actions()} == {"refused"}
    count = len(site.actions())
    site.handle(site.fault(name, domain="workload"), act="condition,cordon,evict")
    site.handle(site.fault(name), act_namespaces="elsewhere")
    assert len(site.actions()) == count
    site.handle(site.fault(name), act_dry_run=True)
    assert [action["state"] for action in site.actions()].count("dry_run") == 4
    assert site.everything() == before


def test_the_cordon_of_another_stays(site):
    [theirs], [name] = site.machines(unschedulable=True), site.machines()
    site.handle(site.fault(name), act="cordon")
    site.server.kubectl("uncordon", name)
    site.server.kubectl("cordon", name)
    with pytest.raises(RankwatchError, match="somebody else has cordoned"):
        site.undo("cordon")
    site.handle(site.fault(theirs), act="cordon")
    with pytest.raises(RankwatchError, match="changed nothing"):
        site.command("actions", "undo", site.actions()[0]["id"])
    assert all(site.get("node", each)["spec"]["unschedulable"] for each in (theirs, name))


def test_fifty_faulty_nodes_at_once_trip_the_breaker(site):
    names = site.machines(50)
    site.handle(*map(site.fault, names), act="condition,cordon,evict")
    objects = [o for o in site.everything() if o["metadata"]["name"] in names]
    nodes = [o for o in objects if o["kind"] == "Node"]
    marked = {
        node["metadata"]["name"]
        for node in nodes
        if "RankwatchFault" in conditions(node) or node["spec"].get("unschedulable")
    }
    assert len(marked) == 5
    assert {
        o["metadata"]["name"] for o in objects if "deletionTimestamp" in o["metadata"]
    } <= marked
    assert site.states().count("breaker done") == 1
    assert "The breaker has tripped: more than 5 nodes" in site.command("actions")
    assert asyncio.run(doctor.look(site.settings()))[-1].check == "actions.breaker"

    assert site.command("actions", "reset").startswith("Reset the breaker.")
    name = min(set(names) - marked)
    site.handle(site.fault(name), act="cordon")
    assert site.get("node", name)["spec"]["unschedulable"]


def test_a_worker_killed_in_mid_action_repeats_nothing(site):
    def die_after(kind, act):
        command = [sys.executable, "-m", "tests.support.acting_worker", kind]
        env = os.environ | site.env | {"RANKWATCH_ACT": act}
        done = subprocess.run(command, env=env, cwd=CHART.parents[1], timeout=120)
        assert done.returncode == -signal.SIGKILL

    [name] = site.machines()
    site.handle(site.fault(name), act=())  # Only queues it.
    die_after("cordon", "cordon,evict")
    assert site.states() == ["cordon begun"]
    cordoned = site.get("node", name)
    assert cordoned["spec"]["unschedulable"]

    die_after("evict", "cordon,evict")
    assert site.states() == ["cordon done", "evict begun"]
    site.server.kubectl("delete", "pod", name, "-n", site.space, "--force")
    replacement = site.server.create(pod(name), site.space)

    site.handle(act="cordon,evict")
    assert site.states() == ["cordon done", "evict done"]
    assert site.get("node", name) == cordoned
    assert site.get("pod", name)["metadata"] == replacement["metadata"]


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


def test_a_dry_run_may_only_read():
    role = find(
        render({"actions": ALL | {"dryRun": True}}), "ClusterRole", "rankwatch:rankwatch:actions"
    )
    assert [rule["verbs"] for rule in role["rules"]] == [["get"], ["get"]]


def test_by_default_nothing_changes_and_the_chart_grants_no_right(site):
    objects = render()
    assert not ACCESS & {o["kind"] for o in objects}
    text = orjson.dumps(objects).decode()
    assert "serviceAccount" not in text
    assert "RANKWATCH_ACT" not in text
    [name] = site.machines()
    before = site.everything()
    site.handle(site.fault(name), act=config.resolve({}, {}, None).act)
    assert (site.everything(), site.actions()) == (before, [])


def test_it_needs_a_login_and_watch_needs_a_redis(site):
    with pytest.raises(SettingsError, match="cannot log in to Kubernetes"):
        configured_actuators(site.settings(act_kubeconfig=None))
    with pytest.raises(SettingsError, match="neither limited nor undone"):
        guest_actuators(site.settings(redis=None))
    assert len(guest_actuators(site.settings(redis=None, act_dry_run=True))) == 4
