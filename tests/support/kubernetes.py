"""A real kube-apiserver and etcd on loopback, with kubectl and helm pointed at them.

It has no kubelet and no controllers: objects are validated, admitted and stored, and nothing runs.
"""

import os
import secrets
import subprocess
import tempfile
import time
import uuid
from functools import cache
from pathlib import Path

import orjson
from ruamel.yaml import YAML

from scripts import fetch
from scripts.localservices.server import HOST, START_TIMEOUT_S, Server, ServiceError, free_port

VERSION = "1.34.3"
PACKAGES = (
    f"kubernetes-server={VERSION} kubernetes-client={VERSION} kubernetes-helm=4.2.0 etcd=3.4.16"
)
CHART = Path(__file__).resolve().parents[2] / "helm" / "rankwatch"
PRODUCTION = CHART / "values-production.yaml"


class Refused(AssertionError):
    """kubectl or helm failed. The message is what it printed."""


@cache
def tool(name):
    """Never the one on PATH: the server's flags hold for this version only."""
    folder = fetch.cached(
        f"kubernetes-{VERSION}", lambda prefix: fetch.conda_create("kubernetes", PACKAGES, prefix)
    )
    return str(folder / "bin" / name)


def documents(text):
    return [document for document in YAML(typ="safe", pure=True).load_all(text) if document]


def find(objects, kind, name):
    [found] = [o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, name)]
    return found


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """Helm's output. It reaches no cluster but that of `kubeconfig`; `values` is a dict."""
    given = [] if values is None else ["--values", "-"]
    return _run("helm", [*arguments, *given], kubeconfig, values)


def render(values=None, *arguments, release="rankwatch", namespace="rankwatch"):
    """The chart's objects, without a server. `arguments` go to `helm template`."""
    where = ["--namespace", namespace, "--kube-version", VERSION]
    return documents(helm("template", release, CHART, *where, *arguments, values=values))


def _run(name, arguments, kubeconfig, document=None):
    # A bare environment, so that the developer's cluster, proxy and plugins play no part.
    with tempfile.TemporaryDirectory(prefix="rankwatch-home-") as home:
        done = subprocess.run(
            [tool(name), "--kubeconfig", kubeconfig, *arguments],
            env={"HOME": home, "PATH": os.defpath},
            input=document if isinstance(document, str) else orjson.dumps(document).decode(),
            capture_output=True,
            text=True,
            timeout=START_TIMEOUT_S,
        )
    if done.returncode:
        raise Refused(f"{name} {arguments[0]}: {done.stderr}{done.stdout}")
    return done.stdout


class Etcd(Server):
    name = "etcd"
    ready_line = "ready to serve client requests"

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def _prepare(self):
        peer = f"http://{HOST}:{free_port()}"
        return [
            tool("etcd"),
            "--data-dir=data",
            "--unsafe-no-fsync",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]


class ApiServer(Server):
    """With MutatingAdmissionPolicy on. A policy takes effect a moment after it is created."""

    name = "kube-apiserver"
    ready_line = "Serving securely on"

    def __init__(self):
        super().__init__()
        self.kubeconfig = self.folder / "kubeconfig"
        self._etcd = Etcd(self.folder / "etcd")

    def kubectl(self, *arguments, stdin=None):
        """Its output. `stdin` is text, or an object to send as JSON."""
        return _run("kubectl", arguments, self.kubeconfig, stdin)

    def helm(self, *arguments, values=None):
        return helm(*arguments, values=values, kubeconfig=self.kubeconfig)

    def namespace(self, name=None, *, profile="restricted"):
        """Creates a namespace that enforces a Pod Security profile, and returns its name."""
        name = name or f"test-{uuid.uuid4().hex[:8]}"
        labels = {"pod-security.kubernetes.io/enforce": profile}
        space = {"kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        # A cluster's controller manager would add this, and no pod is admitted without it.
        account = {"kind": "ServiceAccount", "metadata": {"name": "default"}}
        self.create([{"apiVersion": "v1", **part} for part in (space, account)], name)
        return name

    def create(self, manifest, namespace, *, dry_run=False):
        """An object, or a list of them, as the server admitted it."""
        many = isinstance(manifest, list)
        sent = {"apiVersion": "v1", "kind": "List", "items": manifest} if many else manifest
        flags = ["-n", namespace, "-o", "yaml", f"--dry-run={'server' if dry_run else 'none'}"]
        admitted = documents(self.kubectl("create", "-f", "-", *flags, stdin=sent))
        return admitted if many else admitted[0]

    def get(self, kinds, namespace):
        """Every object of `kinds`, such as "deployments,services"."""
        return orjson.loads(self.kubectl("get", kinds, "-n", namespace, "-o", "json"))["items"]

    def install(self, namespace, values=None, *arguments, release="rankwatch"):
        """Installs or upgrades the chart, and returns what helm printed."""
        command = ["upgrade", "--install", release, CHART, "--namespace", namespace]
        return self.helm(*command, *arguments, values=values)

    def uninstall(self, namespace, release="rankwatch"):
        self.helm("uninstall", release, "--namespace", namespace)

    def kill(self):
        super().kill()
        self._etcd.kill()

    def _prepare(self):
        self._etcd.start()
        self._write_credentials()
        return [
            tool("kube-apiserver"),
            f"--etcd-servers={self._etcd.url}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={self.port}",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--allow-privileged=true",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ]

    def _write_credentials(self):
        key = ["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", "accounts.key"]
        subprocess.run([fetch.program("openssl"), *key], cwd=self.folder, check=True)
        token = secrets.token_hex(16)
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {
            "server": f"https://{HOST}:{self.port}",
            "certificate-authority": str(self.folder / "certs" / "apiserver.crt"),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_bytes(orjson.dumps(config))

    def _await_ready(self, log_offset):
        super()._await_ready(log_offset)
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            self.check()
            try:
                self.kubectl("get", "--raw", "/readyz")
                return
            except Refused:
                time.sleep(0.2)
        raise ServiceError(f"{self.name} did not become ready; see {self.log_path}")
