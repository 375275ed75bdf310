"""The supervisor: stands in for the command while a watcher runs beside it.

It exists so that the job does not end before the watcher's last verdict. It reads no trace and no
setting, passes signals on, and ends exactly as the command did, unless the watcher has it stop the
job.
"""

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from rankwatch.cli.supervise import processes, watcher
from rankwatch.cli.supervise.channel import ALIVE, LAST_VERDICT_S, Channel
from rankwatch.cli.supervise.teardown import Teardown
from rankwatch.cli.supervise.traces import Run

_PR_SET_PDEATHSIG = 1
_TICK_S = 1.0
_SILENT_TICKS = 60
_SILENT_TICKS_AT_THE_END = 15
_BROADCAST_S = 0.2
"""How long Slurm may take to go from one process of a job to the next with a signal."""
# The rest act on the supervisor itself: a shell must see it stop on Ctrl-Z.
_AWAITED = signal.valid_signals() - {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
    *(signal.SIGCONT, signal.SIGPIPE),
}


class _Bystander:
    """An idle process in the command's process group, with every signal blocked.

    A terminal, Slurm and `killpg` signal the command as well as the supervisor, and a second
    Ctrl-C or USR1 would change what it does. Such a signal is then pending in the bystander too.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    def pending(self) -> set[int]:
        status = processes.read(self._process.pid, "status") if self._process else ""
        mask = int(status.partition("ShdPnd:")[2].partition("\n")[0] or "0", 16)
        return {number for number in _AWAITED if mask >> (number - 1) & 1}

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


class _Watcher:
    """The watcher's process. Nothing that happens to it reaches the command."""

    def __init__(self, run: Run, command: int) -> None:
        self.pid: int | None = None
        self.stop_code: int | None = None
        self._silent_ticks = 0
        self._connection: socket.socket | None = None
        try:
            self._connection, theirs = socket.socketpair()
            scratch = self._scratch = Path(tempfile.mkdtemp(prefix="rankwatch-"))
            self.pid = os.fork()
        except OSError as error:
            processes.say(f"{watcher.OFF}: cannot start the watcher: {error}")
            return
        if self.pid == 0:
            processes.live_aside(
                "rankwatch-watch",
                lambda: watcher.watch(run, command, Channel(theirs), scratch),
                keep=[theirs.fileno()],
            )
        theirs.close()

    def tell_end(self, status: int) -> None:
        self._silent_ticks = 0
        if self.pid and self._connection:
            with contextlib.suppress(OSError):
                self._connection.send(b"1" if status else b"0")

    def listen(self) -> None:
        with contextlib.suppress(OSError):
            if self._connection and (heard := self._connection.recv(1 << 16, socket.MSG_DONTWAIT)):
                self._silent_ticks = 0
                self.stop_code = self.stop_code or next(iter(heard.replace(ALIVE, b"")), None)

    def tick(self, most_silent_ticks: int) -> None:
        """Counts ticks and not seconds, since a suspended job's watcher is silent too."""
        if self.pid:
            self._silent_ticks += 1
            self.listen()
            if self._silent_ticks > most_silent_ticks:
                self.kill(f"{watcher.OFF}: the watcher hangs")

    def kill(self, why: str) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            processes.say(why)
            self.reaped(0)

    def reaped(self, status: int) -> None:
        self.pid = None
        shutil.rmtree(self._scratch, ignore_errors=True)
        if code := os.waitstatus_to_exitcode(status):
            how = f"was killed by signal {-code}" if code < 0 else "failed"
            processes.say(f"{watcher.OFF}: the watcher {how}")


def supervise(run: Run, become_command: Callable[[], NoReturn]) -> NoReturn:
    """Calls `become_command` in a child. If that raises, so does this, in the child alone."""
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    supervisor = os.getpid()
    teardown = Teardown(run.env[processes.TOKEN])
    not_started, exec_failed = os.pipe()
    if (command := os.fork()) == 0:
        # SIGKILL cannot be passed on, and whoever sends it means the command.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != supervisor:
            os._exit(1)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            become_command()
        finally:
            os.write(exec_failed, b".")
    os.close(exec_failed)  # The child's copy closes on exec.
    if os.read(not_started, 1):
        _end_as(os.waitpid(command, 0)[1])
    beside = _Watcher(run, command)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1):  # A pipe's other end must see when the command closes these.
        os.dup2(nowhere, fd)
    status = _await_command(command, beside)
    if status is not None:
        _await_last_verdict(beside, status)
        beside.listen()
        if beside.stop_code is None:
            _end_as(status)
    # The command may have ended first, as its peers on other nodes went away.
    if left := teardown.end(command if status is None else None, [beside.pid]):
        pids = ", ".join(map(str, left))
        processes.say(f"SIGKILL has not ended these processes on {socket.gethostname()}: {pids}")
    _await_last_verdict(beside, 1)
    _reap(beside)
    os._exit(beside.stop_code or 1)


def _await_command(command: int, beside: _Watcher) -> int | None:
    """The command's wait status, or None if the job is to be stopped."""
    bystander = _Bystander()
    while (status := _reap(beside).get(command)) is None:
        beside.listen()
        if beside.stop_code:
            break
        received = signal.sigtimedwait(_AWAITED, _TICK_S)
        if received is None:
            beside.tick(_SILENT_TICKS)
        elif received.si_signo != signal.SIGCHLD:
            time.sleep(_BROADCAST_S)
            numbers = {received.si_signo}
            while more := signal.sigtimedwait(_AWAITED - {signal.SIGCHLD}, 0):
                numbers.add(more.si_signo)
            if broadcast := bystander.pending():
                bystander.close()
                bystander = _Bystander()
            # A command that has left the process group misses what is sent to the group.
            for number in numbers - broadcast if os.getpgid(command) == os.getpgrp() else numbers:
                with contextlib.suppress(PermissionError):
                    os.kill(command, number)
    bystander.close()
    return status


def _await_last_verdict(beside: _Watcher, status: int) -> None:
    beside.tell_end(status)
    deadline = time.monotonic() + LAST_VERDICT_S
    while beside.pid:
        received = signal.sigtimedwait(_AWAITED, _TICK_S)
        _reap(beside)
        if received is None:
            beside.tick(_SILENT_TICKS_AT_THE_END)
        elif received.si_signo == signal.SIGINT:
            beside.kill("interrupted before the last verdict")
        if time.monotonic() > deadline:
            beside.kill(f"no last verdict came within {LAST_VERDICT_S} s of the command's end")


def _reap(beside: _Watcher) -> dict[int, int]:
    """The wait status of each child that has ended. The command's orphans are among them."""
    ended: dict[int, int] = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1]
    if beside.pid in ended:
        beside.reaped(ended[beside.pid])
    return ended


def _end_as(status: int) -> NoReturn:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)  # PID 1 survives its own signal.
