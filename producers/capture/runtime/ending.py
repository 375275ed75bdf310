"""Learns how the process ends, without changing how it does.

Three pipes lead to the witness. `news` says which file is the trace and what has been written, and
closes with the process. faulthandler writes to `signalled` on SIGTERM, in C, and then passes the
signal to whatever would have had it. The C library writes the exit code to `status`.
"""

from __future__ import annotations

import faulthandler
import functools
import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any


class Ending:
    def __init__(self, finish: Callable[[], None]) -> None:
        """`finish` is called before `os._exit`, which runs no exit handler."""
        self._code = 0
        self._pid = os.getpid()
        self._earlier_error = getattr(sys, "last_value", None)
        news, self._news = os.pipe()
        self._was_signalled, self._signalled = os.pipe()
        status, self._status = os.pipe()
        for fd in (self._news, self._signalled):
            os.set_blocking(fd, False)
        # All reading ends stay open here, so that a dead witness cannot cause a SIGPIPE.
        with suppress(OSError, subprocess.SubprocessError):
            _start_witness(news, self._was_signalled, status)
        with suppress(ImportError, AttributeError, OSError):
            _write_status_at_exit(self._status)
        self._watch_exits(finish)
        self._watch_sigterm()

    def moved(self, path: str | None) -> None:
        with suppress(OSError):
            self._tell(path=path, inode=path and os.stat(path).st_ino)

    def uncaught(self) -> BaseException | None:
        """The exception that is ending the program."""
        error: BaseException | None = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def conclude(self) -> dict[str, int]:
        """The exit record as far as it is known now. The witness corrects it where it is wrong."""
        ending = {"code": self._code}
        if (error := self.uncaught()) is not None:
            ending = {"signal": 2} if isinstance(error, KeyboardInterrupt) else {"code": 1}
        poll = select.poll()
        poll.register(self._was_signalled, select.POLLIN)
        if poll.poll(0):
            ending["signal"] = int(signal.SIGTERM)
        self._tell(written=ending)
        return ending

    def disown(self) -> None:
        """In a forked child, whose signals and exit code are not the rank's."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for fd in (self._news, self._signalled, self._status):
            os.dup2(nowhere, fd, inheritable=False)
        os.close(nowhere)

    def _tell(self, **news: object) -> None:
        with suppress(OSError):
            os.write(self._news, json.dumps(news).encode() + b"\n")

    def _watch_exits(self, finish: Callable[[], None]) -> None:
        real_exit, real_hard_exit = sys.exit, os._exit

        @functools.wraps(real_exit)
        def soft_exit(status: Any = None, /) -> Any:
            if threading.current_thread() is threading.main_thread():
                self._code = status & 0xFF if isinstance(status, int) else int(status is not None)
            real_exit(status)

        @functools.wraps(real_hard_exit)
        def hard_exit(status: int) -> Any:
            with suppress(Exception):
                if os.getpid() == self._pid:
                    self._code = status & 0xFF
                    finish()
            real_hard_exit(status)

        sys.exit, os._exit = soft_exit, hard_exit

    def _watch_sigterm(self) -> None:
        # `signal.signal` looks this function up at each call, however it was imported itself.
        module: Any = import_module("_signal")
        real = module.signal

        @functools.wraps(real)
        def set_handler(number: int, handler: Any, /) -> Any:
            if number != signal.SIGTERM or os.getpid() != self._pid:
                return real(number, handler)
            previous = real(number, handler)
            # Unregistering brings back the handler that faulthandler first found.
            faulthandler.unregister(signal.SIGTERM)
            real(number, handler)
            self._listen()
            return previous

        module.signal = set_handler
        if callable(signal.getsignal(signal.SIGTERM)) or not _is_caught(signal.SIGTERM):
            self._listen()

    def _listen(self) -> None:
        if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
            faulthandler.register(signal.SIGTERM, self._signalled, all_threads=False, chain=True)
            # faulthandler restarts system calls, which would delay the program's own handler.
            signal.siginterrupt(signal.SIGTERM, True)


def _is_caught(number: int) -> bool:
    """Whether any handler is set, such as the program's own use of faulthandler."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def _start_witness(*fds: int) -> None:
    script = os.path.join(os.path.dirname(__file__), "witness.py")
    subprocess.run(
        [sys.executable, "-I", "-S", script, *map(str, fds)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=fds,
        start_new_session=True,
        timeout=30,
    )


def _write_status_at_exit(fd: int) -> None:
    """glibc calls an `on_exit` function with the status and a pointer, just what `fputc` takes."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    if stream := libc.fdopen(fd, b"w"):
        libc.on_exit(libc.fputc, ctypes.c_void_p(stream))
