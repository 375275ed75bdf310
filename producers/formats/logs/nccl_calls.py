"""What a call line of NCCL or RCCL says."""

import re
from functools import lru_cache

from rankwatch.events import Begin

CALL = re.compile(
    r"(?P<op>\w{1,64}): opCount [0-9a-f]+ sendbuff \S+ recvbuff \S+ (?:acc \S+ )?"
    r"count (?P<count>\d{1,20}) datatype (?P<type>\d{1,3}) op \d+ root (?P<root>-?\d{1,10}) "
    r"comm (?P<comm>0x[0-9a-f]{1,16}) \[nranks=(?P<size>\d{1,7})\]"
)

_TYPES = {
    "0": ("int8", 1),
    "1": ("uint8", 1),
    "2": ("int32", 4),
    "3": ("uint32", 4),
    "4": ("int64", 8),
    "5": ("uint64", 8),
    "6": ("float16", 2),
    "7": ("float32", 4),
    "8": ("float64", 8),
    "9": ("bfloat16", 2),
    "10": ("float8_e4m3", 1),
    "11": ("float8_e5m2", 1),
}
# By ending, the longer first, since RCCL puts the name of a backend in front. NCCL's all-gather
# and reduce-scatter need one size on all ranks, as torch's tensor forms do.
_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather_into_tensor",
    "reducescatter": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoallv": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "send",
    "recv": "recv",
}
_FREE_SIZE = ("all_to_all", "gather", "scatter")


@lru_cache(maxsize=256)
def _name(op: str) -> str | None:
    return next((name for end, name in _NAMES.items() if op.lower().endswith(end)), None)


def begin_of(call: re.Match[str]) -> Begin:
    """The call, still without time, id and position."""
    name = _name(call["op"])
    if name is None:  # One-sided operations, which the other members do not repeat.
        return Begin(0, 0, "call", call["op"])
    if name in _FREE_SIZE:
        return Begin(0, 0, "coll", name)
    dtype, width = _TYPES.get(call["type"], (None, 0))
    size = min(int(call["count"]) * width, 2**62) if width else None
    if name in ("send", "recv"):
        return Begin(0, 0, "p2p", name, peer=int(call["root"]), bytes=size)
    return Begin(0, 0, "coll", name, bytes=size, dtype=dtype)
