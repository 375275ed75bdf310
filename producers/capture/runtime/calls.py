"""Describes each call of a c10d operator, and numbers it within its group."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from .cuda import Event, Gpu, GpuFault
from .flights import Flight, Flights
from .graphs import Graphs
from .groups import Group, Groups
from .trace import Trace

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


class Calls:
    def __init__(
        self, trace: Trace, flights: Flights, torch: Any, gpu: Callable[[int], Gpu]
    ) -> None:
        """`gpu` gives the device with an index."""
        self.groups, self.graphs = Groups(trace, torch.distributed), Graphs()
        self._trace, self._flights, self._torch, self._gpu = trace, flights, torch, gpu
        self._unbox_group = torch.distributed.ProcessGroup.unbox
        self._eager_calls_feed_graphs = getattr(
            torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", lambda: False
        )
        """Whether compiled code may await a call of `torch.distributed` by its tensor."""
        self._batches: dict[tuple[int, Any], list[Flight]] = {}
        """The calls that NCCL holds back to launch them as one, by thread and process group.

        A batch that C++ opens has None for its group.
        """

    def begin(self, operator: Operator, args: Any, on_gpu: bool) -> Flight | None:
        """None for a call that is not traced any further."""
        process_group = self._unbox_group(args[operator.group_at])
        group = self.groups.find(process_group)
        if group is None:
            return None
        if not on_gpu or group.on_host:
            flight = Flight(self._begin_span(operator, args, group))
            flight.blocking = operator.blocks(args)
            if operator.name in _NEVER_COMPLETED:
                flight.storages = _storage_ids(args[0])
            elif operator.name == "recv_any_source" and group.ranks is not None:
                flight.then = lambda work: self._received(group, work)
            return flight
        gpu = self._gpu((_tensors(args[0]) or _tensors(args[1]))[0].get_device())
        try:
            start = gpu.mark()
        except GpuFault as fault:
            self._trace.end(self._begin_span(operator, args, group), fault)
            return None
        if start is None:
            self.graphs.call_captured()
            return None
        flight = _on_device(self._begin_span(operator, args, group), gpu, start)
        flight.group, flight.blocking = process_group, operator.blocks(args)
        return flight

    def returned(self, flight: Flight, args: Any, work: Any, to_python: bool) -> None:
        """`to_python` says that the Work goes to Python code, whose wait we will see."""
        batch = self._batch_of(flight) if self._batches and flight.on_device else None
        if batch is not None:
            flight.storages = _storage_ids(args[0])
            batch.append(flight)
            return
        if flight.on_device and work is not None:
            if not to_python:
                flight.held_bytes = self._flights.holding.cost(self._storages(args))
            if not flight.blocking and (not to_python or self._eager_calls_feed_graphs()):
                flight.storages = _storage_ids(args[0])  # It may be awaited by its tensors.
        self._flights.launched(flight, work, to_python)

    def begin_batch(self, process_group: Any) -> None:
        self._batches.setdefault((threading.get_ident(), process_group), [])

    def end_batch(self, process_group: Any, work: Any, error: BaseException | None) -> None:
        if flight := self._close_batch(process_group, error):
            self._flights.launched(flight, work)

    def end_functional_batch(self, results: list[Any], error: BaseException | None) -> None:
        """C++ keeps its Work, so it ends with the wait for one of its `results`."""
        if flight := self._close_batch(None, error):
            flight.storages = [*flight.storages, *map(storage_id, results)]
            self._flights.add(flight)

    def begin_replay(self, may_communicate: bool) -> Flight | None:
        gpu = self._gpu(self._torch.cuda.current_device())
        inside = f'"cat":"{"opaque" if may_communicate else "call"}","name":"cuda_graph"'
        try:
            start = gpu.mark()
        except GpuFault as fault:
            self._trace.end(self._trace.begin(inside), fault)
            return None
        return None if start is None else _on_device(self._trace.begin(inside), gpu, start)

    def _batch_of(self, flight: Flight) -> list[Flight] | None:
        thread = threading.get_ident()
        return self._batches.get((thread, flight.group), self._batches.get((thread, None)))

    def _close_batch(self, process_group: Any, error: BaseException | None) -> Flight | None:
        batch = self._batches.pop((threading.get_ident(), process_group), None)
        if not batch:
            return None
        first = batch[0]
        first.spans = [flight.spans[0] for flight in batch]
        first.storages = [storage for flight in batch for storage in flight.storages]
        if error is None:
            return first
        self._flights.write_ends(first, error)
        return None

    def _storages(self, args: Any) -> set[Any]:
        """Those of a call's outputs and inputs."""
        values = (value for argument in args[:2] for value in _tensors(argument))
        tensors = (value for value in values if isinstance(value, self._torch.Tensor))
        return {(t._values() if t.is_sparse else t).untyped_storage() for t in tensors}

    def _begin_span(self, operator: Operator, args: Any, group: Group) -> int:
        name, trace = operator.name, self._trace
        if group.ranks is None or name == "recv_any_source":
            return trace.begin(f'"cat":"opaque","name":"{name}"')
        size = "" if operator.sized_by is None else _size(_tensors(args[operator.sized_by]))
        with trace.lock:
            if name == "send" or name == "recv":
                return self._begin_p2p(group, name, args[operator.group_at + 1], size)
            seq, group.seq = group.seq, group.seq + 1
            return trace.begin(f'"cat":"coll","name":"{name}",{group.field},"seq":{seq}{size}')

    def _begin_p2p(self, group: Group, name: str, index: int, size: str) -> int:
        if not group.ranks or not 0 <= index < len(group.ranks):
            return self._trace.begin(f'"cat":"call","name":"{name}"')  # torch will refuse it.
        peer = group.ranks[index]
        seq = group.p2p_seqs.get((name, peer), 0)
        group.p2p_seqs[name, peer] = seq + 1
        return self._trace.begin(
            f'"cat":"p2p","name":"{name}",{group.field},"peer":{peer},"seq":{seq}{size}'
        )

    def _received(self, group: Group, work: Any) -> None:
        """The sender is known only now. Without this its count and ours would differ for good."""
        with suppress(RuntimeError, AttributeError), self._trace.lock:
            self._trace.end(self._begin_p2p(group, "recv", work._source_rank(), ""))


def _on_device(span: int, gpu: Gpu, start: Event) -> Flight:
    flight = Flight(span, on_device=True)
    flight.gpu, flight.start = gpu, start
    return flight


def storage_id(tensor: Any) -> int:
    """What a tensor shares with its views; 0 for one without storage."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):
        return 0


def _storage_ids(value: Any) -> list[int]:
    return [storage_id(tensor) for tensor in _tensors(value)]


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
    return _size_fields(total, tensors[0].dtype)


@lru_cache(maxsize=1024)
def _size_fields(total: int, dtype: Any) -> str:
    return f',"bytes":{total},"dtype":"{str(dtype)[6:]}"'
