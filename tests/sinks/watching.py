"""A `watch` as the sinks and Redis see it."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

from rankwatch.sinks.redis.connection import embedded
from rankwatch.sinks.redis.handover import Handover
from tests.sinks.conftest import Installation
from tests.sinks.samples import report
from tests.support.alerting import logged, queue, workers


@asynccontextmanager
async def watching(redis, *changes, path="/traces"):
    """The sinks' side of a `watch`. Leaving it is being killed."""
    own = Installation(embedded(), redis.settings)
    run = Handover(own.client, redis.client, redis.settings, ["slack"], [Path(path)])
    async with workers(own, shared=redis.client):
        for each in changes:
            job = report(each.incident.job, "hung")
            job.status.incidents = [each.incident]
            await redis.publish(job)
        await queue(own, *changes)
        run.follow(changes)
        await logged(redis, len(changes))
        task = asyncio.create_task(run.run())
        try:
            yield run
            assert not task.done()
        finally:
            task.cancel()
            await asyncio.wait([task])


async def notes(redis):
    keys = await redis.client.keys(f"{redis.keys.watch_stem}*")
    return [note for key in keys for note in await redis.client.hvals(key)]
