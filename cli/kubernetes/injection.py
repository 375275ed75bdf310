"""What a pod gains with the sidecar. The chart's admission policy makes the same changes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rankwatch.errors import InputError

Node = dict[str, Any]

NAME = "rankwatch"
LABEL = "rankwatch.io/inject"
SIGNING_SECRET = "rankwatch-signing"
"""In each training namespace, where signing is on. `rankwatch key` makes it."""
CONTAINER = "rankwatch.io/container"
PYTHONPATH = "rankwatch.io/pythonpath"
NCCL_LOG = "rankwatch.io/nccl-log"

_ROOT = "/rankwatch"
_CAPTURE = f"{_ROOT}/capture"
_TRACES = f"{_ROOT}/traces"
_DEFAULT_UID = 65532
# Sixteen ranks then fill half of the volume.
_SHARES_OF_VOLUME = 32
_GPU = re.compile(r"/(gpu|mig-)")
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)([numkMGTPE]|[KMGTPE]i)?")
_UNITS = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate([*"num", None, *"kMGTPE"], -3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}
_INSTALL = f"mkdir -p -m 1777 {_TRACES}; timeout 60 rankwatch run --install {_CAPTURE}; exit 0"
_EXTEND_PATH = f'export PYTHONPATH="{_CAPTURE}${{PYTHONPATH:+:$PYTHONPATH}}"; exec "$@"'
_POD_FIELDS = {
    "RANKWATCH_NODE": "spec.nodeName",
    "RANKWATCH_POD": "metadata.name",
    "RANKWATCH_NAMESPACE": "metadata.namespace",
    "RANKWATCH_RAS": "metadata.annotations['rankwatch.io/ras']",
}
# The first that is set wins. A JobSet's pods also carry the name of one of its Jobs.
_JOB_FIELDS = {
    "JOB_BY_ANNOTATION": "metadata.annotations['rankwatch.io/job']",
    "JOB_BY_LABEL": "metadata.labels['rankwatch.io/job']",
    "JOB_OF_KUBEFLOW": "metadata.labels['training.kubeflow.org/job-name']",
    "JOB_OF_JOBSET": "metadata.labels['jobset.sigs.k8s.io/jobset-name']",
    "JOB_OF_VOLCANO": "metadata.labels['volcano.sh/job-name']",
    "JOB_OF_RAY": "metadata.labels['ray.io/cluster']",
    "JOB_OF_BATCH": "metadata.labels['batch.kubernetes.io/job-name']",
}
# Each group of a LeaderWorkerSet is a job of its own, and is named as its leader pod is.
_GROUP_FIELDS = {
    "SET_OF_LWS": "metadata.labels['leaderworkerset.sigs.k8s.io/name']",
    "GROUP_OF_LWS": "metadata.labels['leaderworkerset.sigs.k8s.io/group-index']",
}
_JOB_LABELS = ",".join([*(f"$({name})" for name in _JOB_FIELDS), "$(SET_OF_LWS)-$(GROUP_OF_LWS)"])
# The variable, its key in the Secret, and the setting that calls for it.
_SECRET_KEYS = (
    ("RANKWATCH_KAFKA_USERNAME", "username", "RANKWATCH_KAFKA_SASL"),
    ("RANKWATCH_KAFKA_PASSWORD", "password", "RANKWATCH_KAFKA_SASL"),
    ("RANKWATCH_KAFKA_CA", "ca.crt", "RANKWATCH_KAFKA_TLS"),
)
_NCCL_VARIABLES = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,COLL,DESTROY",
    "NCCL_DEBUG_FILE": f"{_TRACES}/nccl.%h.%p.log",
    "NCCL_DEBUG_TIMESTAMP_LEVELS": "ALL",
    "NCCL_DEBUG_TIMESTAMP_FORMAT": "[%s.%6f] ",
}


@dataclass(frozen=True, kw_only=True)
class Sidecar:
    image: str
    pull_policy: str
    cpu: str
    memory: str
    volume_size: str
    volume_bytes: int
    secret: str | None
    settings: Mapping[str, str]
    """The `RANKWATCH_*` variables that say where to publish."""


def is_injected(spec: Node) -> bool:
    """Also true where the sidecar's names or folder are taken, and the pod would be invalid."""
    containers = _items(spec, "initContainers") + _items(spec, "containers")
    names = {item.get("name") for item in containers + _items(spec, "volumes")}
    paths = {mount.get("mountPath") for c in containers for mount in _items(c, "volumeMounts")}
    return bool(names & {NAME, f"{NAME}-install"}) or _ROOT in paths


