"""Learns how the process ends, without changing how it does.

These pipes connect the rank with its companion (`companion.py`):

news: the rank says which file is its trace, that it makes progress or what it sees while it makes
    none, and what exit it has written.
requests: one for each signal that asks a process to stop. faulthandler writes to it in C, even
    while the rank is stuck, and then passes the signal to whatever would have had it.
answers: the companion says which request is in force, as one byte. 0 means none.
status: the C library writes the exit code.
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
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from .process import hold_mutex
from .stacks import error_note

_REQUESTS_TO_STOP = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_COMPANION = "import sys; sys.path.append({0!r}); from {1}.companion import main; main()"


class Ending:
    def __init__(self, finish: Callable[[], None]) -> None:
        """`finish` is called before `os._exit`, which runs no exit handler."""
        self._code = 0
        self._handled: dict[str, Any] | None = None
        """The note for an exception that was caught only to exit with a failure."""
        self._pid = os.getpid()
        self._earlier_error = getattr(sys, "last_value", None)
        news, self._news = os.pipe()
        status, self._status = os.pipe()
        self._answers, answers = os.pipe()
        self._requests = {int(number): os.pipe() for number in _REQUESTS_TO_STOP}
        self._writers = [self._news, *(writer for _, writer in self._requests.values())]
        for fd in (*self._writers, self._answers, answers):
            os.set_blocking(fd, False)
        # All reading ends stay open here, so that a dead companion cannot cause a SIGPIPE.
        with suppress(OSError, subprocess.SubprocessError):
            requests = {number: reader for number, (reader, _) in self._requests.items()}
            _start_companion(requests, news=news, status=status, answers=answers)
        with suppress(ImportError, AttributeError, OSError):
            _write_status_at_exit(self._status)
        self._watch_exits(finish)
        self._watch_requests()

    def moved(self, path: str | None) -> None:
        with suppress(OSError):
            self.tell(path=path, inode=path and os.stat(path).st_ino)

    def set_work_done(self, done: bool) -> None:
        """Once the default process group is destroyed, a SIGKILL only clears the process away."""
        self.tell(work_done=done)

    def error(self) -> dict[str, Any] | None:
        """The note for the exception that is ending the program."""
        error = self._uncaught()
        if isinstance(error, Exception):
            return error_note(error)
        return self._handled if self._code else None

    def _uncaught(self) -> BaseException | None:
        error: BaseException | None = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def conclude(self) -> dict[str, int]:
        """The exit record as far as it is known now. The companion corrects it if need be."""
        ending = {"code": self._code}
        if (error := self._uncaught()) is not None:
            ending = {"signal": 2} if isinstance(error, KeyboardInterrupt) else {"code": 1}
        if request := self._request():
            ending["signal"] = request
        self.tell(written=ending)
        return ending

    def disown(self) -> None:
        """In a forked child, whose signals and exit code are not the rank's."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for fd in (*self._writers, self._status):
            os.dup2(nowhere, fd, inheritable=False)
        os.close(nowhere)

    def _request(self) -> int:
        """The signal that has asked the rank to stop, or 0."""
        for number, (reader, _) in self._requests.items():
            poll = select.poll()
            poll.register(reader, select.POLLIN)
            if poll.poll(0):
                return number  # The companion has not read it yet.
        with suppress(OSError, IndexError):
            return os.read(self._answers, 1 << 20)[-1]
        return 0

    def tell(self, **news: object) -> None:
        with suppress(OSError):
            os.write(self._news, json.dumps(news).encode() + b"\n")

    def _keep_handled_error(self) -> None:
        """`mp.spawn` and Hydra catch a rank's exception, and exit from inside the handler."""
        error = sys.exc_info()[1]
        if isinstance(error, Exception):
            with suppress(Exception):
                self._handled = error_note(error)

    def _watch_exits(self, finish: Callable[[], None]) -> None:
        real_exit, real_hard_exit, real_print = sys.exit, os._exit, traceback.print_exc

        @functools.wraps(real_print)
        def print_exc(*args: Any, **kwargs: Any) -> None:
            # A multiprocessing.Process prints its exception, and exits after the handler.
            if sys._getframe(1).f_globals.get("__name__") == "multiprocessing.process":
                self._keep_handled_error()
            real_print(*args, **kwargs)

        @functools.wraps(real_exit)
        def soft_exit(status: Any = None, /) -> Any:
            if threading.current_thread() is threading.main_thread():
                self._code = status & 0xFF if isinstance(status, int) else int(status is not None)
                self._keep_handled_error()
            real_exit(status)

        @functools.wraps(real_hard_exit)
        def hard_exit(status: int) -> Any:
            with suppress(Exception):
                if os.getpid() == self._pid:
                    self._code = status & 0xFF
                    self._keep_handled_error()
                    finish()
            real_hard_exit(status)

        sys.exit, os._exit, traceback.print_exc = soft_exit, hard_exit, print_exc

    def _watch_requests(self) -> None:
        # `signal.signal` looks this function up at each call, however it was imported itself.
        module: Any = import_module("_signal")
        real = module.signal

        @functools.wraps(real)
        def set_handler(number: int, handler: Any, /) -> Any:
            if number not in self._requests or os.getpid() != self._pid:
                return real(number, handler)
            previous = real(number, handler)
            # Unregistering brings back the handler that faulthandler first found.
            faulthandler.unregister(number)
            real(number, handler)
            self._listen(number)
            return previous

        module.signal = set_handler
        for number in self._requests:
            if callable(signal.getsignal(number)) or not _is_caught(number):
                self._listen(number)

    def _listen(self, number: int) -> None:
        ignored = signal.getsignal(number) is signal.SIG_IGN
        # `nohup` and `&` ignore the other two, and child programs must inherit that.
        if ignored and number != signal.SIGTERM:
            return
        _, writer = self._requests[number]
        faulthandler.register(number, writer, all_threads=False, chain=not ignored)
        if not ignored:
            # faulthandler restarts system calls, which would delay the program's own handler.
            signal.siginterrupt(number, True)


def _is_caught(number: int) -> bool:
    """Whether any handler is set, such as the program's own use of faulthandler."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def _start_companion(requests: dict[int, int], **pipes: int) -> None:
    code = _COMPANION.format(*os.path.split(os.path.dirname(__file__)))
    mutex = hold_mutex()
    arguments = {"pid": os.getpid(), "requests": list(requests.items()), "mutex": mutex, **pipes}
    subprocess.run(
        [sys.executable, "-I", "-S", "-c", code, json.dumps(arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[fd for fd in (*pipes.values(), *requests.values(), mutex) if fd >= 0],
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
