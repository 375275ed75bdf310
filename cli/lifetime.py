"""How the long-running commands start and stop."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from rankwatch.errors import ServiceError
from rankwatch.security import RefusedError

log = logging.getLogger(__name__)

T = TypeVar("T")
SERVICE_WAIT_S = 30
_STOP_S = 20  # Kubernetes kills after 30.


async def once_reachable(attempt: Callable[[], Awaitable[T]], wait_s: float = SERVICE_WAIT_S) -> T:
    """Repeat `attempt` while a service is missing, since all parts may be started together."""
    deadline = time.monotonic() + wait_s
    told = False
    while True:
        try:
            return await attempt()
        except ServiceError as error:
            if isinstance(error, RefusedError) or time.monotonic() >= deadline:
                raise
            if not told:
                limit = f" up to {wait_s:g} s" if math.isfinite(wait_s) else ""
                log.warning("%s; waiting%s for it", error, limit)
                told = True
        await asyncio.sleep(0.5)


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Run `work`. SIGTERM or Ctrl-C cancels it, and its clean-up gets a bounded time."""
    limit = threading.Timer(_STOP_S, _abandon)
    limit.daemon = True

    async def main() -> None:
        task = asyncio.create_task(work)

        def stop() -> None:
            if not limit.is_alive():
                limit.start()
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(main())
    finally:
        limit.cancel()


def _abandon() -> None:
    log.warning("a service did not answer within %d s of the signal; stopping without it", _STOP_S)
    os._exit(0)