def has_room(spec: Node, sidecar: Sidecar) -> bool:
    """Kubernetes refuses a pod whose containers request more than its own `resources` do."""
    own = mapping(spec, "resources")
    for resource, added in (("cpu", sidecar.cpu), ("memory", sidecar.memory)):
        budget = _request(spec, resource)
        if budget is None and not mapping(own, "limits"):
            continue
        containers = _items(spec, "initContainers") + _items(spec, "containers")
        used = [amount(found) for c in containers if (found := _request(c, resource)) is not None]
        # A pod with limits that states no request is given exactly that of its containers.
        if used and resource not in mapping(own, "requests"):
            return False
        if budget is not None and sum(used) + amount(added) > amount(budget):
            return False
    return True


def amount(quantity: object) -> Decimal:
    """In cores or bytes."""
    if not (found := _QUANTITY.fullmatch(str(quantity))):
        raise InputError(
            f"{quantity!r} in `resources` is not a quantity: give one such as 2 or 8Gi"
        )
    return Decimal(found[1]) * _UNITS[found[2]]


def inject(spec: Node, annotations: Node, sidecar: Sidecar, for_ray: bool = False) -> list[str]:
    """Changes a pod's spec in place, and returns warnings. `for_ray` marks KubeRay's templates."""
    trainer = _trainer(spec, annotations)
    # As the trainer's user, the sidecar can read its files whatever their mode.
    uid = _user(trainer) or _user(spec) or _DEFAULT_UID
    warnings = _hand_over_capture(trainer, annotations, for_ray)
    _set(trainer, "RANKWATCH_TRACE_DIR", _TRACES)
    if _position(trainer, "RANKWATCH_TRACE_MAX_MB") is None:
        megabytes = max(1, sidecar.volume_bytes // 2**20 // _SHARES_OF_VOLUME)
        _set(trainer, "RANKWATCH_TRACE_MAX_MB", str(megabytes))
    if annotations.get(NCCL_LOG) == "true":
        for name, value in _NCCL_VARIABLES.items():
            _set(trainer, name, value)
    _keep_pod_requests(spec)
    _append(trainer, "volumeMounts", _mount())
    _append(spec, "initContainers", _installer(sidecar, uid))
    _append(spec, "initContainers", _tailer(sidecar, uid))
    # On disk, passing the limit would evict the pod. In memory, it only makes a write fail.
    volume = {"medium": "Memory", "sizeLimit": sidecar.volume_size}
    _append(spec, "volumes", {"name": NAME, "emptyDir": volume})
    return warnings


def _request(holder: Node, resource: str) -> Any:
    resources = mapping(holder, "resources")
    return {**mapping(resources, "limits"), **mapping(resources, "requests")}.get(resource)


def _keep_pod_requests(spec: Node) -> None:
    """Unstated, they would shrink from the pod's limits to the requests of the sidecar."""
    own = mapping(spec, "resources")
    for resource in ("cpu", "memory"):
        if resource in mapping(own, "limits") and resource not in mapping(own, "requests"):
            own["requests"] = {**mapping(own, "requests"), resource: own["limits"][resource]}


def _trainer(spec: Node, annotations: Node) -> Node:
    containers: list[Node] = _items(spec, "containers")
    if CONTAINER not in annotations:
        return next(filter(_has_gpu, containers), containers[0])
    for container in containers:
        if container.get("name") == annotations[CONTAINER]:
            return container
    names = ", ".join(str(container.get("name")) for container in containers)
    raise InputError(f"{CONTAINER} is {annotations[CONTAINER]!r}: name one of {names}")


def _has_gpu(container: Node) -> bool:
    return any(_GPU.search(str(key)) for key in mapping(mapping(container, "resources"), "limits"))


def _user(holder: Node) -> Any:
    return mapping(holder, "securityContext").get("runAsUser")


def _hand_over_capture(trainer: Node, annotations: Node, for_ray: bool) -> list[str]:
    """Puts the capture first on PYTHONPATH, and keeps what was there."""
    at = _position(trainer, "PYTHONPATH")
    if at is not None and (source := trainer["env"][at].get("valueFrom")):
        trainer["env"][at] = {"name": "PYTHONPATH", "value": _before("$(ORIGINAL_PYTHONPATH)")}
        trainer["env"].insert(at, {"name": "ORIGINAL_PYTHONPATH", "valueFrom": source})
    elif at is not None:
        _set(trainer, "PYTHONPATH", _before(trainer["env"][at].get("value")))
    elif PYTHONPATH in annotations:
        _set(trainer, "PYTHONPATH", _before(annotations[PYTHONPATH]))
    elif obstacle := _obstacle_to_shell(trainer, for_ray):
        _set(trainer, "PYTHONPATH", _before("$(PYTHONPATH)" if trainer.get("envFrom") else ""))
        return [
            f"container {trainer.get('name')} has {obstacle}, so a PYTHONPATH that its image sets "
            f"is replaced: repeat that path in the annotation {PYTHONPATH}"
        ]
    else:
        # Only a process inside the container can see what the image sets.
        trainer["command"] = ["/bin/sh", "-c", _EXTEND_PATH, NAME, *trainer["command"]]
    return []


def _obstacle_to_shell(trainer: Node, for_ray: bool) -> str | None:
    if not _items(trainer, "command", object):
        return "no command"
    if for_ray:  # It joins the command's words with spaces, which would break up the shell's.
        return "a command that KubeRay rewrites"
    for item in _items(trainer, "env"):
        if not _SHELL_NAME.fullmatch(name := str(item.get("name"))):
            return f"the variable {name!r}, which a shell may drop"
    return None


def _before(path: object) -> str:
    # An empty entry would put the working folder on the path.
    return f"{_CAPTURE}:{path}" if path else _CAPTURE


def _installer(sidecar: Sidecar, uid: int) -> Node:
    """Ends before the trainer starts, which a sidecar cannot promise without a probe."""
    command = ["/bin/sh", "-c", _INSTALL]
    return {"name": f"{NAME}-install", "command": command, **_common(sidecar, uid)}


def _tailer(sidecar: Sidecar, uid: int) -> Node:
    env: list[Node] = [{"name": name, "value": value} for name, value in sidecar.settings.items()]
    for name, path in (_POD_FIELDS | _JOB_FIELDS | _GROUP_FIELDS).items():
        env.append({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
    env.append({"name": "RANKWATCH_JOB_LABELS", "value": _JOB_LABELS})
    signing = {"name": SIGNING_SECRET, "key": "key", "optional": True}
    env.append({"name": "RANKWATCH_SIGNING_KEY", "valueFrom": {"secretKeyRef": signing}})
    for name, key, setting in _SECRET_KEYS:
        if sidecar.secret and setting in sidecar.settings:
            reference = {"name": sidecar.secret, "key": key, "optional": True}
            env.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
    return {
        "name": NAME,
        "restartPolicy": "Always",
        "command": ["rankwatch"],
        "args": ["tail", _TRACES, "--state-dir", f"{_ROOT}/state", "--sidecar"],
        "env": env,
        **_common(sidecar, uid),
    }


def _common(sidecar: Sidecar, uid: int) -> Node:
    return {
        "image": sidecar.image,
        "imagePullPolicy": sidecar.pull_policy,
        "resources": {
            bound: {"cpu": sidecar.cpu, "memory": sidecar.memory}
            for bound in ("requests", "limits")
        },
        "securityContext": {
            "runAsUser": uid,
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [_mount()],
    }


def _mount() -> Node:
    return {"name": NAME, "mountPath": _ROOT}


def _position(container: Node, name: str) -> int | None:
    """Of repeated variables, the last counts."""
    found = [at for at, item in enumerate(_items(container, "env")) if item.get("name") == name]
    return found[-1] if found else None


def _set(container: Node, name: str, value: str) -> None:
    at = _position(container, name)
    if at is None:
        _append(container, "env", {"name": name, "value": value})
    else:
        if "valueFrom" in container["env"][at]:
            del container["env"][at]["valueFrom"]
        container["env"][at]["value"] = value


def _append(node: Node, key: str, item: Node) -> None:
    if _items(node, key):
        node[key].append(item)
    else:
        node[key] = [item]


def _items(node: Node, key: str, kind: type = dict) -> list[Any]:
    items = node.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        raise InputError(f"`{key}` is not a list{' of objects' * (kind is dict)}: correct it")
    return list(items)


def mapping(node: Node, key: str) -> Node:
    value = node.get(key) or {}
    if not isinstance(value, dict):
        raise InputError(f"`{key}` is not an object: correct it")
    return value
