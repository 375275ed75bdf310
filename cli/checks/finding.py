"""The result of one check, and a way to stop waiting for one."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, TypeVar

from rankwatch.errors import RankwatchError

T = TypeVar("T")

PATIENCE_S = 15


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    status: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    fix: str | None = None
    exit_code: int = 0


def failure(check: str, error: RankwatchError) -> Finding:
    """Our errors read `cause: remedy`."""
    cause, colon, remedy = str(error).rpartition(": ")
    if not colon:
        return Finding(check, "failed", remedy, None, error.exit_code)
    return Finding(check, "failed", cause, remedy, error.exit_code)


async def in_thread(call: Callable[[], T]) -> T:
    """Raises asyncio.TimeoutError after PATIENCE_S. A stuck call does not delay the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wait_for(asyncio.wrap_future(future), PATIENCE_S)
