"""Puts a kernel in front of each c10d operator, which sees calls from Python and C++ alike.

Whatever goes wrong on our side turns tracing off; the program's own call is always made, and its
result or exception is passed on untouched.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from . import session
from .calls import Operator, storage_id
from .wrapping import around, guarded, wrapped

_OLDEST_TORCH, _FIRST_UNKNOWN_TORCH = (2, 4), (3, 0)
_ABORT_SETTLE_S = 0.2
_libraries: list[Any] = []
"""A library's kernels are removed when it is freed."""


def check_version(version: str) -> None:
    found = re.match(r"(\d+)\.(\d+)", version)
    if not found or not _OLDEST_TORCH <= (int(found[1]), int(found[2])) < _FIRST_UNKNOWN_TORCH:
        raise ValueError(f"torch {version} is unknown, and the capture needs 2.4 or a later 2.x")


def install(torch: Any) -> None:
    check_version(str(torch.__version__))
    c10d, functional = (torch.library.Library(ns, "IMPL") for ns in ("c10d", "_c10d_functional"))
    _libraries.extend((c10d, functional))
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and "." not in name:
            overload = getattr(torch.ops.c10d, name).default
            types = [str(argument.type) for argument in overload._schema.arguments]
            groups = [at for at, kind in enumerate(types) if kind.endswith(".ProcessGroup")]
            if groups:
                places = {arg.name: at for at, arg in enumerate(overload._schema.arguments)}
                kernel = _kernel(torch, overload, Operator(name, groups[0], places.get("async_op")))
                c10d.impl(name, kernel, "BackendSelect", with_keyset=True)
    for name in ("wait_tensor", "wait_tensors"):
        if hasattr(torch.ops._c10d_functional, name):
            functional.impl(name, _wait_tensors(torch, name), "BackendSelect", with_keyset=True)
    if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
        functional.impl("batch_p2p_ops", _batch_p2p(torch), "BackendSelect", with_keyset=True)
    _patch_wait(torch.distributed.Work, "wait")
    _patch_wait(torch.distributed.Work, "synchronize")
    _patch_batches(torch.distributed.ProcessGroup)
    _patch_aborts(torch.distributed)
    _patch_graphs(torch.cuda.CUDAGraph)
    _patch_training(torch)


def _below(torch: Any) -> Any:
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _kernel(torch: Any, overload: Any, operator: Operator) -> Callable[..., Any]:
    below, key = _below(torch), torch._C.DispatchKey
    redispatch, unbox = overload.redispatch, torch.distributed.Work.unbox
    has_bits = hasattr(below, "raw_repr")
    python_api = vars(torch.distributed.distributed_c10d)
    routes: dict[int, tuple[Any, str]] = {}

    def route(keys: Any) -> tuple[Any, str]:
        # Fake tensors make no call, and a tensor subclass comes back here with plain ones.
        if keys.has(key.Meta) or keys.has(key.Python):
            return keys & below, "nowhere"
        top = str((keys & below).highestPriorityTypeId())
        return keys & below, "gpu" if "CUDA" in top else "host" if "CPU" in top else top

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        now = session.current
        if now is None or not now.trace.on:
            return redispatch(keys & below, *args, **kwargs)
        flight = None
        try:
            bits = keys.raw_repr() if has_bits else hash(repr(keys))
            rest, where = routes.get(bits) or routes.setdefault(bits, route(keys))
            if where == "host" or where == "gpu":
                flight = now.calls.begin(operator, args, where == "gpu")
            elif where != "nowhere":
                now.trace.turn_off(f"only CPU, CUDA and ROCm tensors are traced, not {where}")
        except Exception as error:
            rest = keys & below
            now.trace.fail(error)
        if flight is None:
            return redispatch(rest, *args, **kwargs)
        try:
            result = redispatch(rest, *args, **kwargs)
        except BaseException as error:
            now.trace.end(flight.spans[0], error)
            raise
        try:
            boxed = result[-1] if type(result) is tuple else result
            work = None if boxed is None else unbox(boxed)
            caller = None if work is None else sys._getframe().f_back
            to_python = caller is not None and caller.f_globals is python_api
            now.calls.returned(flight, args, work, to_python)
        except Exception as error:
            now.trace.fail(error)
        return result

    return kernel


