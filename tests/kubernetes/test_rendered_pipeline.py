"""The chart's own commands and variables, run as local processes around a real training job."""

import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import orjson
import pytest

from lab.processes import ChildProcess, wait_until
from lab.slack import FakeSlack
from scripts.localservices.server import HOST, free_port
from tests.support import torch_jobs
from tests.support.kubernetes import find
from tests.support.pods import LABELLED, container, injecting, launch, pod

# The folder that holds `rankwatch`, as in the images.
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
TOKEN = "not-a-real-token"
SIGNING_SECRET = "not-a-real-signing-secret"
PATIENCE_S = 120
# Gives ranks their pod's host name. It lies on the image's own PYTHONPATH, which must survive.
SITECUSTOMIZE = """\
import os, socket
if "LOCAL_RANK" in os.environ:
    socket.gethostname = lambda: {name!r}
"""


class Release:
    """Does the kubelet's part for the objects that the API server holds."""

    def __init__(self, apiserver, namespace, folder, slack):
        self.namespace, self.slack = namespace, slack
        self.processes = []
        self._apiserver, self._folder = apiserver, folder
        self._objects = apiserver.get("deployments,configmaps", namespace)
        self._stored = {item["metadata"]["name"]: item.get("data") for item in self._objects}
        self._stored |= {"slack": {"webhook": slack.webhook_url}, "api": {"token": TOKEN}}
        self._stored["signer"] = {"secret": SIGNING_SECRET}
        made = subprocess.check_output(
            [sys.executable, "-m", "rankwatch", "key", namespace],
            env=os.environ | {"RANKWATCH_SIGNING_SECRET": SIGNING_SECRET},
        )
        secret = orjson.loads(made)
        assert apiserver.create(secret, namespace)["metadata"]["namespace"] == namespace
        self._stored[secret["metadata"]["name"]] = secret["stringData"]
        self._api = None

    def start(self):
        self._deploy("worker")
        self._api = self._deploy("api")

    def train(self, job, *flags):
        """Starts an Indexed Job of two pods, and returns each one's trainer and sidecar."""
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--node-rank=$(INDEX)"]
        launcher += [f"--master-addr={HOST}", f"--master-port={free_port()}"]
        pods = []
        for index in range(2):
            trainer = container(
                command=[str(torch_jobs.python()), *launcher],
                args=[str(torch_jobs.EXAMPLE), "--steps=100000", *flags],
                env=[{"name": "INDEX", "value": str(index)}],
            )
            labels = LABELLED | {"batch.kubernetes.io/job-name": job}
            sent = pod(trainer, name=f"{job}-{index}-x7k2p", labels=labels, nodeName=f"gpu-{index}")
            admitted = self._apiserver.create(sent, self.namespace)
            installer, sidecar = admitted["spec"]["initContainers"]
            assert self._run(admitted, installer).wait(PATIENCE_S) == 0
            tailing = self._run(admitted, sidecar)
            pods.append((self._run_trainer(admitted), tailing))
        return pods

    def job(self, name):
        """As the API gives it; empty until it is known."""
        with suppress(OSError):
            jobs = orjson.loads(self._get(f"{self._api}/api/v1/jobs"))["jobs"]
            return next((job for job in jobs if job["job"] == f"{self.namespace}/{name}"), {})
        return {}

    def messages(self, name):
        return [sent.text for sent in self.slack.messages if f"/{name}" in sent.text]

    def _deploy(self, component):
        """Returns its address, once each of its probes passes."""
        template = find(self._objects, "Deployment", f"rankwatch-{component}")["spec"]["template"]
        [main] = template["spec"]["containers"]
        [port] = main["ports"]
        address = f"{HOST}:{free_port()}"
        [listen] = [v for v in main["env"] if v.get("value") == f"0.0.0.0:{port['containerPort']}"]
        listen["value"] = address
        template["metadata"]["name"] = component
        self._run(template, main)

        def passes(probe):
            assert probe["httpGet"]["port"] == port["name"]
            with suppress(OSError):
                return self._get(f"http://{address}{probe['httpGet']['path']}", {}) is not None

        probes = [main[key] for key in ("startupProbe", "livenessProbe", "readinessProbe")]
        wait_until(lambda: all(map(passes, probes)), PATIENCE_S, f"the probes of the {component}")
        return f"http://{address}"

    def _run_trainer(self, pod):
        name = pod["metadata"]["name"]
        code = self._folder / name / "code"
        code.mkdir()
        (code / "sitecustomize.py").write_text(SITECUSTOMIZE.format(name=name))
        return self._run(
            pod, pod["spec"]["containers"][0], **torch_jobs.QUIET | {"PYTHONPATH": code}
        )

    def _run(self, pod, container, **of_image):
        folder = self._folder / pod["metadata"]["name"]
        words, env = launch(pod, container, folder, self._stored)
        folder.mkdir(exist_ok=True)
        env = {"PATH": PATH, **of_image, **env}
        self.processes.append(ChildProcess(words, folder / container["name"], env, folder))
        return self.processes[-1]

    @staticmethod
    def _get(url, headers=None):
        headers = {"Authorization": f"Bearer {TOKEN}"} if headers is None else headers
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as reply:
            return reply.read()


