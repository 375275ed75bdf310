"""The shapes of PyTorch's messages about collectives, from 2.0 on."""

import re

from rankwatch.events import UNKNOWN_CALL
from rankwatch.limits import MAX_NAME_CHARS, MAX_WORLD
from rankwatch.producers.formats.logs.torch_ranks import Call

HEADER = re.compile(r"\[[IWEF](?:(\d{1,2})(\d\d) (\d\d:\d\d:\d\d)\S{0,12})? \w{1,40}\.cpp:\d+\]")
TAG = re.compile(
    r"\[(?:PG (?:ID )?(?P<id>\w{1,64}) ?(?:PG GUID (?P<guid>[^\s(]{0,64}))?"
    r"(?:\((?P<about>[^\]]{0,128})\))? ?)?Rank (?P<member>\d{1,6})\]"
)
TIMEOUT = re.compile(
    r"WorkNCCL\(SeqNum=(?P<seq>\d{1,18}), OpType=(?P<op>\w{1,64}), "
    r"(?:NumelIn=(?P<input>\d{1,20}), NumelOut=(?P<output>\d{1,20}), "
    r"|TensorShape=(?P<shape>\[.{0,200}?\]), )?Timeout\(ms\)=(?P<limit>\d{1,12})\) "
    r"(?:ran for (?P<ran>\d{1,12}) milliseconds|timed out in blocking wait)"
)
STATUS = re.compile(
    r"(?:(?:Timeout at NCCL work|by watchdog at work(?: sequence id)?): (?P<seq>\d{1,18})"
    r"(?:,| PG status:) l|Received a (?:global )?(?:dump|timeout) signal.{0,300}?L)"
    r"ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,20}), "
    r"last completed (?:NCCL )?work: (?P<completed>-?\d{1,20})"
)
AWAITS_ID = re.compile(
    r"\[(\d{1,6})\] is setting up NCCL communicator and retr(?:ie|ei)ving ncclUniqueId "
    r"from \[(\d{1,6})\] via c10d key-value store(?: by key '([^']{0,64})')?"
)
FINGERPRINT = re.compile(
    r"Rank (?P<member>\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(?P<seq>\d{1,18})(?:, )?)?OpType=(?P<op>\w{1,64})(?=[,)])"
    r"(?:, TensorShape=(?P<shape>\[[\d, \[\]]{0,400}\]), TensorDtypes=(?P<type>[\w ]{1,200}))?"
)
MONITOR = re.compile(r"ProcessGroupNCCL's watchdog got stuck for|Heartbeat monitor timed out!")
DAMAGED = re.compile(
    r"Watchdog caught collective operation timeout|ast enqueued (?:NCCL )?work"
    r"|is running (?:inconsistent )?collective: CollectiveFinger"
)
"""Shows a message of ours, where none of the patterns above fits the rest of it."""

_NAMES = {
    "ALLREDUCE": "all_reduce",
    "BROADCAST": "broadcast",
    "REDUCE": "reduce",
    "ALLGATHER": "all_gather",
    "_ALLGATHER_BASE": "all_gather_into_tensor",
    "REDUCE_SCATTER": "reduce_scatter",
    "_REDUCE_SCATTER_BASE": "reduce_scatter_tensor",
    "ALLTOALL": "all_to_all",
    "ALLTOALL_BASE": "all_to_all",
    "GATHER": "gather",
    "SCATTER": "scatter",
    "BARRIER": "barrier",
}
_FREE_SIZE = (UNKNOWN_CALL, "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
P2P = {"SEND": "send", "RECV": "recv", "RECVANYSOURCE": "recv"}


def count_of(text: str) -> int:
    """One of a status line's counters. None yet is -1, which some versions print unsigned."""
    return int(text) if 0 < int(text) < 2**62 else 0


def timed_out_call(timeout: re.Match[str]) -> Call:
    name = _NAMES.get(timeout["op"], UNKNOWN_CALL)
    if name in _FREE_SIZE:
        return Call(name)
    if timeout["input"] is None:
        return Call(name, timeout["shape"])
    few, many = sorted((int(timeout["input"]), int(timeout["output"])))
    size = many // few if name.endswith("_tensor") and few and many % few == 0 else 0
    shape = f"{timeout['input']} element{'' if timeout['input'] == '1' else 's'}"
    return Call(name, shape, size if 0 < size <= MAX_WORLD else None)


def fingerprinted_call(mark: re.Match[str], with_seq: bool) -> Call:
    name = _NAMES.get(mark["op"], mark["op"].lower())
    shape = f"{mark['type'].strip()}{mark['shape']}" if mark["shape"] else ""
    if name == "all_gather" and shape:  # A fingerprint holds only shapes that must agree.
        name = "all_gather_into_tensor"
    if with_seq:
        shape = f"call {mark['seq']} {shape}".strip()
    return Call(name, shape[:MAX_NAME_CHARS] or None)
