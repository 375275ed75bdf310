"""A real API server, on which rankwatch has only the rights that the chart gives it."""

import asyncio
import time
import uuid

import orjson
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from rankwatch.cli import config
from rankwatch.cli.checks import actions as doctor
from rankwatch.cli.main import cli
from rankwatch.sinks.actions import engine
from rankwatch.sinks.actions.kinds import configured_actuators
from rankwatch.sinks.redis import outbox
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.store import RedisStore
from tests.sinks.samples import change, until
from tests.support.kubernetes import find, render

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


def pod(name, node=None):
    made = manifest("Pod", name, spec={"nodeName": node or name})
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