def _wait_tensors(torch: Any, name: str) -> Callable[..., Any]:
    """The wait for functional collectives, which takes one tensor or a list."""
    below, redispatch = _below(torch), getattr(torch.ops._c10d_functional, name).default.redispatch

    def kernel(keys: Any, awaited: Any) -> Any:
        now = session.active()
        if now is None or not now.flights.by_storage:
            return redispatch(keys & below, awaited)
        tensors = awaited if type(awaited) is list else [awaited]
        storages = (storage_id(tensor) for tensor in tensors if type(tensor) is torch.Tensor)
        found = {now.flights.by_storage.get(storage or -1) for storage in storages}
        marks = {flight: now.flights.before_wait(flight) for flight in found if flight is not None}
        try:
            result = redispatch(keys & below, awaited)
        except Exception as error:
            for flight in marks:
                now.flights.finish(flight, error)
            raise
        for flight, before in marks.items():
            now.flights.after_wait(flight, before)
        return result

    return kernel


def _batch_p2p(torch: Any) -> Callable[..., Any]:
    """Compiled `batch_isend_irecv` opens its batch in C++, inside this operator."""
    below = _below(torch)
    redispatch = torch.ops._c10d_functional.batch_p2p_ops.default.redispatch
    return wrapped(
        lambda keys, *args, **kwargs: redispatch(keys & below, *args, **kwargs),
        lambda now, _: now.calls.begin_batch(None),
        lambda now, _, results, error: now.calls.end_functional_batch(results, error),
    )


def _patch_wait(work_class: Any, name: str) -> None:
    real = getattr(work_class, name)

    @functools.wraps(real)
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        now = session.current
        flight = None if now is None else now.flights.by_work.get(id(work))
        if now is None or flight is None:
            return real(work, *args, **kwargs)
        before = now.flights.before_wait(flight)
        try:
            result = real(work, *args, **kwargs)
        except Exception as error:
            now.flights.finish(flight, error)
            raise
        now.flights.after_wait(flight, before)
        return result

    setattr(work_class, name, wait)


def _patch_batches(group_class: Any) -> None:
    def started(now: session.Session, group: Any, _: Any, error: BaseException | None) -> None:
        if error is None:
            now.calls.begin_batch(group)

    around(group_class, "_start_coalescing", after=started)
    around(group_class, "_end_coalescing", after=lambda now, *ended: now.calls.end_batch(*ended))


def _patch_aborts(dist: Any) -> None:
    def aborts(now: session.Session, owner: Any) -> None:
        now.poller.settle(_ABORT_SETTLE_S)
        now.flights.abort(owner)

    for owner in (dist.ProcessGroup, getattr(dist, "ProcessGroupNCCL", None)):
        if hasattr(owner, "abort"):
            around(owner, "abort", aborts)


def _patch_graphs(graph_class: Any) -> None:
    def capture_begins(now: session.Session, graph: Any) -> None:
        now.calls.graphs.capture_begins(graph)
        now.poller.graph_capture(True)

    def capture_ended(now: session.Session, *_: Any) -> None:
        now.calls.graphs.capture_ends()
        now.poller.graph_capture(False)

    def capture_began(now: session.Session, _: Any, __: Any, error: BaseException | None) -> None:
        if error is not None:
            capture_ended(now)

    def replays(now: session.Session, graph: Any) -> Any:
        contents = now.calls.graphs.contents(graph)
        flight = now.calls.begin_replay(contents.has_calls or now.communicators.look())
        return flight and (contents, flight)

    def replayed(now: session.Session, begun: Any, _: Any, error: BaseException | None) -> None:
        if begun is None:
            return
        contents, flight = begun
        if error is not None:
            now.trace.end(flight.spans[0], error)
            return
        now.flights.launched(flight, None)
        if contents.has_optimizer:
            now.steps.optimizer_replayed()

    around(graph_class, "capture_begin", capture_begins, capture_began)
    around(graph_class, "capture_end", after=capture_ended)
    around(graph_class, "replay", replays, replayed)


def _patch_training(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def after_backward(now: session.Session, *_: Any) -> None:
        now.steps.backward()
        now.flights.holding.backward()
        now.flights.sweep_host()  # DDP has just waited for its calls, in C++.

    def optimizer_called(now: session.Session, optimizer: Any) -> None:
        now.calls.graphs.optimizer_called()
        now.steps.optimizer_called(optimizer)

    def after_optimizer(optimizer: Any, *_: Any) -> None:
        if now := session.active():
            guarded(now, optimizer_called, optimizer)

    around(torch.autograd, "_engine_run_backward", after=after_backward)
    register_optimizer_step_post_hook(after_optimizer)
