"""Learns when and how a rank dies, from a process that is not its parent.

Linux 6.15 keeps the wait status for whoever holds a pidfd. Before that, it is only in
/proc/PID/stat, from when the process starts to exit until its parent reaps it. A pidfd or a closed
pipe wakes us at the very end of that time, and a parent that is already waiting often wins the
race. So the rank also holds a robust mutex in shared memory. The kernel releases that at the start
of the exit, before the slow work of freeing the rank's memory.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import select
import struct
import threading
import time
from contextlib import suppress
from typing import Any

_PF_EXITING, _PF_SIGNALED = 0x4, 0x400
_MFD_CLOEXEC = 0x1
_SIGKILL_PENDING = 1 << 8
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 0x8
_PIDFD_INFO = struct.Struct("=Q52xi")
"""`mask` and `exit_code` of the kernel's `struct pidfd_info`."""
_LONGEST_EXIT_S = 1.0
"""A GPU driver can hold up the end of a dead process for minutes, so we do not wait for it."""
# Fields of /proc/PID/stat, numbered as in proc(5).
_STATE, _FLAGS, _THREADS, _RSS, _STACK, _PENDING, _EXIT_CODE = 3, 9, 20, 24, 28, 31, 52


def memory_file(name: str) -> int:
    """`os.memfd_create`, which conda's builds of Python lack."""
    import ctypes

    fd = int(ctypes.CDLL(None).memfd_create(name.encode(), _MFD_CLOEXEC))
    if fd < 0:
        raise OSError("cannot create a file in memory")
    return fd


def hold_mutex() -> int:
    """In the rank: locks a robust mutex for good. Returns its memory as a descriptor, or -1."""
    with suppress(ImportError, AttributeError, OSError):
        import ctypes

        fd = memory_file("rankwatch")
        os.ftruncate(fd, mmap.PAGESIZE)
        libc, mutex = _map(fd)
        attributes = ctypes.create_string_buffer(64)
        if not (
            libc.pthread_mutexattr_init(attributes)
            or libc.pthread_mutexattr_setpshared(attributes, 1)
            or libc.pthread_mutexattr_setrobust(attributes, 1)
            or libc.pthread_mutex_init(mutex, attributes)
            or libc.pthread_mutex_lock(mutex)
        ):
            return fd
        os.close(fd)
    return -1


def _map(fd: int) -> tuple[Any, Any]:
    """Python's own mmap would be unmapped at shutdown, while the C library still points to it."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    size, access = ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, size, access, mmap.MAP_SHARED, fd, ctypes.c_long(0))
    if address == ctypes.c_void_p(-1).value:
        raise OSError("cannot map the mutex")
    return libc, ctypes.c_void_p(address)


class RankProcess:
    """In the companion: the state of the rank, as of the last `look`."""

    def __init__(self, pid: int, mutex: int) -> None:
        self.dying = self.ended = False
        self.resident_bytes = 0
        self._pid, self._mutex = pid, mutex
        self._status: int | None = None
        self._exiting_since: float | None = None
        self._stat = self._pidfd = -1
        self._shows_status = False
        # Unlike the pid, neither descriptor can come to mean another process.
        with suppress(OSError):
            self._stat = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
            # Where the kernel hides the exit code from us, it shows 0 for it and for the stack.
            self._shows_status = self._fields().get(_STACK, b"0") != b"0"
        with suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)
        released, self._released = os.pipe()
        self.wakers = [released] if self._pidfd < 0 else [released, self._pidfd]
        """Descriptors that become readable, for good, when it is time to `look`."""

    @property
    def is_visible(self) -> bool:
        """Whether a process that is exiting can be told from one that runs."""
        return self._shows_status

    def watch_mutex(self) -> None:
        """The mutex is also released by an exec or the end of one thread, so it proves nothing."""

        def wait() -> None:
            with suppress(ImportError, AttributeError, OSError):
                libc, mutex = _map(self._mutex)
                libc.pthread_mutex_lock(mutex)
                self._take_status(self._fields())
                os.write(self._released, b"x")

        if self._mutex >= 0:
            threading.Thread(target=wait, daemon=True).start()

    def look(self) -> None:
        try:
            if self._stat < 0:
                os.kill(self._pid, 0)
            else:
                self._interpret(self._fields())
        except ProcessLookupError:
            self.ended = True
        except PermissionError:
            pass
        self.ended = self.ended or self._pidfd_is_readable()
        self.dying = self.dying or self.ended

    def death(self) -> dict[str, Any] | None:
        """`code` or `signal`, once it has ended. None where the kernel no longer tells."""
        status = self._kept_status()
        status = self._status if status is None else status
        if status is None:
            return None
        if os.WIFSIGNALED(status):
            return {"signal": os.WTERMSIG(status)}
        return {"code": os.WEXITSTATUS(status)}

    def _fields(self) -> dict[int, bytes]:
        after_name = os.pread(self._stat, 4096, 0).rpartition(b")")[2]
        if not after_name:
            raise ProcessLookupError
        return dict(enumerate(after_name.split(), _STATE))

    def _take_status(self, fields: dict[int, bytes]) -> None:
        if self._shows_status and int(fields[_FLAGS]) & _PF_EXITING and _EXIT_CODE in fields:
            status = int(fields[_EXIT_CODE])
            # The flag is set before the status, and the status before the memory is given up.
            if status or fields[_RSS] == b"0":
                self._status = status

    def _interpret(self, fields: dict[int, bytes]) -> None:
        self._take_status(fields)
        self.dying = bool(
            int(fields[_FLAGS]) & (_PF_EXITING | _PF_SIGNALED)
            or int(fields[_PENDING]) & _SIGKILL_PENDING
        )
        self.resident_bytes = int(fields[_RSS]) * mmap.PAGESIZE or self.resident_bytes
        # The main thread is a zombie as soon as it ends, while other threads may still write.
        self.ended = self.ended or (fields[_STATE] in (b"Z", b"X") and int(fields[_THREADS]) <= 1)
        if self._status:
            self._exiting_since = self._exiting_since or time.monotonic()
            self.ended = self.ended or time.monotonic() - self._exiting_since > _LONGEST_EXIT_S

    def _pidfd_is_readable(self) -> bool:
        if self._pidfd < 0:
            return False
        poll = select.poll()
        poll.register(self._pidfd, select.POLLIN)
        return bool(poll.poll(0))

    def _kept_status(self) -> int | None:
        info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        with suppress(OSError, ValueError):
            fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, info)
            mask, status = _PIDFD_INFO.unpack(info)
            if mask & _PIDFD_INFO_EXIT:
                return int(status)
        return None
