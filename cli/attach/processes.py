"""Finds the ranks that run on this host, and sorts them into jobs. It only reads /proc."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rankwatch.errors import InputError
from rankwatch.limits import MAX_WORLD

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "MASTER_ADDR",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)
_BACKEND_THREADS = ("pt_gloo_runloop", "gloo_tcp_loop", "pt_nccl_watchd")
"""Only a process that has joined a group has one. A loader's workers have none."""
_FRAMEWORKS = re.compile(r"/(?:libtorch|libnccl|librccl|jaxlib/)")
_GPU_LIBRARIES = re.compile(r"/(?:libnccl|librccl|libcuda\.so)")


class Process:
    """What cannot be read, as of another user's process or one that has ended, is empty."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        status = self._status("status")
        self.parent = int(status.get("PPid", 0))
        self.inner_pid = int(status.get("NSpid", str(pid)).split()[-1])
        """As it knows itself, in its container."""
        self.is_alive = status.get("State", "Z")[0] not in "ZX"

    @cached_property
    def environment(self) -> dict[str, str]:
        pairs = (item.partition("=") for item in self._read("environ").split("\0"))
        return {name: value for name, _, value in pairs if name}

    @cached_property
    def stated_rank(self) -> tuple[int, int | None] | None:
        """Its rank and the job's size, as its launcher set them."""
        for rank_name, size_name in _RANK_VARIABLES:
            rank, size = (self.environment.get(name, "") for name in (rank_name, size_name))
            if rank.isdecimal() and len(rank) < 8 and int(rank) < MAX_WORLD:
                sane = size.isdecimal() and len(size) < 8 and int(rank) < int(size) <= MAX_WORLD
                return int(rank), int(size) if sane else None
        return None

    @cached_property
    def has_joined(self) -> bool:
        names = (self._read(f"task/{task}/comm") for task in self._list("task"))
        return any(name.startswith(_BACKEND_THREADS) for name in names)

    @cached_property
    def has_framework(self) -> bool:
        return bool(_FRAMEWORKS.search(self._read("maps")))

    @cached_property
    def may_have_ras(self) -> bool:
        return bool(_GPU_LIBRARIES.search(self._read("maps")))

    @property
    def has_ended(self) -> bool:
        return not Process(self.pid).is_alive

    @property
    def is_stopped(self) -> bool:
        return self._status("status").get("State", "").startswith("T")

    @property
    def wakeups(self) -> int:
        """How often its main thread has gone to sleep. One that is blocked adds none."""
        return int(self._status(f"task/{self.pid}/status").get("voluntary_ctxt_switches", 0))

    def _status(self, name: str) -> dict[str, str]:
        lines = (line.partition(":") for line in self._read(name).splitlines())
        return {key: value.strip() for key, _, value in lines}

    def _read(self, name: str) -> str:
        try:
            return Path(f"/proc/{self.pid}/{name}").read_text(errors="replace")
        except OSError:
            return ""

    def _list(self, name: str) -> list[str]:
        try:
            return os.listdir(f"/proc/{self.pid}/{name}")
        except OSError:
            return []


@dataclass(slots=True)
class LocalJob:
    name: str
    processes: list[Process] = field(default_factory=list)

    @property
    def numbers(self) -> dict[int, int]:
        """Ranks by process id. Empty unless each process states one of its own."""
        stated = {p.pid: p.stated_rank[0] for p in self.processes if p.stated_rank}
        return stated if len(set(stated.values())) == len(self.processes) else {}

    @property
    def world(self) -> int | None:
        stated = self.processes[0].stated_rank if self.numbers else None
        return stated[1] if stated else None


def list_processes(roots: Collection[int]) -> dict[int, Process]:
    """Those below `roots`, or all of this host if none is given."""
    if not os.path.isdir("/proc/self"):
        raise InputError("attach needs Linux, to find the ranks in /proc")
    found = (Process(int(name)) for name in os.listdir("/proc") if name.isdecimal())
    everyone = {p.pid: p for p in found if p.is_alive and p.pid != os.getpid()}
    for root in set(roots).difference(everyone):
        raise InputError(f"there is no process {root}: give the launcher's id, or a rank's")
    return {
        pid: process
        for pid, process in everyone.items()
        if not roots or any(each.pid in roots for each in _lineage(process, everyone))
    }


def find_jobs(processes: dict[int, Process]) -> list[LocalJob]:
    ranks = {pid: process for pid, process in processes.items() if process.has_joined}
    # Other frameworks, and ranks that have yet to join, are known by their launcher's variables.
    stated = {pid: p for pid, p in processes.items() if p.stated_rank and p.has_framework}
    launchers = {
        ancestor.pid
        for process in (ranks | stated).values()
        for ancestor in _lineage(process, processes)
        if ancestor is not process
        and (process.has_joined or ancestor.stated_rank != process.stated_rank)
    }
    for pid, process in stated.items():
        above = (each for each in _lineage(process, processes) if each is not process)
        is_helper = any(each.pid in stated and each.pid not in launchers for each in above)
        is_helper |= process.parent in ranks and ranks[process.parent].has_joined
        if pid not in launchers and not is_helper:
            ranks[pid] = process
    jobs: defaultdict[object, list[Process]] = defaultdict(list)
    for process in ranks.values():
        jobs[_job_key(process, ranks)].append(process)
    found, names = [], Counter[str]()
    for members in sorted(jobs.values(), key=lambda members: min(p.pid for p in members)):
        name = _job_name(members[0])
        names[name] += 1
        found.append(LocalJob(name if names[name] == 1 else f"{name}~{names[name]}", members))
    return found


def _lineage(process: Process, processes: dict[int, Process]) -> Iterator[Process]:
    seen: set[int] = set()
    each: Process | None = process
    while each and each.pid not in seen:
        seen.add(each.pid)
        yield each
        each = processes.get(each.parent)


def _job_key(process: Process, ranks: dict[int, Process]) -> object:
    if process.parent in ranks:  # Lightning's first rank starts the others.
        return _job_key(ranks[process.parent], ranks)
    variables = tuple(process.environment.get(name) for name in _JOB_VARIABLES)
    is_named = "MASTER_PORT" in process.environment or (process.stated_rank and any(variables))
    return variables if is_named else process.parent


def _job_name(process: Process) -> str:
    environment = process.environment
    if job := environment.get("SLURM_JOB_ID"):
        return f"slurm-{job}"
    return environment.get("RANKWATCH_JOB") or f"pid-{process.parent}"
