"""Running several endless jobs side by side."""

import asyncio
from collections.abc import Awaitable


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
