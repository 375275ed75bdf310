"""Follows this machine's kernel log: /dev/kmsg, a pipe or a plain file."""

import errno
import logging
import os
import socket
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

from rankwatch.hardware import KERNEL_LOG
from rankwatch.limits import MAX_LINE_BYTES
from rankwatch.producers.formats.base.bounded import digest, keep
from rankwatch.producers.formats.node import stamps
from rankwatch.producers.formats.node.messages import WORDS, Messages
from rankwatch.producers.formats.telemetry.records import name, plain
from rankwatch.producers.identity import Identity
from rankwatch.producers.node.feed import Feed
from rankwatch.units import SECOND

log = logging.getLogger(__name__)

_EVERY_S = 0.2
_READ_BYTES = 64 << 10
_READS_AT_ONCE = 4096
_OLD_BYTES = 4 << 20
_ZONES_APART_NS = 26 * 3600 * SECOND
"""A line that seems older than this is old, whatever its zone."""
_ADVICE = {
    errno.EPERM: "run as root, or with CAP_SYSLOG; in a pod, the container must be privileged",
    errno.EACCES: "run as a user who may read it; /dev/kmsg also takes CAP_SYSLOG",
    errno.ENOENT: "it is followed once it exists",
}


class KernelLog:
    """What is there at the start is no news, unless it has a date of its own."""

    def __init__(self, path: Path, identity: Identity, feed: Feed) -> None:
        self._path, self._identity, self._feed = path, identity, feed
        self._descriptor: int | None = None
        self._is_old = True
        self._rest = b""
        self._trouble: int | None = None
        self._stamps: dict[str, int] = {}
        self._splitter = stamps.Splitter()
        self._messages: dict[str | None, Messages] = {}

    def run(self, stopped: threading.Event) -> None:
        self.read()
        while not stopped.wait(_EVERY_S):
            self.read()
        self.read()
        self.close()

    def read(self) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = self._open()
            if self._drain(self._descriptor):
                self._is_old = False
                self._follow_rotation(self._descriptor)
            self._trouble = None
        except OSError as error:
            self.close()
            self._is_old = error.errno != errno.ENOENT
            if error.errno != self._trouble:
                advice = _ADVICE.get(error.errno or 0, "trying on")
                log.warning(
                    "cannot read the kernel log %s: %s; %s", self._path, error.strerror, advice
                )
            self._trouble = error.errno

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._rest = None, b""

    def _open(self) -> int:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and self._is_old:
            os.lseek(descriptor, max(status.st_size - _OLD_BYTES, 0), os.SEEK_SET)
        return descriptor

    def _drain(self, descriptor: int) -> bool:
        """Whether it came to the end."""
        for _ in range(_READS_AT_ONCE):
            try:
                data = os.read(descriptor, _READ_BYTES)
            except BlockingIOError:
                return True
            except BrokenPipeError:
                log.warning("the kernel overwrote records of %s before they were read", self._path)
                continue
            if not data:
                return True
            *lines, rest = (self._rest + data).split(b"\n")
            self._rest = rest[:MAX_LINE_BYTES]
            for line in lines:
                self._take(plain(line).strip())
        return False

    def _follow_rotation(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            with suppress(FileNotFoundError):
                truncated = status.st_size < os.lseek(descriptor, 0, os.SEEK_CUR)
                if truncated or not os.path.samestat(status, self._path.stat()):
                    self.close()

    def _take(self, text: str) -> None:
        if not WORDS.search(text):
            return
        try:
            line = self._splitter.split(text)
        except ValueError as error:
            log.warning("skipped a line of %s: %s", self._path, error)
            return
        now_ns = time.time_ns()
        ts = None if self._is_old else now_ns
        dated_ns = None if line.ts is None else stamps.with_year(line.ts, now_ns)
        if dated_ns and (line.exact or self._is_old or now_ns - dated_ns > _ZONES_APART_NS):
            ts = dated_ns
        messages = self._messages.get(line.host) or keep(self._messages, line.host, Messages())
        # Old records still tell which GPU has which address.
        fault = messages.fault_in(line.text, ts or 0)
        if fault and fault.effect != "none" and self._is_repeated(line, dated_ns or line.uptime_ns):
            return
        if fault and ts is not None:
            identity = self._identity
            here = line.host is None or identity.is_here(line.host)
            origin = identity.origin if here else identity.elsewhere
            self._feed.add(KERNEL_LOG, line.host or name(socket.gethostname()), origin, fault)

    def _is_repeated(self, line: stamps.Line, stamp_ns: int | None) -> bool:
        """A log that is written anew, as by `dmesg -T > FILE`, shows its old faults again."""
        if stamp_ns is None:
            return False
        key = digest(line.host, line.text, line.ts is None)
        slack_ns = 0 if line.ts is None or line.exact else SECOND  # `dmesg -T` rounds anew.
        if key in self._stamps and stamp_ns <= self._stamps[key] + slack_ns:
            return True
        keep(self._stamps, key, stamp_ns)
        return False
