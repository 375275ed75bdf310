"""Which job a producer's files belong to, and where it runs."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

from rankwatch.batches import Origin
from rankwatch.hardware import same_host
from rankwatch.limits import MAX_NAME_CHARS
from rankwatch.producers.capture.runtime.identity import job_name
from rankwatch.settings import Settings

DEFAULT_JOB = "default"

_UNEXPANDED = re.compile(r"\$\(.*\)")
_RANDOM = r"[bcdfghjklmnpqrstvwxz2456789]{5}"  # What Kubernetes appends to a generated name.
_ROLE = r"(?:master|worker|launcher|chief|trainer|node|task|default\d+)"
_RAY_GROUP = r"(?:[a-z0-9]+-group|[a-z0-9]*group|[cg]pu|(?:[cg]pu-)?workers?)"
_POD_NAMES = (
    # KubeRay. Nothing marks where the cluster's name ends and the worker group's begins, so this
    # knows a RayJob's cluster by its random suffix, and otherwise the usual names of groups.
    re.compile(rf"(.+)-head(?:-{_RANDOM})?"),
    re.compile(rf"(.+-{_RANDOM})-.+-worker-{_RANDOM}"),
    re.compile(rf"(.+?)-(?:{_RAY_GROUP}-worker|worker-{_RAY_GROUP})-{_RANDOM}"),
    re.compile(rf"(.+)-{_ROLE}-\d+"),  # PyTorchJob, Volcano, MPIJob's workers
    re.compile(rf"(.+)-[a-z][a-z0-9]*-\d+-\d+-{_RANDOM}"),  # JobSet, Trainer
    re.compile(rf"(.+)-(?:\d+|launcher)-{_RANDOM}"),  # Indexed Job, MPIJob's launcher
    re.compile(r"(.+)-0-[1-9]\d*"),  # The workers of a LeaderWorkerSet's first leader, NAME-0
    re.compile(rf"(.+)-(?:\d+|{_RANDOM})"),  # StatefulSet, Job
)


@dataclass(frozen=True, slots=True)
class Identity:
    origin: Origin = field(default_factory=Origin)
    fixed_job: str | None = None
    """The job's full name, whatever the traces say."""
    slurm_job: str | None = None
    node_from_slurm: bool = False
    """Nobody gave the node's name, so nobody said that the traces come from this node."""
    one_for_many_nodes: bool = False
    """Its Slurm job has nodes on which no producer was started with it."""
    all_files_are_local: bool = False
    """The path of each file names its pod, on this node."""

    @property
    def host(self) -> str:
        """Stands in where a trace names no host."""
        return self.origin.pod or socket.gethostname()

    @property
    def elsewhere(self) -> Origin:
        """The origin of a process that runs on another host: no node, and no pod."""
        return Origin(namespace=self.origin.namespace)

    def is_here(self, host: str) -> bool:
        """Whether `host` is a name of the producer's own machine or pod."""
        names = (socket.gethostname(), self.origin.node, self.origin.pod)
        return any(name and same_host(host, name) for name in names)

    def job(self, traced: str | None = None, neighbours: str | None = None) -> str:
        """The job of a trace that names `traced`, among traces that all name `neighbours`."""
        pod = self.origin.pod
        name = traced or self.slurm_job or neighbours or (job_of_pod(pod) if pod else DEFAULT_JOB)
        return self.fixed_job or _qualified(name, self.origin)


def identity_of(settings: Settings, environ: Mapping[str, str]) -> Identity:
    in_slurm = bool(environ.get("SLURM_JOB_ID"))
    node = _given(settings.node) or (environ.get("SLURMD_NODENAME") if in_slurm else None)
    origin = Origin(node or None, _given(settings.pod), _given(settings.namespace))
    labels = map(_given, (settings.job_labels or "").split(","))
    # A pod that is in no LeaderWorkerSet has "-" for the set's name and its group's index.
    label = next((label for label in labels if label and label != "-"), None)
    fixed_job = settings.job or (_qualified(label, origin) if label else None)
    if not in_slurm:
        return Identity(origin, fixed_job)
    from_slurm = not _given(settings.node)
    # srun starts a producer on each node of its step. A batch script runs on one node only.
    covered = environ.get("SLURM_STEP_NUM_NODES", "1")
    alone = from_slurm and environ.get("SLURM_JOB_NUM_NODES", covered) != covered
    return Identity(origin, fixed_job, job_name(environ), from_slurm, alone)


def job_of_pod(pod: str) -> str:
    """The job's name, by the rules with which launchers name their pods."""
    return next((match[1] for rule in _POD_NAMES if (match := rule.fullmatch(pod))), pod)


def _given(value: str | None) -> str | None:
    """Kubernetes leaves `$(NAME)` as it is where no such variable exists."""
    value = (value or "").strip()
    return None if not value or _UNEXPANDED.fullmatch(value) else value


def _qualified(name: str, origin: Origin) -> str:
    prefix = f"{origin.namespace}/" if origin.namespace else ""
    return (prefix + name.removeprefix(prefix))[:MAX_NAME_CHARS]
