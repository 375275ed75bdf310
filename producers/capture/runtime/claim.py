"""Gives a rank a trace file that no live rank of another job with the same name is using.

A rank locks a hidden file beside its trace. POSIX locks end with their process and are not
inherited by a fork, so a restarted rank gets its old name again, and with it the same size cap.
"""

from __future__ import annotations

import errno
import fcntl
import itertools
import json
import os
from contextlib import suppress

_FRESH_S = 10.0
"""A live rank writes a heartbeat twice a second."""
_PEEK_BYTES = 8192

_held: list[int] = []


def claim(path: str, host: str) -> str:
    """`rank3.jsonl` if it is free, else `rank3-2.jsonl` and so on. Gives up any earlier claim."""
    while _held:
        with suppress(OSError):
            os.close(_held.pop())
    stem, extension = os.path.splitext(path)
    with suppress(OSError):  # The trace will meet the same error, and report it.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        for number in itertools.count(1):
            candidate = path if number == 1 else f"{stem}-{number}{extension}"
            if _take(candidate, host):
                return candidate
    return path


def _take(path: str, host: str) -> bool:
    folder, name = os.path.split(path)
    lock_path = os.path.join(folder, f".{name}.lock")
    try:
        fd = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:
        if os.path.exists(lock_path):
            return False  # It is another user's.
        raise
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Some shared file systems grant a lock once on each host.
        free = not _is_being_written(path, fd, unless_by=host)
    except OSError as error:
        has_no_locks = error.errno not in (errno.EAGAIN, errno.EACCES)
        free = has_no_locks and not _is_being_written(path, fd, unless_by=None)
    if free:
        _held.append(fd)
    else:
        os.close(fd)
    return free


def _is_being_written(path: str, lock: int, unless_by: str | None) -> bool:
    """Whether the trace has no last record yet, and has just been written to."""
    with suppress(OSError, ValueError, AttributeError), open(path, "rb") as file:
        if unless_by and json.loads(file.readline(_PEEK_BYTES)).get("host") == unless_by:
            return False
        status = os.fstat(file.fileno())
        file.seek(max(0, status.st_size - _PEEK_BYTES))
        last_line = file.read().rstrip().rpartition(b"\n")[2]
        if last_line.startswith((b'{"ev":"exit"', b'{"ev":"off"')):
            return False
        os.utime(lock)  # The file system's clock may differ from this host's.
        return os.fstat(lock).st_mtime - status.st_mtime < _FRESH_S
    return False
