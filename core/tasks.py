"""Running asyncio jobs side by side, and with a time limit."""

import asyncio
import sys
from collections.abc import Awaitable

# Catch `asyncio.TimeoutError` around it: before Python 3.11 that is not the builtin TimeoutError.
if sys.version_info >= (3, 11):
    from asyncio import timeout
else:
    from async_timeout import timeout

__all__ = ["first_to_end", "timeout"]


async def first_to_end(*jobs: Awaitable[object]) -> None:
    """Run `jobs` until one ends, then cancel the rest and wait for their clean-up.

    Unlike a TaskGroup, it raises a job's error as it is, so that it reaches the user as one line.
    """
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
