"""Saves a rank's threads and Flight Recorder when `run --on-hang stop` is about to end it.

torch's dump holds the GIL, and on NCCL it queries the device. So nobody asks for it before the job
has been given up, and it runs in a thread of its own, after the stacks are safe.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from .stacks import places_of

EVIDENCE = ".evidence"
"""In the trace folder. It is hidden, so that its dumps are not read as traces."""
_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_LOOK_EVERY_S = 0.9
_MAX_REQUEST_BYTES = 1 << 16
_MAX_THREADS_CHARS = 1 << 17


def request_path(traces: str, job: str | None, launch: str | None) -> str:
    """The request is JSON: the `folder` beside it, the `procs` it asks, and `max_bytes` a dump."""
    key = hashlib.sha256(ascii((job, launch)).encode()).hexdigest()[:16]
    return os.path.join(traces, EVIDENCE, f".request-{key}")


def answer_path(folder: str, rank: int) -> str:
    return os.path.join(folder, ".answered", str(rank))


class Dumps:
    def __init__(self, torch: Any, meta: dict[str, Any], traces: str) -> None:
        self._torch, self._rank, self._proc = torch, meta["rank"], meta["proc"]
        self._request = request_path(traces, meta.get("job"), meta.get("launch"))
        self._answered: str | None = None
        self._due = 0.0

    def look(self, now: float) -> None:
        """Call it only while the rank stands still. It never raises."""
        if now < self._due:
            return
        self._due = now + _LOOK_EVERY_S
        with suppress(Exception):
            evidence = os.path.dirname(self._request)
            os.close(os.open(evidence, os.O_RDONLY))  # NFS then forgets that a name was missing.
            with open(self._request, "rb") as file:
                request = json.loads(file.read(_MAX_REQUEST_BYTES))
            folder = os.path.join(evidence, os.path.basename(request["folder"]))
            if self._proc in request["procs"] and folder != self._answered:
                self._answered = folder
                args = folder, request["max_bytes"]
                saver = threading.Thread(target=self._save, args=args, name="rankwatch-dump")
                saver.daemon = True
                saver.start()

    def _save(self, folder: str, max_bytes: int) -> None:
        with suppress(Exception):
            _write(os.path.join(folder, "threads", f"rank{self._rank}.txt"), _threads())
        for backend, function in _RECORDERS.items():
            with suppress(Exception):  # This torch may lack the function.
                # Stack traces would be symbolised under the recorder's lock, which can take long.
                dump = getattr(self._torch._C._distributed_c10d, function)(includeStackTraces=False)
                if b"profiling_name" in dump and len(dump) <= max_bytes:
                    name = f"rank_{self._rank}"
                    _write(os.path.join(folder, f"flight-recorder-{backend}", name), dump)
        with suppress(OSError):
            _write(answer_path(folder, self._rank), b"")


def _threads() -> bytes:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {ident: places_of(frame) for ident, frame in sys._current_frames().items()}
    lines = []
    for ident in sorted(stacks, key=lambda ident: ident != threading.main_thread().ident):
        name = names.get(ident, str(ident))
        if not name.startswith("rankwatch-"):
            lines.append(f"Thread {name}, innermost first:\n")
            lines += [f"  {path}:{line} in {function}\n" for path, line, function in stacks[ident]]
    return "".join(lines)[:_MAX_THREADS_CHARS].encode(errors="replace")


def _write(path: str, data: bytes) -> None:
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(path))
    with open(path, "wb") as file:
        file.write(data)
