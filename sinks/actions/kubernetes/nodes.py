"""Marks on nodes. Each carries its action's ID, by which it is known again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from rankwatch.incidents import Action, Incident
from rankwatch.sinks.actions.actuator import Scope, Target
from rankwatch.sinks.actions.kubernetes.base import KubernetesActuator, message, reason, timestamp
from rankwatch.sinks.actions.kubernetes.cluster import MANAGER, Object, Right, path

CONDITION = "RankwatchFault"
CORDONED_BY = "rankwatch.io/cordoned-by"

_GONE = "the cluster has no such node"


class _Mark(KubernetesActuator, ABC):
    scope: Scope = "node"
    reads = (Right("get", "pods"), Right("get", "nodes"))

    async def targets(self, incident: Incident) -> Sequence[Target]:
        blamed = await self._blamed(incident)
        confirmed = {each.pod["spec"]["nodeName"] for each in blamed if each.pod}
        doubt = next((f"{b.name}: {b.doubt}" for b in blamed if b.doubt), None)
        unconfirmed = "no blamed pod is known to have run there" + (f" ({doubt})" if doubt else "")
        return [
            await self._target(host) if host in confirmed else Target(host, unconfirmed)
            for host in (incident.hosts if self._covers(incident) else [])
        ]

    async def act(self, action: Action, incident: Incident) -> str | None:
        node = await self._node(action)
        if node is None:
            return _GONE
        if self._is_ours(node, action):
            return None
        if not (obstacle := self._obstacle(node)):
            await self._set(node, action, incident)
        return obstacle

    async def undo(self, action: Action) -> str | None:
        node = await self._node(action)
        if node is None:
            return None
        if self._is_ours(node, action):
            return await self._clear(node, action)
        return "the node's present mark is not this action's" if self._obstacle(node) else None

    async def _target(self, host: str) -> Target:
        node = await self._cluster.get(path("nodes", host))
        if node is None:
            return Target(host, _GONE)
        return Target(host, self._obstacle(node), node["metadata"]["uid"])

    async def _node(self, action: Action) -> Object | None:
        """None if it is gone, or another has taken its name."""
        node = await self._cluster.get(path("nodes", action.target))
        return node if node and node["metadata"]["uid"] == action.ref else None

    @abstractmethod
    def _is_ours(self, node: Object, action: Action) -> bool: ...

    @abstractmethod
    def _obstacle(self, node: Object) -> str | None:
        """Says so if the node has such a mark."""

    @abstractmethod
    async def _set(self, node: Object, action: Action, incident: Incident) -> None: ...

    @abstractmethod
    async def _clear(self, node: Object, action: Action) -> str | None: ...


class Condition(_Mark):
    kind = "condition"
    writes = Right("patch", "nodes/status")

    def _is_ours(self, node: Object, action: Action) -> bool:
        return str(_condition(node).get("message")).endswith(_signature(action))

    def _obstacle(self, node: Object) -> str | None:
        return "it has the condition already" if _condition(node).get("status") == "True" else None

    async def _set(self, node: Object, action: Action, incident: Incident) -> None:
        fields = {
            "status": "True",
            "reason": reason(incident),
            "message": f"{message(incident)} {_signature(action)}",
            "lastHeartbeatTime": timestamp(action.at_ns),
            "lastTransitionTime": timestamp(action.at_ns),
        }
        await self._write(node, action, fields)

    async def _clear(self, node: Object, action: Action) -> str | None:
        await self._write(node, action, {"$patch": "delete"})
        return None

    async def _write(self, node: Object, action: Action, fields: Object) -> None:
        body = {"status": {"conditions": [{"type": CONDITION, **fields}]}}
        await self._cluster.patch(path("nodes", action.target, "status"), node, body)


class Cordon(_Mark):
    kind = "cordon"
    writes = Right("patch", "nodes")

    def _is_ours(self, node: Object, action: Action) -> bool:
        return bool(node["metadata"].get("annotations", {}).get(CORDONED_BY) == action.id)

    def _obstacle(self, node: Object) -> str | None:
        return "it is cordoned already" if node["spec"].get("unschedulable") else None

    async def _set(self, node: Object, action: Action, incident: Incident) -> None:
        body = {
            "metadata": {"annotations": {CORDONED_BY: action.id}},
            "spec": {"unschedulable": True},
        }
        await self._cluster.patch(path("nodes", action.target), node, body)

    async def _clear(self, node: Object, action: Action) -> str | None:
        # The annotation outlives `kubectl uncordon`, so it does not tell whose cordon this is.
        if self._obstacle(node) and _cordoners(node) != {MANAGER}:
            return "somebody else has cordoned the node since"
        body = {"metadata": {"annotations": {CORDONED_BY: None}}, "spec": {"unschedulable": None}}
        await self._cluster.patch(path("nodes", action.target), node, body)
        return None


def _condition(node: Object) -> Object:
    conditions = node.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == CONDITION), {})


def _signature(action: Action) -> str:
    return f"[rankwatch action {action.id}]"


def _cordoners(node: Object) -> set[str]:
    return {
        entry.get("manager", "")
        for entry in node["metadata"].get("managedFields", [])
        if "f:unschedulable" in entry.get("fieldsV1", {}).get("f:spec", {})
    }
