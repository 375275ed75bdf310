"""The floor: the CPU time of a bare `orjson.loads` on each line of a backlog's files.

On a shared machine a core's speed may halve from one second to the next, so a floor that is timed
before or after a program says little about it. It is timed meanwhile, in turns on the same core.
"""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import harmonic_mean
from threading import Event

import orjson

_TURN_LINES = 10_000
_PAUSE_S = 0.04


@dataclass
class Floor:
    line_s: float = 0
    """For one line, at the core's mean speed."""


@contextmanager
def floor_beside(pid: int, folder: Path) -> Iterator[Floor]:
    """Binds a process to one core, and times the floor there for as long as the block runs."""
    for path in folder.iterdir():
        path.read_bytes()  # Into the page cache, so that neither side pays for the disk.
    core, floor, done = {max(os.sched_getaffinity(0))}, Floor(), Event()
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), core)

    def take_turns() -> float:
        os.sched_setaffinity(0, core)  # Of this thread alone.
        turns_s = []
        for turn_s in _turns(folder):
            turns_s.append(turn_s)
            if done.wait(_PAUSE_S):
                break
        return harmonic_mean(turns_s)

    with ThreadPoolExecutor(1) as pool:
        timing = pool.submit(take_turns)
        try:
            yield floor
        finally:
            done.set()
        floor.line_s = timing.result()


def _turns(folder: Path) -> Iterator[float]:
    """The CPU time for a line, over each further stretch of the files."""
    loads = orjson.loads
    for path in cycle(sorted(folder.iterdir())):
        with path.open("rb") as file:
            while True:
                began = time.thread_time()
                for line in islice(file, _TURN_LINES):
                    loads(line)
                took_s = time.thread_time() - began
                if not file.peek(1):
                    break  # The last stretch is of unknown length.
                yield took_s / _TURN_LINES
