"""Wraps torch's functions as their modules are imported. Outside a rank the wrappers do nothing."""

from __future__ import annotations

import functools
import inspect
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import identity, loaders, operators, session
from .cuda import Runtime
from .trace import describe, warn
from .wrapping import around, guarded

_installed = False
_off = False
"""Once tracing has been turned off it stays off, so that a process warns once."""
_unusable: str | None = None


def apply(name: str, module: Any) -> None:
    global _unusable
    try:
        globals()[name](module)
    except Exception as error:
        _unusable = f"this torch's {module.__name__} is unknown ({describe(error)})"
        if now := session.active():
            now.trace.turn_off(_unusable)


def process_groups(c10d: Any) -> None:
    real_init, real_destroy = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(real_init)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        try:
            arguments = inspect.signature(real_init).bind(*args, **kwargs).arguments
            place = identity.place(arguments, os.environ)
            traced = not (c10d.is_initialized() or session.is_helper())
        except Exception:
            traced = False  # torch explains bad arguments better.
        if not traced or arguments.get("backend") == "fake":
            return real_init(*args, **kwargs)
        if place is None:
            result = real_init(*args, **kwargs)
            _start(arguments, c10d.get_rank(), c10d.get_world_size())
        else:
            _start(arguments, *place)
            with session.phase("init"):
                result = real_init(*args, **kwargs)
        if now := session.active():
            guarded(now, lambda now: now.calls.groups.created(c10d.GroupMember.WORLD))
        return result

    @functools.wraps(real_destroy)
    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        if now := session.active():
            now.poller.settle(session.SETTLE_S)
        result = real_destroy(*args, **kwargs)
        if not c10d.is_initialized() and not session.is_helper():
            session.default_group_destroyed()
        return result

    c10d.init_process_group = init_process_group
    c10d.destroy_process_group = destroy_process_group
    _watch_new_groups(c10d)
    _as_phase(c10d, "init", "new_group", "split_group", "shrink_group")


def _watch_new_groups(c10d: Any) -> None:
    """Only these functions make a group of this job's own ranks."""

    def made(now: session.Session, _: Any, group: Any, __: Any) -> None:
        now.calls.groups.created(group, by_current_numbers=True)

    def derived(now: session.Session, _: Any, group: Any, __: Any) -> None:
        now.calls.groups.created(group)
        if group is not None and group is c10d.GroupMember.WORLD:
            session.default_group_replaced()

    makers = {"new_group": made, "_new_group_with_tag": made}
    for name, after in {**makers, "split_group": derived, "shrink_group": derived}.items():
        if hasattr(c10d, name):
            around(c10d, name, after=after)


def symmetric_memory(module: Any) -> None:
    for name in ("rendezvous", "get_symm_mem_workspace"):
        if hasattr(module, name):
            around(module, name, lambda now, _: now.communicators.add("symmetric memory"))


def _start(arguments: dict[str, Any], rank: int, world: int) -> None:
    global _installed, _off
    _off = _off or (session.current is not None and not session.current.trace.on)
    if _off:
        return
    try:
        torch = sys.modules["torch"]
        backend = str(arguments.get("backend") or "").lower()
        on_gpu = "nccl" in backend or (not backend and torch.cuda.device_count() > 0)
        index = (
            identity.likely_index(torch, arguments.get("device_id"), os.environ) if on_gpu else None
        )
        device = identity.gpu(index, os.environ)
        meta = identity.meta(rank, world, device, on_gpu, arguments.get("init_method"))
        if index is not None:
            # Without a CUDA runtime, torch itself is about to say why NCCL cannot start.
            with suppress(AttributeError, OSError):
                meta.update(identity.gpu_fields(Runtime(torch), index, os.environ))
        trace = session.start(torch, meta).trace
    except Exception as error:
        _off = True
        warn(describe(error))
        return
    try:
        if _unusable:
            trace.turn_off(_unusable)
        elif trace.on and not _installed:
            _installed = True
            operators.install(torch)
    except Exception as error:
        trace.turn_off(f"cannot attach to torch ({describe(error)})")


def serialization(module: Any) -> None:
    def to_a_file(*args: Any, **kwargs: Any) -> bool:
        # Pickling a tensor, as all_gather_object does, saves it into memory.
        return not isinstance(args[1] if len(args) > 1 else kwargs.get("f"), io.BytesIO)

    _as_phase(module, "checkpoint", "save", when=to_a_file)


def distributed_checkpoints(module: Any) -> None:
    names = "save", "async_save", "save_state_dict", "load", "load_state_dict"
    _as_phase(module, "checkpoint", *names)


def data_loaders(module: Any) -> None:
    def wrap(real: Callable[..., Any], is_iterator: bool) -> Callable[..., Any]:
        @functools.wraps(real)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            now = session.active()
            if now is None or now.thread != threading.get_ident():
                return real(self, *args, **kwargs)
            outer = now.quiet.batch_wait
            now.quiet.batch_wait = loaders.BatchWait(self if is_iterator else None)
            try:
                with now.phase("data"):
                    return real(self, *args, **kwargs)
            finally:
                now.quiet.batch_wait = outer

        return wrapper

    loader, iterator = module.DataLoader, module._BaseDataLoaderIter
    loader.__iter__ = wrap(loader.__iter__, is_iterator=False)
    iterator.__next__ = wrap(iterator.__next__, is_iterator=True)


def loader_workers(module: Any) -> None:
    real = module._worker_loop

    @functools.wraps(real)
    def worker_loop(*args: Any, **kwargs: Any) -> Any:
        if session.is_helper():
            loaders.publish_stack()
        return real(*args, **kwargs)

    module._worker_loop = worker_loop


def compiler(dynamo: Any) -> None:
    # Otherwise Dynamo would compile our kernels and hooks along with the program.
    dynamo.trace_rules.add(__package__)
    handler = type(dynamo.callback_handler)
    if not hasattr(handler, "install_callbacks"):
        return
    real = handler.install_callbacks

    # Registered callbacks would not do: `torch.compiler.reset()` removes them.
    @contextmanager
    def install_callbacks(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with session.phase("compile"), real(*args, **kwargs) as value:
            yield value

    handler.install_callbacks = install_callbacks


def _as_phase(
    owner: Any, phase: str, *names: str, when: Callable[..., bool] = lambda *_, **__: True
) -> None:
    def wrap(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            now = session.active()
            # Only the training thread's work is a phase: another thread's does not delay a step.
            if now is None or now.thread != threading.get_ident() or not when(*args, **kwargs):
                return real(*args, **kwargs)
            with now.phase(phase):
                return real(*args, **kwargs)

        return wrapper

    for name in names:
        if hasattr(owner, name):
            setattr(owner, name, wrap(getattr(owner, name)))
