"""Describes each call of a c10d operator, and numbers it within its group."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

from .flights import Flight, Flights
from .trace import Trace, clean, fields

MAX_GROUPS = 1024

# Each operator's name in the trace, and the argument whose size and type all ranks share.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "allgather_": ("all_gather", None),
    "allgather_coalesced_": ("all_gather", None),
    "_allgather_base_": ("all_gather_into_tensor", 1),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 1),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all", None),
    "gather_": ("gather", None),
    "scatter_": ("scatter", None),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("barrier", None),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv_any_source", None),
}
_NEVER_COMPLETED = ("reduce_scatter", "reduce_scatter_tensor", "send", "recv")
"""gloo completes these only inside a wait, which functional collectives make in C++."""


class Operator:
    def __init__(self, name: str, group_at: int, async_at: int | None = None) -> None:
        self.name, self.sized_by = _OPERATORS.get(name, ("collective", None))
        self.group_at, self._async_at = group_at, async_at

    def blocks(self, args: Any) -> bool:
        at = self._async_at
        return at is not None and at < len(args) and args[at] is False


class _Group:
    def __init__(self, name: str, ranks: list[int], on_host: bool) -> None:
        self.ranks, self.on_host = ranks, on_host
        self.field = fields(group=name)
        self.seq = 0
        self.p2p_seqs: dict[tuple[str, int], int] = {}


class Calls:
    def __init__(self, trace: Trace, flights: Flights, torch: Any) -> None:
        self._trace, self._flights, self._torch = trace, flights, torch
        self._unbox_group = torch.distributed.ProcessGroup.unbox
        self._groups: dict[str, _Group] = {}
        self._batches: dict[int, list[Flight]] = {}
        """By thread, the calls that NCCL holds back to launch them as one."""

    def begin(self, operator: Operator, args: Any, on_gpu: bool) -> Flight | None:
        """None for a call that is not traced."""
        process_group = self._unbox_group(args[operator.group_at])
        group = self._group(process_group)
        if group is None or (on_gpu and self._torch.cuda.is_current_stream_capturing()):
            return None
        name = operator.name
        size = "" if operator.sized_by is None else _size(_tensors(args[operator.sized_by]))
        with self._trace.lock:
            if name == "send" or name == "recv":
                span = self._begin_p2p(group, name, args[operator.group_at + 1], size)
            elif name == "recv_any_source":
                span = self._trace.begin(f'"cat":"opaque","name":"{name}"')
            else:
                seq, group.seq = group.seq, group.seq + 1
                span = self._trace.begin(
                    f'"cat":"coll","name":"{name}",{group.field},"seq":{seq}{size}'
                )
        if on_gpu and not group.on_host:
            device = (_tensors(args[0]) or _tensors(args[1]))[0].device
            flight = Flight(span, self._flights.event(device), device)
            flight.group = process_group
        else:
            flight = Flight(span)
            flight.blocking = operator.blocks(args)
        if flight.start is not None or name in _NEVER_COMPLETED:
            flight.storages = [storage(tensor) for tensor in _tensors(args[0])]
        elif name == "recv_any_source":
            flight.then = lambda work: self._received(group, work)
        return flight

    def returned(self, flight: Flight, work: Any) -> None:
        batch = self._batches.get(threading.get_ident()) if self._batches else None
        if batch is not None and flight.start is not None:
            batch.append(flight)
        else:
            self._flights.launched(flight, work)

    def begin_batch(self) -> None:
        self._batches.setdefault(threading.get_ident(), [])

    def end_batch(self, work: Any, error: BaseException | None = None) -> None:
        batch = self._batches.pop(threading.get_ident(), None)
        if batch:
            first = batch[0]
            first.spans = [flight.spans[0] for flight in batch]
            first.storages = [pointer for flight in batch for pointer in flight.storages]
            if error is None:
                self._flights.launched(first, work)
            else:
                for span in first.spans:
                    self._trace.end(span, error)

    def begin_replay(self) -> Flight | None:
        cuda = self._torch.cuda
        if cuda.is_current_stream_capturing():
            return None
        device = self._torch.device("cuda", cuda.current_device())
        span = self._trace.begin('"cat":"opaque","name":"cuda_graph"')
        return Flight(span, self._flights.event(device), device)

    def _begin_p2p(self, group: _Group, name: str, index: int, size: str) -> int:
        if not 0 <= index < len(group.ranks):
            return self._trace.begin(f'"cat":"call","name":"{name}"')  # torch will refuse it.
        peer = group.ranks[index]
        seq = group.p2p_seqs.get((name, peer), 0)
        group.p2p_seqs[name, peer] = seq + 1
        return self._trace.begin(
            f'"cat":"p2p","name":"{name}",{group.field},"peer":{peer},"seq":{seq}{size}'
        )

    def _received(self, group: _Group, work: Any) -> None:
        """The sender is known only now. Without this its count and ours would differ for good."""
        with suppress(RuntimeError, AttributeError), self._trace.lock:
            self._trace.end(self._begin_p2p(group, "recv", work._source_rank(), ""))

    def _group(self, process_group: Any) -> _Group | None:
        try:
            key = process_group.group_name
        except RuntimeError:
            return None
        return self._groups.get(key) or self._declare(key, process_group)

    def _declare(self, key: str, process_group: Any) -> _Group | None:
        dist = self._torch.distributed
        try:
            ranks = dist.get_process_group_ranks(process_group)
            backend = str(dist.get_backend(process_group))
        except (KeyError, ValueError, RuntimeError):
            return None  # It was built without torch.distributed, which alone knows global ranks.
        if len(self._groups) >= MAX_GROUPS:
            self._trace.turn_off(f"this rank uses more than {MAX_GROUPS} process groups")
            return None
        name = "world" if process_group is dist.group.WORLD else _name(key, process_group)
        with self._trace.lock:
            if key not in self._groups:
                self._trace.group(name, ranks)
                self._groups[key] = _Group(name, ranks, backend == "gloo" or "cuda:gloo" in backend)
        return self._groups[key]


def _name(key: str, process_group: Any) -> str:
    """Such as `mesh_tp:4`. All groups of a mesh's dimension share a description, but no key."""
    description = str(getattr(process_group, "group_desc", ""))
    # torch's own description of a split group has a count that its members need not agree on.
    if description in ("", "undefined") or ":split:" in description:
        return clean(key)
    return clean(f"{description[:64]}:{key}")


def storage(tensor: Any) -> int:
    """What a tensor shares with its views; 0 for one without storage."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):
        return 0


def _tensors(value: Any) -> list[Any]:
    if type(value) is not list:
        return [value]
    if value and type(value[0]) is list:
        return [tensor for inner in value for tensor in inner]
    return value


def _size(tensors: list[Any]) -> str:
    if not tensors or tensors[0].is_sparse:
        return ""
    total = tensors[0].nbytes if len(tensors) == 1 else sum(tensor.nbytes for tensor in tensors)
    return f',"bytes":{total},"dtype":"{str(tensors[0].dtype)[6:]}"'
