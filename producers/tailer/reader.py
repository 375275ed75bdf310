"""The bytes of one growing file, whatever happens to its name or its length."""

import errno
import os
import time
from contextlib import suppress

from rankwatch.producers.tailer.discovery import Inode, inode_of

NUL_DOUBT_NS = 1_000_000_000
_HOLE = bytes(8)
_OVERLAP_BYTES = 1024
_SETTLED_NS = 60_000_000_000


class Rewritten(Exception):
    """The file no longer holds the bytes that were read from it."""


class Reader:
    """Reads up to the size that `look` last saw. It may be closed at any time, and reopens."""

    def __init__(self, path: str, inode: Inode) -> None:
        self.path = path
        self.size = 0
        self.mtime_ns = 0
        self.deleted = False
        self.inode = inode
        self._descriptor: int | None = None
        self.rewind()

    def rewind(self) -> None:
        self.offset = 0
        self._overlap = b""
        self._trusted_size = 0
        self._doubt: tuple[int, int] | None = None

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    @property
    def unread(self) -> int:
        return max(0, self.size - self.offset)

    @property
    def age_ns(self) -> int:
        return min(max(0, time.time_ns() - self.mtime_ns), 2**62)

    def look(self) -> bool:
        """Notes the file's size, and says whether the file changed. Raises Rewritten or OSError."""
        status = self._stat()
        changed = (status.st_size, status.st_mtime_ns) != (self.size, self.mtime_ns)
        # A size below the offset may be a stale cache, so only the content proves a truncation.
        if changed and self.offset and status.st_size <= self.offset:
            self.verify()
        self.size, self.mtime_ns = status.st_size, status.st_mtime_ns
        self.deleted = status.st_nlink == 0
        return changed

    def revalidate(self) -> None:
        """NFS shows another host's writes at an open, or else when its cache expires."""
        with suppress(OSError):
            os.close(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK))

    def verify(self) -> None:
        """Raises Rewritten unless the bytes before the offset are those that were read."""
        self._following(0)

    def peek(self, offset: int, count: int) -> bytes:
        try:
            return os.pread(self._open(), count, offset)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            self.close()
            return os.pread(self._open(), count, offset)

    def read(self, most: int, now_ns: int) -> bytes:
        """The next bytes, or none if they are in doubt. Raises Rewritten or OSError."""
        data = self._following(min(most, self.unread))
        if not data:
            self.size = self.offset
        data = self._before_doubt(data, now_ns)
        self.offset += len(data)
        self._overlap = (self._overlap + data[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        return data

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _following(self, count: int) -> bytes:
        # One read for the check and the news, so that no truncation fits between them.
        known = len(self._overlap)
        data = self.peek(self.offset - known, known + count)
        if not data.startswith(self._overlap):
            raise Rewritten
        return data[known:]

    def _before_doubt(self, data: bytes, now_ns: int) -> bytes:
        """On NFS, bytes that are not yet flushed read as NULs. Those get a moment to fill in."""
        if self._doubt and now_ns - self._doubt[1] >= NUL_DOUBT_NS:
            self._trusted_size, self._doubt = self._doubt[0], None
        hole = data.find(_HOLE, max(0, self._trusted_size - self.offset)) if 0 in data else -1
        if hole < 0 or self.age_ns > _SETTLED_NS:
            return data
        self._doubt = self._doubt or (self.size, now_ns)
        return data[:hole]

    def _stat(self) -> os.stat_result:
        if self._descriptor is not None:
            try:
                return os.fstat(self._descriptor)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
                self.close()
        return self._ours(os.stat(self.path))

    def _open(self) -> int:
        if self._descriptor is None:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                self._ours(os.fstat(descriptor))
            except OSError:
                os.close(descriptor)
                raise
            self._descriptor = descriptor
        return self._descriptor

    def _ours(self, status: os.stat_result) -> os.stat_result:
        if inode_of(status) != self.inode:
            raise FileNotFoundError(errno.ENOENT, "another file has taken its name", self.path)
        return status
