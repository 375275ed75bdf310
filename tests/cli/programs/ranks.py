"""Ranks that write native traces as the capture does, without the cost of starting PyTorch.

    ranks.py LAUNCH RANKS [hang|crash|finish]

Runs the given ranks, such as 0,1, of a job of two. Rank 1 meets its fate after 20 steps.
"""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

from rankwatch.producers.capture.runtime.dumps import Dumps

launch, ranks, fate = sys.argv[1:]
job, host = os.environ["RANKWATCH_JOB"], socket.gethostname()
folder = Path(os.environ["RANKWATCH_TRACE_DIR"], job)
folder.mkdir(exist_ok=True)
traces, dumps = {}, []
for rank in map(int, ranks.split(",")):
    path = folder / f"rank{rank}.jsonl"
    path = path.with_stem(f"rank{rank}-2") if path.exists() else path
    traces[rank] = path.open("w", buffering=1)


def write(only, ev, **fields):
    for rank in traces.keys() & set(only):
        print(json.dumps({"ev": ev, "ts": time.time_ns(), **fields}), file=traces[rank])


def stop(number, _):
    write([0, 1], "exit", signal=number)
    os._exit(143)


signal.signal(signal.SIGTERM, stop)
for rank in traces:
    meta = {"job": job, "launch": launch, "host": host, "pid": os.getpid()}
    meta.update(rank=rank, world=2, proc=os.urandom(8).hex())
    write([rank], "meta", v=1, **meta)
    dumps.append(Dumps(None, meta, str(folder.parent)))
write([0, 1], "group", group="world", ranks=[0, 1])
call = {"cat": "coll", "name": "all_reduce", "group": "world"}
for step in range(20):
    write([0, 1], "B", id=2 * step, cat="step", name="step", step=step)
    time.sleep(0.05)
    write([0, 1], "B", id=2 * step + 1, seq=step + 1, **call)
    write([0, 1], "E", id=2 * step + 1)
    write([0, 1], "E", id=2 * step)
    write([0, 1], "hb", id=2 * step + 1)
if fate == "finish":
    write([0, 1], "exit", code=0)
    sys.exit()
write([0, 1], "B", id=40, cat="step", name="step", step=20)
write([0], "B", id=41, seq=21, **call)
if fate == "crash":
    write([1], "exit", code=1)
    write([0], "E", id=41, error="RuntimeError: Connection closed by peer")
    write([0], "exit", code=1)
    sys.exit(7)
while True:
    write([0], "hb", id=41)
    write([1], "hb", id=40)
    for of_rank in dumps:
        of_rank.look(time.monotonic())
    time.sleep(0.5)
