"""The companion: a small process that outlives a rank by a moment, to record how it ended.

A rank cannot do that alone. SIGKILL runs no handler, a Python handler for SIGTERM would keep a rank
alive while it is stuck in C, and Python tells no exit handler the exit code. `ending.py` starts the
companion and describes the pipes between the two.

It also writes the signs of work, since a rank that holds the GIL cannot.
"""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from .memory import MemoryWatch
from .process import RankProcess
from .work import WorkWatch

UNKNOWN_SIGNAL = "unknown"
LONGEST_GRACE_S = 150.0
"""A rank that still makes progress this long after a request to stop is not being stopped."""
_TICK_S = 0.1
_TICK_WHILE_DYING_S = 0.005
_KILLS = (signal.SIGKILL, UNKNOWN_SIGNAL)


class StopRequest:
    """The signal that last asked the rank to stop, for as long as it explains a death."""

    def __init__(self) -> None:
        self.signal = 0
        self._at = 0.0

    def received(self, number: int, now: float) -> None:
        self.signal, self._at = number, now

    def progressed(self, now: float) -> None:
        if now - self._at > LONGEST_GRACE_S:
            self.signal = 0


def exit_record(
    death: dict[str, Any], written: dict[str, Any], request: int, work_done: bool
) -> dict[str, Any] | None:
    """The fields to append, given how the process died and what it wrote itself, if anything."""
    killed = death.get("signal") in _KILLS
    ending = dict(written)
    if "code" in death:
        ending["code"] = death["code"]
    if request:
        ending["signal"] = request
    elif not written:
        ending = {"code": 0} if killed and work_done else death
    elif written == {"code": 0} and not killed:
        ending = death  # Such as a segmentation fault while the interpreter shuts down.
    return None if ending == written else ending


class _Companion:
    def __init__(
        self, pid: int, news: int, status: int, answers: int, requests: list[list[int]], mutex: int
    ) -> None:
        self._rank = RankProcess(pid, mutex)
        self._memory = MemoryWatch(f"/proc/{pid}")
        self._work = WorkWatch(pid, time.monotonic())
        self._news, self._status, self._answers = news, status, answers
        self._requests = {fd: number for number, fd in requests}
        self._request = StopRequest()
        self._known: dict[str, Any] = {}
        self._unread = b""
        self._trace: int | None = None
        self._poll = select.poll()
        for fd in (news, status, *self._requests):
            os.set_blocking(fd, False)
        for fd in (news, *self._requests, *self._rank.wakers):
            self._poll.register(fd, select.POLLIN)

    def run(self) -> None:
        rank, memory = self._rank, self._memory
        rank.watch_mutex()
        connected = True
        while not rank.ended:
            ready = self._poll.poll(1000 * (_TICK_WHILE_DYING_S if rank.dying else _TICK_S))
            rank.look()  # First, because the parent may be about to reap it.
            for fd, _ in ready:
                if fd in rank.wakers:
                    self._poll.unregister(fd)
            connected = self._read_pipes() and connected
            # A rank that lives after the count was read is not among the kills that it counts.
            kills = memory.sample(dying=rank.dying)
            rank.look()
            if not rank.dying:
                memory.survived(kills)
                if not connected and rank.is_visible:
                    if "written" not in self._known:
                        self._append({"ev": "off", "reason": "the rank executed another program"})
                    return
                self._note_work()
        self._read_pipes()
        self._record_death()

    def _note_work(self) -> None:
        if self._trace is None or "written" in self._known:
            return
        if signs := self._work.signs(time.monotonic()):
            with suppress(OSError):
                os.write(self._trace, _line(ev="note", kind="work", text=", ".join(signs)))

    def _record_death(self) -> None:
        code = _read(self._status)
        death = self._rank.death() or ({"code": code[0]} if code else {"signal": UNKNOWN_SIGNAL})
        figures = None
        if death.get("signal") in _KILLS:
            figures = self._memory.oom_figures(self._rank.resident_bytes)
        work_done = bool(self._known.get("work_done")) and not figures
        ending = exit_record(death, self._known.get("written", {}), self._request.signal, work_done)
        if ending is not None:
            notes = [{"ev": "note", "kind": "oom", "text": figures}] if figures else []
            self._append(*notes, {"ev": "exit", **ending})

    def _read_pipes(self) -> bool:
        """False at the moment when the rank's end of `news` is found closed."""
        connected = True
        for fd, events in self._poll.poll(0):
            if fd in self._rank.wakers:
                continue
            if fd in self._requests and events & select.POLLIN:
                self._request.received(self._requests[fd], time.monotonic())
                self._answer()  # Before the pipe is emptied, so the rank always finds one of them.
            data = _read(fd)
            if fd == self._news:
                *lines, self._unread = (self._unread + data).split(b"\n")
                for line in lines:
                    self._learn(json.loads(line))
            if not data:
                self._poll.unregister(fd)
                connected = connected and fd != self._news
        return connected

    def _learn(self, news: dict[str, Any]) -> None:
        self._known.update(news)
        if "progress" in news:
            self._work.progressed(time.monotonic())
        if "view" in news:
            self._work.viewed(news["view"], time.monotonic())
        if "training_thread" in news:
            self._work.training_thread = news["training_thread"]
        if "progress" in news and self._request.signal:
            self._request.progressed(time.monotonic())
            if not self._request.signal:
                self._answer()
        if "path" in news:
            self._open(news["path"], news["inode"])

    def _answer(self) -> None:
        with suppress(OSError):
            os.write(self._answers, bytes([self._request.signal]))

    def _open(self, path: str | None, inode: int | None) -> None:
        """The trace is held open, since a restarted rank may rename it before we write."""
        if self._trace is not None:
            os.close(self._trace)
            self._trace = None
        if path is not None:
            with suppress(OSError):
                fd = os.open(path, os.O_RDWR | os.O_APPEND)
                if os.fstat(fd).st_ino == inode:
                    self._trace = fd
                else:
                    os.close(fd)

    def _append(self, *records: dict[str, Any]) -> None:
        if self._trace is None:
            return
        size = os.fstat(self._trace).st_size
        newline = b"\n" if size and os.pread(self._trace, 1, size - 1) != b"\n" else b""
        os.write(self._trace, newline + b"".join(_line(**record) for record in records))


def _line(ev: str, **values: Any) -> bytes:
    record = {"ev": ev, "ts": time.time_ns(), **values}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _read(fd: int) -> bytes:
    with suppress(BlockingIOError):
        return os.read(fd, 1 << 20)
    return b""


def main() -> None:
    # Slurm signals every process of a job.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # The rank waits for this process, so its pid is still its own while we attach to it.
    companion = _Companion(**json.loads(sys.argv[1]))
    # As an orphan it is never in the way of a program that waits for all its children.
    if os.fork() == 0:
        companion.run()
    os._exit(0)
