"""Actions on the blamed pods. A pod's UID tells it from its replacement."""

from collections.abc import Sequence
from contextlib import suppress

from rankwatch.incidents import Action, Incident
from rankwatch.lifecycle import Domain
from rankwatch.sinks.actions.actuator import Scope, Target
from rankwatch.sinks.actions.kubernetes.base import (
    Blamed,
    KubernetesActuator,
    message,
    reason,
    timestamp,
)
from rankwatch.sinks.actions.kubernetes.cluster import MANAGER, ConflictError, Object, Right, path


class Event(KubernetesActuator):
    kind = "event"
    scope: Scope = "note"
    writes = Right("create", "events")

    async def targets(self, incident: Incident) -> Sequence[Target]:
        return [_target(blamed) for blamed in await self._blamed(incident)]

    async def act(self, action: Action, incident: Incident) -> str | None:
        namespace, _, name = action.target.partition("/")
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name}
        event = {
            "metadata": {"name": f"rankwatch.{action.id}"},
            "involvedObject": pod | {"uid": action.ref},
            "type": "Warning",
            "reason": reason(incident),
            "message": message(incident),
            "source": {"component": MANAGER},
            "firstTimestamp": timestamp(action.at_ns),
            "lastTimestamp": timestamp(action.at_ns),
            "count": 1,
        }
        with suppress(ConflictError):  # An earlier try has made it.
            if not await self._cluster.create(path("namespaces", namespace, "events"), event):
                return "the namespace is gone"
        return None

    async def undo(self, action: Action) -> str | None:
        return "an Event changes nothing, and expires by itself"


class Evict(KubernetesActuator):
    kind = "evict"
    scope: Scope = "restart"
    writes = Right("create", "pods/eviction")

    async def targets(self, incident: Incident) -> Sequence[Target]:
        if incident.domain == Domain.WORKLOAD:  # Its owner needs the pod's logs.
            return []
        return [
            _target(blamed, _why_keep(blamed.pod) if blamed.pod else None)
            for blamed in await self._blamed(incident)
        ]

    async def act(self, action: Action, incident: Incident) -> None:
        namespace, _, name = action.target.partition("/")
        where = path("namespaces", namespace, "pods", name)
        pod = await self._cluster.get(where)
        if not pod or pod["metadata"]["uid"] != action.ref or _is_leaving(pod):
            return
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": {"preconditions": {"uid": action.ref}},
        }
        await self._cluster.create(f"{where}/eviction", eviction)

    async def undo(self, action: Action) -> str | None:
        return "an evicted pod cannot be brought back; its controller makes a new one"


def _target(blamed: Blamed, refusal: str | None = None) -> Target:
    uid = blamed.pod["metadata"]["uid"] if blamed.pod else ""
    return Target(blamed.name, blamed.doubt or refusal, uid)


def _is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _why_keep(pod: Object) -> str | None:
    if not any(owner.get("controller") for owner in pod["metadata"].get("ownerReferences", [])):
        return "no controller would replace it"
    if _is_leaving(pod) or pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        return "it has ended already"
    return None
