"""The errors that rankwatch knows by their wording. A new error is one row of `KNOWN_ERRORS`."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from rankwatch.lifecycle import Domain

_SEARCHED_CHARS = 2000


class Role(Enum):
    CAUSE = auto()
    """The process that reports it is where the fault began."""
    TIMEOUT = auto()
    """A symptom: the process gave up waiting for another."""
    LOST_PEER = auto()
    """A symptom: another process went away."""


class KnownError(NamedTuple):
    pattern: str
    """Its group `ranks` holds the ranks that the message accuses, `peer` another process's address,
    and `host` the host at fault. Every repetition is bounded, so that no line makes it slow."""
    meaning: str
    role: Role
    domain: Domain
    restart_helps: bool | None
    advice: str
    may_be_an_echo: bool = False
    """A cause, unless the log shows a fault of another process that would explain it."""


class Recognised(NamedTuple):
    error: KnownError
    match: re.Match[str]

    def field(self, name: str) -> str | None:
        return self.match.groupdict().get(name)


_WORKLOAD, _INFRASTRUCTURE, _UNKNOWN = Domain.WORKLOAD, Domain.INFRASTRUCTURE, Domain.UNKNOWN
_MORE_HOST_MEMORY = (
    "Give the job more host memory, or find what grows: loader workers, a checkpoint gathered on "
    "one rank, a cache. The node is not at fault."
)
_CHECK_THE_PATH = (
    "Check the adapters, cables and switch ports at both ends, and whether the peer's process had "
    "died. Restart without a node that keeps turning up in such errors."
)
_FIND_THE_LATE_RANK = (
    "The ranks that report it only waited. Find the rank that reports nothing, and see what it was "
    "doing; if that work is rightly so slow, raise the timeout."
)

# fmt: off
KNOWN_ERRORS = (
    KnownError(
        r"uncorrectable ECC error|ECC_UNCORRECTABLE|ECCNotCorrectable",
        "an uncorrectable ECC error in GPU memory", Role.CAUSE, _INFRASTRUCTURE, True,
        "Drain the node, have the GPU reset or replaced, and restart the job without it."),
    KnownError(
        r"uncorrectable NVLink error|NVLINK_UNCORRECTABLE|peer GPU memory over nvlink",
        "an NVLink error", Role.CAUSE, _INFRASTRUCTURE, True,
        "Read the node's kernel log for Xid and SXid errors, and drain it if it has any. A GPU "
        "also reports this when its peer's process has died.", may_be_an_echo=True),
    KnownError(
        r"GPU has fallen off the bus|GPU is lost|HW Exception by GPU",
        "a GPU that stopped answering", Role.CAUSE, _INFRASTRUCTURE, True,
        "Drain the node, and restart the job without it."),
    KnownError(
        r"CUDA-capable device\(s\) is/are busy or unavailable|system not yet initialized"
        r"|CUDA driver initialization failed|Driver/library version mismatch",
        "a GPU or driver that is not ready", Role.CAUSE, _INFRASTRUCTURE, True,
        "Run nvidia-smi on the node, look for leftover processes and a stopped fabric manager, and "
        "restart the job on another node."),
    KnownError(
        r"(?:CUDA|HIP|XPU)(?: error:)? out of memory|(?:Cuda|HIP) failure.{0,8}out of memory"
        r"|CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|RESOURCE_EXHAUSTED: Out of memory",
        "GPU out of memory", Role.CAUSE, _WORKLOAD, False,
        "Lower the batch size or sequence length, checkpoint activations, or shard more. If the "
        "message shows little memory in use by this process, see what else holds the GPU."),
    KnownError(
        r"device-side assert triggered",
        "a failed assertion in a GPU kernel", Role.CAUSE, _WORKLOAD, False,
        "Most often an index or label is out of range. The traceback may show a later line: run "
        "with CUDA_LAUNCH_BLOCKING=1 to find the right one."),
    KnownError(
        r"illegal memory access|CUDA_ERROR_ILLEGAL_ADDRESS|misaligned address"
        r"|an illegal instruction was|unspecified launch failure",
        "a GPU kernel that crashed", Role.CAUSE, _UNKNOWN, None,
        "Usually a bug in a kernel: run with CUDA_LAUNCH_BLOCKING=1 to find it. Suspect the GPU "
        "only if the node's kernel log has other Xid errors, or the fault stays with one GPU."),
    KnownError(
        r"Memory access fault by GPU|HSA_STATUS_ERROR_MEMORY_(?:APERTURE_VIOLATION|FAULT)",
        "a ROCm kernel that touched memory it must not", Role.CAUSE, _UNKNOWN, None,
        "Usually a bug in a kernel: run with AMD_SERIALIZE_KERNEL=3 to find it. Suspect the GPU "
        "only if the fault stays with one GPU."),
    KnownError(
        r"invalid device ordinal|Duplicate GPU detected|no kernel image is available",
        "a launch that does not fit the node's GPUs", Role.CAUSE, _WORKLOAD, False,
        "Check the number of ranks per node, CUDA_VISIBLE_DEVICES, and that the build supports "
        "this GPU."),
    KnownError(
        r"insufficient shared memory|out of shared memory|unable to write to file </torch_"
        r"|unable to allocate shared memory|Error while creating shared memory segment",
        "a full /dev/shm", Role.CAUSE, _WORKLOAD, False,
        "Give the container a larger /dev/shm, or use fewer loader workers."),
    KnownError(
        r"oom[-_]kill event|task(?:s)? [\d,-]{1,200}: Out Of Memory|node running low on memory"
        r"|exceeded memory limit \("
        r"|can't allocate memory|Cannot allocate memory|std::bad_alloc|\b(?:_Array)?MemoryError",
        "host out of memory", Role.CAUSE, _WORKLOAD, False, _MORE_HOST_MEMORY),
    KnownError(
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "a full disk or quota", Role.CAUSE, _INFRASTRUCTURE, False,
        "Free space or raise the quota before a restart, and distrust the last checkpoint."),
    KnownError(
        r"Input/output error|Stale file handle|Transport endpoint is not connected",
        "a storage error", Role.CAUSE, _INFRASTRUCTURE, True,
        "Check the file system and its mount on this node, then restart the job."),
    KnownError(
        r"thread: Resource temporarily unavailable|can't start new thread|Too many open files",
        "a limit on threads or open files", Role.CAUSE, _WORKLOAD, False,
        "Raise the limit (ulimit -u or -n, or the container's pids limit), or use fewer workers."),
    KnownError(
        r"DataLoader worker \(pid \d{1,10}\) is killed by signal: Killed",
        "a data loader worker that was killed, most often for lack of host memory",
        Role.CAUSE, _WORKLOAD, None, _MORE_HOST_MEMORY),
    KnownError(
        r"DataLoader worker \(pid \d{1,10}\) is killed by signal: Terminated"
        r"|failed \(exitcode: -15\)",
        "a process that got SIGTERM from outside", Role.LOST_PEER, _UNKNOWN, None,
        "Find who sent the signal: the scheduler, a memory guard such as earlyoom, or a person."),
    KnownError(
        r"DataLoader worker \(pid.{1,200}?(?:is killed by signal|exited unexpectedly)"
        r"|DataLoader timed out after",
        "a data loader worker that died or stalled", Role.CAUSE, _WORKLOAD, None,
        "Run with num_workers=0 to see the worker's own error, and check host memory."),
    KnownError(
        r"Address already in use|EADDRINUSE",
        "a port that is taken", Role.CAUSE, _WORKLOAD, None,
        "Choose another MASTER_PORT, or end the earlier job that still holds this one."),
    KnownError(
        r"Node failure on (?P<host>[\w.-]{1,253})|DUE TO NODE FAILURE",
        "the loss of a node", Role.CAUSE, _INFRASTRUCTURE, True,
        "Ask Slurm which node and why (sinfo -R), and restart the job without it."),
    KnownError(
        r"NET/g?IB ?: Got completion(?: from peer (?P<peer>[\w.:-]{1,253}))?",
        "a failed InfiniBand transfer", Role.LOST_PEER, _INFRASTRUCTURE, True, _CHECK_THE_PATH),
    KnownError(
        r"NET/OFI.{0,200}?completed with error(?:.{0,600}?Peer (?:host id|EFA addr): "
        r"(?P<peer>\S{1,100}))?",
        "a failed EFA or libfabric transfer", Role.LOST_PEER, _INFRASTRUCTURE, True,
        _CHECK_THE_PATH),
    KnownError(
        r"Ranks? (?P<ranks>\d[\d, ]{0,1500}) failed to pass monitoredBarrier",
        "ranks that never reached a monitoredBarrier", Role.TIMEOUT, _UNKNOWN, None,
        "Read the named ranks' own logs from before the timeout. The others only waited."),
    KnownError(
        r"/task:(?P<ranks>\d{1,7}) heartbeat timeout",
        "a JAX process that stopped sending heartbeats", Role.LOST_PEER, _UNKNOWN, None,
        "Read the named process's own log, and see whether its node was lost or preempted."),
    KnownError(
        r"stopped sending heartbeats\):(?P<ranks>(?:\s{0,8}/job:\w{1,40}/replica:0/task:\d{1,7})"
        r"{1,64})",
        "JAX processes that stopped sending heartbeats", Role.LOST_PEER, _UNKNOWN, None,
        "Read the named processes' own logs, and see whether their nodes were lost or preempted."),
    KnownError(
        r"waiting for clients\. \d{1,7}/\d{1,7} clients joined|RendezvousTimeoutError"
        r"|Timed out initializing process group|client socket has (?:timed out|failed to connect)",
        "a start-up that not all ranks joined", Role.TIMEOUT, _UNKNOWN, None,
        "Check that every node started, with the same world size, and can reach MASTER_ADDR and "
        "MASTER_PORT. The ranks that report this are the ones that did start."),
    KnownError(
        r"(?:Connection (?:closed|reset) by (?:remote )?peer|Read error) "
        r"\[(?P<peer>[\w.:-]{1,253})",
        "a peer that closed its connection", Role.LOST_PEER, _UNKNOWN, None,
        "The ranks that report this are victims. Read the peer's own log, and ask the scheduler "
        "whether it was killed or preempted."),
    KnownError(
        r"Timed out waiting \d{1,12}ms for (?:send|recv)|reached monitoredBarrier, but"
        r"|Watchdog caught collective|Socket Timeout|wait timeout after|Barrier timed out"
        r"|Application timeout caused pair closure|retr(?:ie|ei)ving ncclUniqueId",
        "a timeout while waiting for other ranks", Role.TIMEOUT, _UNKNOWN, None,
        _FIND_THE_LATE_RANK),
    KnownError(
        r"Connection (?:closed|reset) by|Broken pipe|[Ff]ailed to recv, got 0 bytes|ncclRemoteError"
        r"|remote process exited|NCCL communicator was aborted|Rendezvous(?:Connection|Closed)Error"
        r"|ActorDiedError|RayActorError|The actor died unexpectedly|A worker died or was killed"
        r"|JAX distributed service detected fatal errors|stopped sending heartbeats",
        "another process that went away", Role.LOST_PEER, _UNKNOWN, None,
        "This is a symptom. Read the logs of the job's other processes for an earlier error, and "
        "ask the scheduler whether one was killed or preempted."),
    KnownError(
        r"nccl(?:System|Internal|UnhandledCuda)Error|NCCL error",
        "an error inside NCCL", Role.CAUSE, _UNKNOWN, None,
        "Run with NCCL_DEBUG=WARN: the first warning names the call that failed.",
        may_be_an_echo=True),
    KnownError(
        r"^SIGKILL$",
        "a kill from outside, most often for lack of host memory", Role.CAUSE, _UNKNOWN, None,
        "Look for the out-of-memory killer in the node's kernel log (dmesg -T) or the pod's "
        "status. If it struck, give the job more host memory."),
    KnownError(
        r"^SIGBUS$",
        "a bad memory mapping", Role.CAUSE, _UNKNOWN, None,
        "Check for a full /dev/shm, and for a mapped file that was cut short or lost its storage."),
    KnownError(
        r"^SIG(?:SEGV|ABRT|ILL|FPE)$|Fatal Python error",
        "a crash in native code", Role.CAUSE, _UNKNOWN, None,
        "Run with PYTHONFAULTHANDLER=1 to see the line, and check that compiled extensions match "
        "this PyTorch. Suspect the node only if the fault stays with it."),
)
"""The first row that matches decides, so exact wordings come before vague ones."""
# fmt: on

_COMPILED = [(re.compile(error.pattern), error) for error in KNOWN_ERRORS]


@lru_cache(maxsize=1024)
def _recognise(text: str) -> Recognised | None:
    for pattern, error in _COMPILED:
        if match := pattern.search(text):
            return Recognised(error, match)
    return None


def recognise(text: str | None) -> Recognised | None:
    """The known error in a message, or the one for a signal's name."""
    return _recognise(text[:_SEARCHED_CHARS]) if text else None


def is_symptom(text: str | None) -> bool:
    known = recognise(text)
    return known is not None and known.error.role is not Role.CAUSE
