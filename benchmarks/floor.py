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
    # This also brings the files into the page cache, so that neither side pays for the disk.
    lines = {path: path.read_bytes().count(b"\n") for path in sorted(folder.iterdir())}
    core, floor, done = {max(os.sched_getaffinity(0))}, Floor(), Event()
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), core)

    def take_turns() -> float:
        os.sched_setaffinity(0, core)  # Of this thread alone.
        turns_s = []
        for turn_s in _turns(lines):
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


def _turns(lines: dict[Path, int]) -> Iterator[float]:
    """The CPU time for a line, over each further stretch of files with so many lines."""
    loads = orjson.loads
    for path, count in cycle(lines.items()):
        with path.open("rb") as file:
            for left in range(count, 0, -_TURN_LINES):
                began = time.thread_time()
                for line in islice(file, _TURN_LINES):
                    loads(line)
                yield (time.thread_time() - began) / min(left, _TURN_LINES)
