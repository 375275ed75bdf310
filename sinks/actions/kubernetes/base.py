"""What all Kubernetes actions share: they ask the cluster whether the traces tell the truth."""

from datetime import datetime, timezone
from typing import NamedTuple

from rankwatch.incidents import Incident
from rankwatch.settings import Settings
from rankwatch.sinks.actions.kubernetes.cluster import Cluster, Object, Right, is_name, path
from rankwatch.sinks.actions.rules import is_dry
from rankwatch.text import printable
from rankwatch.units import SECOND

MAX_PODS = 128

_TIME = "%Y-%m-%dT%H:%M:%SZ"
_MESSAGE_CHARS = 800


class Blamed(NamedTuple):
    name: str
    """`NAMESPACE/POD`."""
    pod: Object
    """Empty if the cluster does not confirm it."""
    doubt: str | None = None


class KubernetesActuator:
    """Implements `Checkable`."""

    reads: tuple[Right, ...] = (Right("get", "pods"),)
    writes: Right

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster = cluster
        self._namespaces = settings.action_namespaces
        self._rights = self.reads if is_dry(settings) else (*self.reads, self.writes)

    async def check(self) -> str | None:
        missing = []
        for right in self._rights:
            is_wide = right.resource.startswith("nodes") or not self._namespaces
            for namespace in [""] if is_wide else self._namespaces:
                if not await self._cluster.allows(right, namespace):
                    missing.append(f"{right} in {namespace}" if namespace else str(right))
        if not missing:
            return None
        return f"may not {', '.join(missing)}: turn the action on in the chart's `actions`"

    def _covers(self, incident: Incident) -> bool:
        return bool(incident.namespace) and (
            not self._namespaces or incident.namespace in self._namespaces
        )

    async def _blamed(self, incident: Incident) -> list[Blamed]:
        pods = incident.pods[:MAX_PODS] if self._covers(incident) else []
        return [await self._confirm(incident, pod) for pod in pods]

    async def _confirm(self, incident: Incident, name: str) -> Blamed:
        namespace = incident.namespace or ""
        full = f"{namespace}/{name}"
        if not (is_name(namespace) and is_name(name)):
            return Blamed(full, {}, "that is no name of a pod")
        pod = await self._cluster.get(path("namespaces", namespace, "pods", name))
        if pod is None:
            return Blamed(full, {}, "the cluster has no such pod")
        created = datetime.strptime(pod["metadata"]["creationTimestamp"], _TIME)
        if created.replace(tzinfo=timezone.utc).timestamp() > incident.started_ns / SECOND:
            return Blamed(full, {}, "the pod is newer than the fault")
        if pod["spec"].get("nodeName") not in incident.hosts:
            return Blamed(full, {}, "the pod is not on a node that the traces name")
        return Blamed(full, pod)


def timestamp(ns: int) -> str:
    return datetime.fromtimestamp(ns // SECOND, timezone.utc).strftime(_TIME)


def message(incident: Incident) -> str:
    return printable(f"Job {incident.job}: {incident.summary}")[:_MESSAGE_CHARS]


def reason(incident: Incident) -> str:
    """Such as `TrainingHang`."""
    return f"Training{incident.kind.title().replace('_', '')}"
