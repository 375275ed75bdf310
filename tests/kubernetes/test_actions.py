"""Actions on a real API server, with the token of the chart's service account."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import orjson
import pytest

from rankwatch.cli import config
from rankwatch.cli.checks import actions as doctor
from rankwatch.errors import RankwatchError, SettingsError
from rankwatch.sinks.actions.kinds import configured_actuators, guest_actuators
from tests.support.acting import ACCESS, ALL, TAINT, conditions, pod
from tests.support.acting import brisk as brisk
from tests.support.acting import entitled as entitled
from tests.support.acting import site as site
from tests.support.kubernetes import CHART, find, render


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
