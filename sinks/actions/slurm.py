"""Drains a faulty node, and requeues a job, where Slurm confirms what the traces say."""

import os
import re
from collections.abc import Sequence

from rankwatch.incidents import Action, Incident
from rankwatch.security import RefusedError
from rankwatch.settings import Settings
from rankwatch.sinks.actions import slurm_client as slurm
from rankwatch.sinks.actions.actuator import Actuator, Scope, Target
from rankwatch.units import SECOND

OWN_JOB = "_RANKWATCH_SLURM_JOB"
"""`run --watch` puts its Slurm job's id here: it judges no other job, whatever that is called."""


def actuators(settings: Settings) -> list[Actuator]:
    known: list[Actuator] = [Drain(), Requeue()]
    return [actuator for actuator in known if actuator.kind in settings.action_kinds]


class Drain:
    kind = "drain"
    scope: Scope = "node"

    async def targets(self, incident: Incident) -> Sequence[Target]:
        hosts = list(dict.fromkeys([fault.host for fault in incident.hardware] or incident.hosts))
        if not hosts:
            return []
        job = await _job_of(incident)
        if isinstance(job, str):
            return [Target(host, job) for host in hosts]
        nodes = await slurm.nodes()
        its_nodes = [nodes[name] for name in job.nodes if name in nodes]
        return list(dict.fromkeys(_node_of(host, its_nodes, job) for host in hosts))

    async def act(self, action: Action, incident: Incident) -> None:
        node = (await slurm.nodes()).get(action.target)
        if node is None:
            raise RefusedError("Slurm no longer knows the node")
        if not node.reason:
            codes = "".join(f", {code}" for code in _codes(incident, node))
            reason = f"{_mark(action)} {incident.kind} in job {incident.job}{codes}"
            await slurm.drain(node.name, reason)
        elif not node.reason.startswith(_mark(action)):
            raise RefusedError(_taken(node))

    async def undo(self, action: Action) -> str | None:
        node = (await slurm.nodes()).get(action.target)
        if node is None:
            return "Slurm no longer knows the node"
        if not node.reason:
            return None
        if not node.reason.startswith(_mark(action)):
            return f"the node is now out of service for another reason: {node.reason}"
        await slurm.resume(node)
        return None


class Requeue:
    kind = "requeue"
    scope: Scope = "restart"

    async def targets(self, incident: Incident) -> Sequence[Target]:
        job = await _job_of(incident)
        if isinstance(job, str):
            return [Target(incident.job, job)]
        running = job.state == "RUNNING"
        return [Target(job.id, None if running else f"the job is {job.state.lower()} in Slurm")]

    async def act(self, action: Action, incident: Incident) -> None:
        job = await slurm.job(action.target)
        if job is None:
            raise RefusedError("Slurm no longer knows the job")
        # Otherwise an earlier call has requeued it, or it has ended.
        if job.state == "RUNNING" and _ran_during(job, incident):
            await slurm.requeue(job.id)

    async def undo(self, action: Action) -> str | None:
        return "a requeue cannot be taken back"


async def _job_of(incident: Incident) -> slurm.Job | str:
    """The run of a Slurm job in which the incident happened, or why there is none."""
    own = os.environ.get(OWN_JOB)
    named = re.fullmatch(r"(.*)-([0-9]{1,10})", incident.job, re.DOTALL)
    number = own or (named and named[2])
    if not number:
        return "the job's name does not end in the id of a Slurm job"
    job = await slurm.job(number)
    if job is None or not (own or (named and named[1] == job.name)):
        return f"Slurm knows no job {number} of this name"
    if not _ran_during(job, incident):
        return f"Slurm's job {number} is not in the run that had the incident"
    return job


def _ran_during(job: slurm.Job, incident: Incident) -> bool:
    """A requeued job keeps its id, and gets a new start time."""
    started_s = job.started_s if job.nodes else None
    return started_s is not None and started_s * SECOND <= incident.detected_ns


def _node_of(host: str, nodes: list[slurm.Node], job: slurm.Job) -> Target:
    """The name that goes to Slurm is always Slurm's own."""
    found = [node for node in nodes if node.name == host]
    found = found or [node for node in nodes if _is_host_of(host, node)]
    if len(found) != 1 or not slurm.is_node_name(found[0].name):
        return Target(host, f"Slurm does not confirm that job {job.id} ran on this node")
    return Target(found[0].name, _taken(found[0]) if found[0].reason else None)


def _is_host_of(host: str, node: slurm.Node) -> bool:
    return node.host in (host, host.partition(".")[0])


def _codes(incident: Incident, node: slurm.Node) -> list[str]:
    here = (f for f in incident.hardware if f.host == node.name or _is_host_of(f.host, node))
    return list(dict.fromkeys(fault.code for fault in here))


def _taken(node: slurm.Node) -> str:
    return f"the node is out of service already: {node.reason}"


def _mark(action: Action) -> str:
    return f"rankwatch {action.id}:"
