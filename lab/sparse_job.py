"""Writes the traces of a plain data-parallel job: steps of a second, with four blocking calls."""

import random

import orjson

from lab.dense_job import NODE_RANKS
from rankwatch.units import SECOND

CALLS = 4
_MS = SECOND // 1000


def write_job(folder, ranks, steps, start_ns, slow_rank=None):
    """Like `dense_job.write_job`."""
    chance = random.Random(1)
    traces = [[] for _ in range(ranks)]
    now_ns = start_ns
    for step in range(steps):
        first = step * (CALLS + 1)
        for trace in traces:
            trace.append((now_ns, "B", {"id": first, "cat": "step", "name": "step", "step": step}))
        for call in range(CALLS):
            begin = {"id": first + 1 + call, "cat": "coll", "name": "all_reduce", "group": "world"}
            begin |= {"seq": step * CALLS + call, "bytes": 25 << 20, "dtype": "float32"}
            for rank, trace in enumerate(traces):
                pace = 1.3 if rank == slow_rank and step >= steps // 3 else 1
                trace.append(
                    (now_ns + int(225 * _MS * pace * chance.uniform(0.98, 1.02)), "B", begin)
                )
            now_ns = max(trace[-1][0] for trace in traces) + 20 * _MS
            for trace in traces:
                trace.append((now_ns - chance.randrange(_MS), "E", {"id": begin["id"]}))
        for trace in traces:
            trace.append((now_ns, "E", {"id": first}))
    lines = 0
    for rank, trace in enumerate(traces):
        who = {"v": 1, "rank": rank, "world": ranks, "job": "sparse", "proc": f"p{rank}"}
        head = [
            (start_ns, "meta", who | {"host": f"node-{rank // NODE_RANKS}"}),
            (start_ns, "group", {"group": "world", "ranks": [[0, ranks, 1]]}),
        ]
        beats = [(ts, "hb", {}) for ts in range(start_ns + _MS, now_ns, SECOND // 2)]
        records = [*head, *sorted(trace + beats, key=lambda r: r[0]), (now_ns, "exit", {"code": 0})]
        text = b"".join(
            orjson.dumps({"ev": ev, "ts": ts, **more}) + b"\n" for ts, ev, more in records
        )
        (folder / f"rank{rank}.jsonl").write_bytes(text)
        lines += len(records)
    return lines
