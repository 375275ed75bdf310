"""Looks at the jobs of this host for some seconds: RAS at both ends, and stacks in between."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from rankwatch.cli.attach import pyspy
from rankwatch.cli.attach.processes import LocalJob, Process
from rankwatch.cli.attach.stacks import Samples
from rankwatch.errors import SettingsError
from rankwatch.producers.formats.ras.answer import Answer, Gpu
from rankwatch.producers.formats.ras.tracker import Look, Tracker
from rankwatch.producers.ras.client import DEFAULT_ADDRESS, Address, is_local, why_not

_LOOKS = 4
_AT_ONCE = 8


@dataclass(slots=True)
class Subject:
    """One job, and what was seen of it."""

    job: LocalJob
    address: Address | None = None
    tracker: Tracker = field(default_factory=Tracker)
    look: Look | None = None
    """What RAS's latest answer shows."""
    lists_all: bool = False
    """RAS answered in JSON, so it shows whether ranks move."""
    answers: int = 0
    hashes: set[str] = field(default_factory=set)
    """Of the communicators that RAS has listed."""
    gpus: dict[int, Gpu] = field(default_factory=dict)
    """How RAS knows the local processes, by their ids here."""
    samples: dict[int, Samples] = field(default_factory=dict)
    watched_ns: int = 0
    unseen: list[str] = field(default_factory=list)
    """What could not be seen, and why."""

    def hear(self, address: Address, answer: Answer) -> None:
        self.address, self.lists_all = address, answer.complete
        self.look = self.tracker.look(answer, time.monotonic_ns())
        self.answers += 1
        self.gpus |= _local_gpus(answer, self.job.processes)
        self.hashes |= {each.hash for each in answer.communicators if each.hash}

    def has_heard_of(self, answer: Answer) -> bool:
        return any(each.hash in self.hashes for each in answer.communicators)

    @property
    def has_ended(self) -> bool:
        """All its processes here have ended, and RAS has not answered since."""
        ended = [samples.ended for samples in self.samples.values()]
        return bool(ended) and all(ended) and self.answers < 2


def find_subjects(
    jobs: list[LocalJob], addresses: Sequence[Address], processes: dict[int, Process]
) -> tuple[list[Subject], list[str]]:
    """Asks RAS for the first time. Also returns what went wrong that concerns no job."""
    subjects = [Subject(job) for job in jobs]
    wanted = dict.fromkeys(addresses) or dict.fromkeys(filter(None, map(_address_of, subjects)))
    troubles = []
    for address in wanted:
        try:
            answer = address.ask()
        except (OSError, ValueError) as error:
            troubles.append(f"RAS at {address}: {why_not(error)}")
            continue
        if any(subject.has_heard_of(answer) for subject in subjects):
            continue  # Another way to the same job.
        if subject := _owner(answer, address, subjects, bool(addresses)):
            subject.hear(address, answer)
        elif addresses or not answer.complete or not subjects:
            # A job on other hosts, or one whose launcher sets no variable that shows a rank.
            taken = {process for subject in subjects for process in subject.job.processes}
            others = [p for p in processes.values() if p not in taken and p.may_have_ras]
            found = _local_gpus(answer, others)
            subjects.append(Subject(LocalJob(f"ras-{address}", [processes[pid] for pid in found])))
            subjects[-1].hear(address, answer)
    for subject in subjects:
        if not subject.answers and not subject.unseen:
            other = "RAS describes another job; give each job its own NCCL_RAS_ADDR"
            why = "; ".join(troubles) or other
            subject.unseen.append(f"No RAS, so other hosts are not seen: {why}.")
    return subjects, troubles


def observe(subjects: list[Subject], wait_s: float) -> None:
    program = pyspy.find_program()
    processes = {process: subject for subject in subjects for process in subject.job.processes}
    for subject in subjects:
        subject.samples = {
            p.pid: Samples(may_poll=p.may_have_ras, stopped=True) for p in subject.job.processes
        }
        if not subject.samples:
            subject.unseen.append("No stacks: no rank of this job was found on this host.")
        elif program is None:
            subject.unseen.append("No stacks: py-spy is missing; `pip install py-spy` adds it.")
    wakeups = {process: process.wakeups for process in processes}

    def sample(process: Process) -> None:
        samples = processes[process].samples[process.pid]
        samples.stopped &= process.is_stopped
        samples.woke = process.wakeups > wakeups[process]
        if program and (samples.stacks or not samples.trouble or _may_pass(samples.trouble)):
            try:
                samples.stacks.append(pyspy.take_stack(program, process.pid))
            except pyspy.NoStack as why:
                samples.trouble = str(why)

    began_ns = time.monotonic_ns()
    for number in range(_LOOKS):
        due_s = wait_s * number / (_LOOKS - 1)
        time.sleep(max(due_s - (time.monotonic_ns() - began_ns) / 1e9, 0))
        _for_each(sample, list(processes))
    for subject in subjects:
        subject.watched_ns = time.monotonic_ns() - began_ns
        if subject.address:
            try:
                subject.hear(subject.address, subject.address.ask())
            except (OSError, ValueError) as error:
                subject.unseen.append(f"RAS at {subject.address} answered once: {why_not(error)}.")
    for process, subject in processes.items():
        if process.has_ended:  # Its stacks no longer tell where it is.
            subject.samples[process.pid] = Samples(ended=True, trouble="it ended meanwhile")


def _may_pass(trouble: str) -> bool:
    return trouble.startswith("py-spy says")


def _for_each(work: Callable[[Process], None], processes: list[Process]) -> None:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(pool.map(work, processes))
    finally:
        pool.shutdown(cancel_futures=True)


def _address_of(subject: Subject) -> Address | None:
    """Where the job's RAS listens, going by its own variables."""
    process = next((p for p in subject.job.processes if p.may_have_ras), None)
    if process is None:
        why = "the job does not use NCCL"
    elif process.environment.get("NCCL_RAS_ENABLE") == "0":
        why = "the job sets NCCL_RAS_ENABLE=0"
    else:
        try:
            return Address.parse(process.environment.get("NCCL_RAS_ADDR") or DEFAULT_ADDRESS)
        except SettingsError:
            why = "the job's NCCL_RAS_ADDR is not HOST:PORT; give --ras"
    subject.unseen.append(f"No RAS, so other hosts are not seen: {why}.")
    return None


def _owner(
    answer: Answer, address: Address, subjects: list[Subject], given: bool
) -> Subject | None:
    """Jobs on one host share RAS's default port, so an answer is matched by its process ids."""
    free = [subject for subject in subjects if not subject.answers]
    if owner := next((s for s in free if _local_gpus(answer, s.job.processes)), None):
        return owner
    # The text form may list no process of this host.
    users = [s for s in free if any(p.may_have_ras for p in s.job.processes)]
    if not given:
        users = [
            subject for subject in users if not subject.unseen and _address_of(subject) == address
        ]
    return users[0] if len(users) == 1 and not answer.complete else None


def _local_gpus(answer: Answer, processes: Sequence[Process]) -> dict[int, Gpu]:
    by_inner_pid = {process.inner_pid: process.pid for process in processes}
    gpus = {m.gpu for each in answer.communicators for m in each.members if m.gpu}
    return {
        by_inner_pid[gpu.pid]: gpu
        for gpu in sorted(gpus, reverse=True)
        if gpu.pid in by_inner_pid and is_local(gpu.host)
    }
