"""A small process that outlives a rank by a moment, to write down how it ended.

A rank cannot do that alone: a Python handler for SIGTERM would keep it alive while it is stuck in
C, and Python tells no exit handler the exit code. Run as `witness.py NEWS SIGNALLED STATUS`, the
reading ends of the pipes that `ending.py` describes.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any


def _first_byte(fd: int) -> int | None:
    os.set_blocking(fd, False)
    with suppress(BlockingIOError, IndexError):
        return os.read(fd, 1)[0]
    return None


def _testify(news: int, signalled: int, status: int) -> None:
    known: dict[str, Any] = {}
    with open(news, "rb") as lines:
        for line in lines:
            known.update(json.loads(line))
    ending = {"code": _first_byte(status)}
    if _first_byte(signalled) is not None:
        ending["signal"] = int(signal.SIGTERM)
    ending = {key: value for key, value in ending.items() if value is not None}
    if not known.get("path") or ending.items() <= known.get("written", {}).items():
        return
    record = {"ev": "exit", "ts": time.time_ns(), **known.get("written", {}), **ending}
    fd = os.open(known["path"], os.O_WRONLY | os.O_APPEND)
    if os.fstat(fd).st_ino == known["inode"]:
        os.write(fd, json.dumps(record, separators=(",", ":")).encode() + b"\n")


if __name__ == "__main__":
    # Slurm signals every process of a job.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # As an orphan it is never in the way of a program that waits for all its children.
    if os.fork() == 0:
        _testify(*map(int, sys.argv[1:]))
