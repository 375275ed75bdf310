"""The job that `rankwatch demo` watches: real processes that wait for each other and write traces.

Run as `python -m rankwatch.cli.demo_job FOLDER`. Each line on stdin, `RANK FAULT`, sets a rank's
fault. The job ends when stdin does, so it cannot outlive the demo, however that dies.
"""

import enum
import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Array, c_int
from multiprocessing.synchronize import Barrier
from pathlib import Path

import orjson

JOB = "demo"
WORLD = 4
RANKS_PER_HOST = 2
SLOW_FACTOR = 1.7
_DATA_S = 0.005
_COMPUTE_S = 0.14
_HEARTBEAT_S = 0.5


class Fault(enum.IntEnum):
    NONE = 0
    SLOW = 1
    HANG = 2


def host_of(rank: int) -> str:
    return f"node-{rank // RANKS_PER_HOST}"


class _Trace:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._lock = threading.Lock()  # Keeps times in order between a rank and its heartbeat.
        self._ids = itertools.count()

    def write(self, ev: str, **keys: object) -> None:
        with self._lock:
            self._file.write(orjson.dumps({"ev": ev, "ts": time.time_ns(), **keys}) + b"\n")

    @contextmanager
    def span(self, cat: str, name: str, **keys: object) -> Iterator[None]:
        span_id = next(self._ids)
        self.write("B", id=span_id, cat=cat, name=name, **keys)
        yield
        self.write("E", id=span_id)


def _beat(trace: _Trace, launcher: int) -> None:
    while os.getppid() == launcher:
        trace.write("hb")
        time.sleep(_HEARTBEAT_S)
    os._exit(1)  # The launcher was killed before it could end us.


def _train(rank: int, folder: Path, barrier: Barrier, faults: "Array[c_int]") -> None:
    trace = _Trace(folder / f"rank{rank}.jsonl")
    trace.write("meta", v=1, job=JOB, rank=rank, world=WORLD, host=host_of(rank), pid=os.getpid())
    trace.write("group", group="world", ranks=[[0, WORLD, 1]])
    threading.Thread(target=_beat, args=(trace, os.getppid()), daemon=True).start()
    for step in itertools.count():
        with trace.span("step", "step", step=step):
            with trace.span("phase", "data"):
                time.sleep(_DATA_S)
                while faults[rank] == Fault.HANG:
                    time.sleep(_COMPUTE_S)
            factor = SLOW_FACTOR if faults[rank] == Fault.SLOW else 1
            time.sleep(_COMPUTE_S * factor * random.uniform(0.98, 1.02))
            with trace.span("coll", "all_reduce", group="world", seq=step):
                barrier.wait()


def main(folder: Path) -> None:
    # Forking is safe here, with one thread, and needs no resource tracker that would linger.
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(WORLD)
    faults = context.RawArray(c_int, WORLD)
    processes = [
        context.Process(target=_train, args=(rank, folder, barrier, faults), daemon=True)
        for rank in range(WORLD)
    ]
    for process in processes:
        process.start()
    for line in sys.stdin:
        rank, fault = line.split()
        faults[int(rank)] = Fault[fault]
    for process in processes:
        process.kill()
        process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