@pytest.fixture
def release(apiserver, kafka, redis_server, prefix, tmp_path):
    values = {
        "prefix": prefix,
        "settings": {"partitions": 2},
        "kafka": {"bootstrap": kafka.address},
        "redis": {"url": redis_server.url},
        "slack": {"existingSecret": "slack"},
        "api": {"existingSecret": "api"},
        "signing": {"enabled": True, "existingSecret": "signer"},
    }
    with injecting(apiserver, values) as namespace, FakeSlack() as slack:
        release = Release(apiserver, namespace, tmp_path, slack)
        try:
            release.start()
            yield release
        finally:
            # torchrun gives its ranks sessions of their own, and ends them only if it is asked to.
            for process in release.processes:
                process.terminate()
            for process in release.processes:
                with suppress(Exception):
                    process.wait(40)
                process.reap()
                print(f"$ {' '.join(process.args)}\n{process.err[-3000:]}")


def delete(trainer, sidecar):
    """The kubelet stops a pod's sidecars once its containers have ended."""
    trainer.send_signal(signal.SIGTERM)
    trainer.wait(PATIENCE_S)
    assert sidecar.stop() == 0


def test_a_deleted_job_pages_nobody_and_a_hang_names_node_and_pod(release):
    def wait_for(name, condition, what):
        wait_until(lambda: condition(release.job(name)), PATIENCE_S, what)
        return release.job(name)

    first, second = release.train("deleted")
    wait_for("deleted", lambda job: job.get("state") == "running", "the job to run")
    delete(*first)
    # Over gloo the other rank fails at once, and its pod is told to stop only after that.
    wait_until(lambda: second[0].poll() is not None, PATIENCE_S, "the other trainer to fail")
    delete(*second)
    wait_for("deleted", lambda job: job["state"] == "stopped", "the job to count as stopped")

    # This takes longer than any alert is held back, so a late one for the first job would show.
    release.train("stuck", "--stuck-rank=1", "--stuck-at=15")
    wait_for("stuck", lambda job: job.get("state") == "hung", "the hang")
    [alert, *_] = wait_until(lambda: release.messages("stuck"), PATIENCE_S, "the alert")
    assert "gpu-1" in alert
    assert "stuck-1-x7k2p" in alert
    assert f"{release.namespace}/stuck" in alert
    [hang] = release.job("stuck")["incidents"]
    assert (hang["kind"], hang["culprits"], hang["hosts"]) == ("hang", [1], ["gpu-1"])

    assert release.messages("deleted") == []
    deleted = release.job("deleted")
    assert (deleted["state"], deleted["ranks_seen"]) == ("stopped", 2)
    assert not [incident for incident in deleted["incidents"] if incident["culprits"]]
