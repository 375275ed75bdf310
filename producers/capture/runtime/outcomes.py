"""Whether a call that is over has failed.

A Work is also completed by an error, and CUDA events also fire behind a kernel that was aborted.
`Work.is_success()` raises on NCCL, `exception()` is deprecated, and NCCL's `get_future()` succeeds
at the enqueue, so none of them tells.
"""

from __future__ import annotations

from typing import Any

SUCCESS, TIMEOUT = 0, 1
_FAILURES = {1: "timed out", 2: "had a communication error", 3: "had an error on another rank"}
"""By the values of torch's WorkResult and ErrorType, which agree."""


class NcclError(Exception):
    """NCCL has failed a call."""

    def __init__(self, outcome: int) -> None:
        super().__init__(f"NCCL {_FAILURES.get(outcome, 'failed')}")


def host_failure(work: Any) -> Exception | None:
    try:
        future = work.get_future()
    except RuntimeError:
        return None
    try:
        if future.done():
            future.value()
    except RuntimeError as error:
        return error
    return None


def result_of(work: Any) -> Any:
    """The future of NCCL's WorkResult, which holds no tensors. None where there is none."""
    try:
        return work.get_future_result()
    except (AttributeError, RuntimeError):
        return None


def device_outcome(result: Any, group: Any, device: Any) -> int | None:
    """A WorkResult, or None where torch cannot say.

    An error is marked before it completes the Work or aborts the kernel. Success is marked only at
    the watchdog's next round, and calls behind a failed one may never be marked: their group is.
    """
    if result is not None and result.done():
        return int(result.value())
    try:
        return int(backend_of(group, device).get_error())
    except (AttributeError, RuntimeError):
        return None if result is None else SUCCESS


def backend_of(group: Any, device: Any) -> Any:
    """None where the group has none for this device."""
    try:
        backend = group._get_backend(device)
    except (AttributeError, RuntimeError):
        return None
    return getattr(backend, "wrapped_pg", backend)
