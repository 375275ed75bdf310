"""Puts a kernel in front of each c10d operator, which sees calls from Python and C++ alike.

Whatever goes wrong on our side turns tracing off; the program's own call is always made, and its
result or exception is passed on untouched.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from . import session
from .calls import Operator, storage

_OLDEST_TORCH, _FIRST_UNKNOWN_TORCH = (2, 4), (3, 0)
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
    functional.impl("wait_tensor", _wait_tensor(torch), "BackendSelect", with_keyset=True)
    _patch_wait(torch.distributed.Work)
    patch_batches(torch.distributed.ProcessGroup)
    patch_graphs(torch.cuda.CUDAGraph)
    _patch_training(torch)


def _below(torch: Any) -> Any:
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _kernel(torch: Any, overload: Any, operator: Operator) -> Callable[..., Any]:
    below, key = _below(torch), torch._C.DispatchKey
    redispatch, unbox = overload.redispatch, torch.distributed.Work.unbox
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
            bits = keys.raw_repr() if hasattr(keys, "raw_repr") else hash(repr(keys))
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
            now.calls.returned(flight, None if boxed is None else unbox(boxed))
        except Exception as error:
            now.trace.fail(error)
        return result

    return kernel


def _wait_tensor(torch: Any) -> Callable[..., Any]:
    below, redispatch = _below(torch), torch.ops._c10d_functional.wait_tensor.default.redispatch

    def kernel(keys: Any, tensor: Any) -> Any:
        now = session.active()
        if now and now.flights.by_storage and type(tensor) is torch.Tensor:
            flight = now.flights.by_storage.get(storage(tensor) or -1)
            if flight is not None:
                return now.flights.wait(flight, redispatch, keys & below, tensor)
        return redispatch(keys & below, tensor)

    return kernel


def _patch_wait(work_class: Any) -> None:
    real = work_class.wait

    @functools.wraps(real)
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        now = session.current
        flight = None if now is None else now.flights.by_work.get(id(work))
        if now is None or flight is None:
            return real(work, *args, **kwargs)
        return now.flights.wait(flight, real, work, *args, **kwargs)

    work_class.wait = wait


def _around(
    owner: Any,
    name: str,
    before: Callable[[session.Session], Any] = lambda now: None,
    after: Callable[[session.Session, Any, Any, BaseException | None], None] = lambda *_: None,
) -> None:
    """`after` is given what `before` returned, and the call's result and exception."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        now = session.active()
        if now is None:
            return real(*args, **kwargs)
        token = _guarded(now, before)
        try:
            result = real(*args, **kwargs)
        except BaseException as error:
            _guarded(now, after, token, None, error)
            raise
        _guarded(now, after, token, result, None)
        return result

    setattr(owner, name, wrapper)


def _guarded(now: session.Session, action: Callable[..., Any], *args: Any) -> Any:
    try:
        return action(now, *args)
    except Exception as error:
        now.trace.fail(error)
        return None


def patch_batches(group_class: Any) -> None:
    _around(group_class, "_start_coalescing", after=lambda now, *_: now.calls.begin_batch())
    _around(
        group_class,
        "_end_coalescing",
        after=lambda now, _, work, error: now.calls.end_batch(work, error),
    )


def patch_graphs(graph_class: Any) -> None:
    def capture_began(now: session.Session, _: Any, __: Any, error: BaseException | None) -> None:
        if error is not None:
            now.flights.graph_capture(False)

    def replayed(now: session.Session, flight: Any, _: Any, error: BaseException | None) -> None:
        if flight is not None and error is not None:
            now.trace.end(flight.spans[0], error)
        elif flight is not None:
            now.flights.launched(flight, None)

    _around(
        graph_class, "capture_begin", lambda now: now.flights.graph_capture(True), capture_began
    )
    _around(graph_class, "capture_end", after=lambda now, *_: now.flights.graph_capture(False))
    _around(graph_class, "replay", lambda now: now.calls.begin_replay(), replayed)


def _patch_training(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def after_backward(now: session.Session, *_: Any) -> None:
        now.steps.backward()
        now.flights.sweep(devices=False)  # DDP has just waited for its calls, in C++.

    def after_optimizer(optimizer: Any, *_: Any) -> None:
        if now := session.active():
            _guarded(now, lambda now: now.steps.optimizer_called(optimizer))

    _around(torch.autograd, "_engine_run_backward", after=after_backward)
    register_optimizer_step_post_hook(after_optimizer)
