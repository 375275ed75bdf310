"""Keeps NCCL's logs, which nothing rotates, from filling a pod's volume.

Their middle is freed by punching a hole. That keeps the writer's offset valid, which truncating
would not, and a volume's limit counts blocks.
"""

import ctypes
import logging
import os
import struct
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rankwatch.producers.tailer.discovery import Discovery, Inode

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 16 << 20
KEPT_BYTES = 2 << 20
"""The start of a log stays, since it tells a later reader whose the log is."""
_BLOCK_BYTES = 4096
_PUNCH_HOLE_KEEP_SIZE = 3
_LOOK_EVERY_S = 0.5


class Volume:
    """Works on a thread of its own, so that it goes on when reading has paused or failed."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.positions: Mapping[Inode, int] = {}
        """How far each file has been read."""
        self._discovery = Discovery(paths, None)
        self._lost: dict[Inode, int] = {}
        self._stuck: set[Inode] = set()

    def start(self, stop: threading.Event) -> None:
        def run() -> None:
            while not stop.wait(_LOOK_EVERY_S):
                self.trim()

        threading.Thread(target=run, name="volume", daemon=True).start()

    def trim(self) -> None:
        files = self._discovery.scan()
        self._lost = {inode: lost for inode, lost in self._lost.items() if inode in files}
        self._stuck &= files.keys()
        for inode, path in files.items():
            try:
                if os.stat(path).st_blocks * 512 > MAX_LOG_BYTES and _is_nccl_log(path):
                    self._free(inode, path)
            except FileNotFoundError:
                continue
            except OSError as error:
                if inode not in self._stuck:
                    log.error("cannot keep %s from filling the volume: %s", path, error.strerror)
                self._stuck.add(inode)

    def _free(self, inode: Inode, path: str) -> None:
        try:
            with open(path, "r+b", buffering=0) as file:
                self._punch(inode, path, file.fileno())
        except OSError as error:
            os.unlink(path)
            log.warning(
                "removed %s, since its space cannot be freed (%s); the volume holds it until "
                "its writer ends: let the sidecar's user write to it",
                path,
                error.strerror,
            )

    def _punch(self, inode: Inode, path: str, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        start = os.lseek(descriptor, KEPT_BYTES, os.SEEK_DATA)
        read = min(size, max(start, self.positions.get(inode, 0)))
        overtakes = KEPT_BYTES + size - read > MAX_LOG_BYTES
        # The reader checks the bytes before its position, so a block of them stays.
        end = ((size if overtakes else read) // _BLOCK_BYTES - 1) * _BLOCK_BYTES
        if end > start:
            _punch_hole(descriptor, KEPT_BYTES, end - KEPT_BYTES)
        if overtakes:
            before = self._lost.get(inode, 0)
            lost = self._lost[inode] = before + end - read
            if lost.bit_length() > before.bit_length():  # Each time that it has doubled.
                log.warning("freed %d unread bytes of %s so far, to spare the volume", lost, path)


def prepare(folder: Path) -> None:
    """Creates a folder that a job of any user can write to, and whose files we may then trim."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
    elif folder.stat().st_mode & 0o777 != 0o777:
        return  # Its owner has not opened it to all, so neither do we.
    # A default ACL of rwx for owner, group and others takes the place of the job's umask.
    entries = b"".join(struct.pack("<HHi", tag, 0o7, -1) for tag in (0x01, 0x04, 0x20))
    with suppress(OSError):
        os.setxattr(folder, "system.posix_acl_default", struct.pack("<I", 2) + entries)


def _is_nccl_log(path: str) -> bool:
    with open(path, "rb") as file:
        head = file.read(64 << 10)
    return not head.startswith(b"{") and (b" NCCL INFO " in head or b" NCCL WARN " in head)


def _punch_hole(descriptor: int, offset: int, length: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    span = ctypes.c_int64(offset), ctypes.c_int64(length)
    if libc.fallocate(descriptor, _PUNCH_HOLE_KEEP_SIZE, *span):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
