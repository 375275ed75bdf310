"""The names and sizes of collectives, however a profiler spells them."""

import re

_COLLECTIVES = {
    "allreduce": "all_reduce",
    "sparseallreduce": "all_reduce",
    "allreducebarrier": "barrier",
    "barrier": "barrier",
    "broadcast": "broadcast",
    "bcast": "broadcast",
    "reduce": "reduce",
    "allgather": "all_gather",
    "allgatherbase": "all_gather_into_tensor",
    "allgatherintotensor": "all_gather_into_tensor",
    "reducescatter": "reduce_scatter",
    "reducescatterbase": "reduce_scatter_tensor",
    "reducescattertensor": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoallv": "all_to_all",
    "alltoallbase": "all_to_all",
    "gather": "gather",
    "scatter": "scatter",
}
_EVEN = frozenset(
    {"all_reduce", "broadcast", "reduce", "reduce_scatter_tensor", "all_gather_into_tensor"}
)
_ITEM_BYTES = {
    **dict.fromkeys(("bool", "byte", "char", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("short", "uint16", "half", "bfloat16"), 2),
    **dict.fromkeys(("int", "uint32", "float", "complexhalf"), 4),
    **dict.fromkeys(("long", "uint64", "double", "complexfloat"), 8),
    "complexdouble": 16,
}
_DECORATION = re.compile(r"^nccl|_|coalesced$|oop$")
_KERNEL = re.compile(r"\b(?:nccl(?:Dev)?Kernel|mscclKernel|rcclGenericKernel)(?:_([A-Za-z]+))?")


def collective(name: str) -> str | None:
    """torch's name for `allreduce_coalesced`, `_all_gather_base`, `ncclBcast` and the like."""
    return _COLLECTIVES.get(_DECORATION.sub("", name[:64].lower()))


def kernel_operation(name: str) -> str | None:
    """What a communication kernel's name says that it does, perhaps "". None for other kernels."""
    match = _KERNEL.search(name) if "ccl" in name else None
    return match[1] or "" if match else None


def item_bytes(dtype: str) -> int | None:
    return _ITEM_BYTES.get(dtype[:32].lower())


def comparable_bytes(operation: str, elements: int, dtype: str) -> int | None:
    """The size of a call's input, where all ranks must agree on it."""
    item = item_bytes(dtype)
    return elements * item if item and operation in _EVEN and 0 <= elements < 2**56 else None
