"""A two-rank job as its producer would report it, for tests of the agents."""

import asyncio
import time

from rankwatch.batches import Batch, Chunk
from rankwatch.events import Begin, End, Group, Meta

STEPS = 10
SPANS = 2 * 2 * STEPS
_STEP_NS = 100_000_000


def stuck_job(idle_s):
    """All of a job whose rank 0 has waited `idle_s` for rank 1, after some healthy steps."""
    start = time.time_ns() - int(idle_s * 1e9) - STEPS * _STEP_NS
    chunks = []
    for rank in (0, 1):
        meta = Meta(start, 1, rank, proc=f"p{rank}", job="stuck", world=2, host="node")
        events = [meta, Group(start, "world", [0, 1])]
        for step in range(STEPS + 1):
            ts, span = start + step * _STEP_NS, 2 * step
            events += [
                Begin(ts, span, "step", "step", step=step),
                Begin(ts + 1000, span + 1, "coll", "all_reduce", group="world", seq=step),
                End(ts + 2000, span + 1),
                End(ts + _STEP_NS, span),
            ]
        del events[-2 - rank :]
        chunks.append(Chunk(meta, f"rank{rank}", 0, events, idle_ns=int(idle_s * 1e9)))
    return Batch("stuck", "node", chunks)


def later(batch, idle_s):
    """The heartbeat that follows `batch` when nothing more is written."""
    idle_ns = int(idle_s * 1e9)
    chunks = [Chunk(c.meta, c.file, len(c.events), idle_ns=idle_ns) for c in batch.chunks]
    return Batch(batch.job, batch.host, chunks)


async def until(condition, what, timeout_s=60):
    """Polls without blocking the loop, and returns the first true result."""
    deadline = time.monotonic() + timeout_s
    while True:
        result = condition()
        if result := await result if asyncio.iscoroutine(result) else result:
            return result
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        await asyncio.sleep(0.05)
