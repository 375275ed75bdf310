"""Finds where the DataLoader worker is that owes the rank a batch.

A thread in each worker keeps the worker's stack in a file in memory, which the rank reads through
/proc. So the rank never signals a worker or waits for one, however the worker was started.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from .process import memory_file
from .stacks import places_of, stack_note

_FILE = "rankwatch-loader"
_REFRESH_S = 1.0
_STALE_S = 3.0
"""A worker that has not refreshed its stack for this long is frozen or holds its GIL."""


class BatchWait:
    """The training thread's wait for `iterator`, which is None while one is being made."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    @property
    def is_first(self) -> bool:
        """Whether the loader is starting. The first batch of each worker counts as its start."""
        workers = getattr(self._iterator, "_num_workers", 0)
        return bool(getattr(self._iterator, "_num_yielded", 0) < max(workers, 1))

    def worker_note(self) -> dict[str, Any] | None:
        iterator = self._iterator
        # These are torch's private attributes, and the training thread may be changing them.
        with suppress(AttributeError, LookupError, TypeError, OSError, ValueError):
            worker = iterator._task_info[iterator._rcvd_idx][0]
            return _read(iterator._workers[worker].pid)
        return None


def publish_stack() -> None:
    """In a worker: keeps the calling thread's stack readable for the rank."""
    with suppress(ImportError, AttributeError, OSError, RuntimeError):
        arguments = memory_file(_FILE), threading.get_ident()
        threading.Thread(target=_publish, args=arguments, name=_FILE, daemon=True).start()


def _publish(fd: int, thread: int) -> None:
    with suppress(Exception):
        while True:
            time.sleep(_REFRESH_S)
            places = places_of(sys._current_frames().get(thread))
            # Beyond the worker's loop, a forked worker has the frames of its parent.
            names = [name for _, _, name in places]
            note = stack_note(places[: names.index("_worker_loop") + 1])
            os.pwrite(fd, json.dumps([time.monotonic(), note]).encode() + b"\n", 0)


def _read(pid: int) -> dict[str, Any] | None:
    for entry in list(os.scandir(f"/proc/{pid}/fd")):
        with suppress(FileNotFoundError):
            if os.readlink(entry.path).startswith(f"/memfd:{_FILE} "):
                with open(entry.path, "rb") as file:
                    written, note = json.loads(file.readline())
                return note if time.monotonic() - written < _STALE_S else None
    return None
