"""Training pods: writing them, injecting them, and running their containers as local processes."""

import re
from contextlib import contextmanager

import orjson
from click.testing import CliRunner

from lab.processes import wait_until
from rankwatch.cli.commands import inject
from tests.support.kubernetes import documents

LABELLED = {"rankwatch.io/inject": "true"}
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_KEYED_FIELD = re.compile(r"metadata\.(\w+)\['(.+)'\]")


def container(name="trainer", **fields):
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    locked |= fields.pop("securityContext", {})
    return {"name": name, "image": "llama:1", "securityContext": locked, **fields}


def pod(*containers, name="llama-0", labels=LABELLED, annotations=None, **spec):
    """One that passes the restricted profile."""
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "spec": {
            "automountServiceAccountToken": False,
            "containers": list(containers) or [container()],
            "securityContext": security | spec.pop("securityContext", {}),
            **spec,
        },
    }


def run_inject(manifest, *flags):
    """Click's result for a manifest, given as text, bytes or an object."""
    text = manifest if isinstance(manifest, str | bytes) else orjson.dumps(manifest)
    flags = flags if "--kafka" in flags else ("--kafka", "kafka:9092", *flags)
    return CliRunner().invoke(inject.command, flags, input=text, catch_exceptions=False)


def injected(manifest, *flags):
    [result] = documents(run_inject(manifest, *flags).stdout)
    return result


def init_names(spec):
    return [item["name"] for item in spec.get("initContainers", [])]


@contextmanager
def injecting(apiserver, values):
    """Installs the chart with injection, and gives its namespace once the policy is in force."""
    namespace = apiserver.namespace()

    def injects():
        return "initContainers" in apiserver.create(pod(), namespace, dry_run=True)["spec"]

    apiserver.install(namespace, {"injection": {"enabled": True}, **values})
    try:
        wait_until(injects, 30, "the policy to take effect")
        yield namespace
    finally:
        apiserver.uninstall(namespace)
        wait_until(lambda: not injects(), 30, "the policy to end")


def expand(text, env):
    """As the kubelet does: a reference to an unknown variable stays as it is."""
    return _REFERENCE.sub(lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def environment(pod, container, stored=None):
    """The variables that the kubelet sets. `stored` has each ConfigMap's and Secret's data."""
    env = {}
    for source in container.get("envFrom", []):
        [reference] = source.values()
        env |= stored[reference["name"]]
    for item in container.get("env", []):
        if "valueFrom" not in item:
            env[item["name"]] = expand(item.get("value", ""), env)
        elif field := item["valueFrom"].get("fieldRef"):
            env[item["name"]] = _field(pod, field["fieldPath"])
        else:
            [reference] = item["valueFrom"].values()
            data = (stored or {}).get(reference["name"], {})
            if reference["key"] in data or not reference.get("optional"):
                env[item["name"]] = data[reference["key"]]
    return env


def launch(pod, container, volumes, stored=None):
    """A container's command and variables, with each mount moved to a folder under `volumes`."""
    env = environment(pod, container, stored)
    words = [expand(word, env) for word in container["command"] + container.get("args", [])]
    # The folder of temporary files stays, since the paths of a test lie in it.
    mounts = [mount for mount in container["volumeMounts"] if mount["mountPath"] != "/tmp"]
    folders = {mount["mountPath"]: volumes / mount["name"] for mount in mounts}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)

    def moved(text):
        return re.sub(r"(?<![\w/.-])/[\w-]+", lambda top: str(folders.get(top[0], top[0])), text)

    return [moved(word) for word in words], {name: moved(value) for name, value in env.items()}


def _field(pod, path):
    if keyed := _KEYED_FIELD.fullmatch(path):
        return pod["metadata"].get(keyed[1], {}).get(keyed[2], "")
    part, key = path.split(".")
    return pod[part].get(key, "")
