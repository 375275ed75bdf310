"""One process's trace file. Nothing here raises: a failure turns tracing off."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import time_ns
from typing import IO, Any

SEGMENTS = 4
MAX_NAME_CHARS = 256
_MAX_TEXT_CHARS = 500
_RESERVE_BYTES = 16384
_ENDS_PER_WRITE = 16
"""So many fit into the smallest segment."""


def say(text: str) -> None:
    with suppress(Exception):
        sys.stderr.write(f"rankwatch: {text}\n")


def warn(reason: str) -> None:
    say(f"tracing is off, and training goes on: {reason}")


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:_MAX_TEXT_CHARS]


def fields(**values: Any) -> str:
    """The inside of a JSON object, without the keys that are None."""
    known = {key: value for key, value in values.items() if value is not None}
    return json.dumps(known, separators=(",", ":"))[1:-1]


def clean(text: str, limit: int = MAX_NAME_CHARS) -> str:
    """Paths and variables may hold lone surrogates, which readers of JSON refuse."""
    return text[:limit].encode(errors="replace").decode()


def as_ranges(ranks: Iterable[int]) -> list[int | list[int]]:
    ordered = sorted(ranks)
    items: list[int | list[int]] = []
    at = 0
    while at < len(ordered):
        last = at + 1
        step = ordered[last] - ordered[at] if last < len(ordered) else 0
        while last + 1 < len(ordered) and ordered[last + 1] - ordered[last] == step:
            last += 1
        if last - at < 2:
            items.append(ordered[at])
            at += 1
        else:
            items.append([ordered[at], ordered[last] + 1, step])
            at = last + 1
    return items


def _line(kind: str, /, **values: Any) -> bytes:
    return f"{{{fields(ev=kind, ts=time_ns(), **values)}}}\n".encode()


class Trace:
    """Writes each record at once. `path` and its older segments stay under `max_bytes`."""

    def __init__(
        self, path: str, max_bytes: int, meta: dict[str, Any], moved: Callable[[str | None], None]
    ) -> None:
        """`moved` is told each new file, and None once tracing is off."""
        self.on = True
        self.last_id = -1
        self.ends = 0
        # Reentrant, because a signal handler of the program may interrupt a write and save a model.
        self.lock = threading.RLock()
        self._path, self._moved = path, moved
        self._segment_bytes = max_bytes // SEGMENTS
        self._header = [_line("meta", v=1, **meta)]
        self._fd = -1
        self._room = self._size_limit = 0
        self._reserve: IO[bytes] | None = None
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._rotate()
            self._reserve = tempfile.TemporaryFile(  # noqa: SIM115
                buffering=0, prefix=".", dir=os.path.dirname(path)
            )
            self._reserve.write(os.urandom(_RESERVE_BYTES))
        except OSError as error:
            self._cannot_write(error)

    def begin(self, inside: str) -> int:
        """Begins a span with these `fields`, and returns its id."""
        with self.lock:
            span = self.last_id = self.last_id + 1
            self._write(f'{{"ev":"B","ts":{time_ns()},"id":{span},{inside}}}\n'.encode())
        return span

    def end(self, span: int, error: BaseException | None = None) -> None:
        more = "" if error is None else "," + fields(error=clean(describe(error), _MAX_TEXT_CHARS))
        with self.lock:
            self.ends += 1
            self._write(f'{{"ev":"E","ts":{time_ns()},"id":{span}{more}}}\n'.encode())

    def end_on_device(self, ends: list[tuple[int, int, int]]) -> None:
        """Ends spans, each given with its end and its duration, in few writes."""
        lines = [f'{{"ev":"E","ts":{ts},"id":{span},"dur_ns":{dur}}}\n' for span, ts, dur in ends]
        with self.lock:
            self.ends += len(lines)
            for at in range(0, len(lines), _ENDS_PER_WRITE):
                self._write("".join(lines[at : at + _ENDS_PER_WRITE]).encode())

    def group(self, name: str, ranks: Iterable[int]) -> None:
        self._add_to_header(_line("group", group=name, ranks=as_ranges(ranks)))

    def lasting_note(self, kind: str, text: str) -> None:
        self._add_to_header(_line("note", kind=kind, text=text))

    def _add_to_header(self, line: bytes) -> None:
        """Writes a line that each later file repeats."""
        with self.lock:
            self._write(line)
            self._header.append(line)

    def record(self, kind: str, /, **values: Any) -> None:
        with self.lock:
            self._write(_line(kind, **values))

    def count_foreign_writes(self) -> None:
        """The companion appends notes too, and they count towards the cap."""
        with self.lock, suppress(OSError):
            self._room = self._size_limit - os.fstat(self._fd).st_size

    def close(self, kind: str, /, **values: Any) -> None:
        """Writes the last record."""
        with self.lock:
            self.record(kind, **values)
            self.release()

    def fail(self, error: Exception) -> None:
        self.turn_off(f"the capture failed ({describe(error)})")

    def turn_off(self, reason: str, unwritten: bytes = b"") -> None:
        with self.lock:
            if not self.on:
                return
            self.on = False
            self._moved(None)
            if self._fd >= 0:
                self._write_at_any_cost(
                    unwritten, _line("off", reason=clean(reason, _MAX_TEXT_CHARS))
                )
            self.release()
        warn(reason)

    def release(self) -> None:
        """Closes the files and writes nothing. It takes no lock, so a forked child may call it."""
        self.on = False
        self._free_reserve()
        fd, self._fd = self._fd, -1
        with suppress(OSError):
            os.close(fd)

    def _write(self, line: bytes) -> None:
        if not self.on:
            return
        try:
            if len(line) > self._room:
                self._rotate()
            self._room -= len(line)
            while line:
                line = line[os.write(self._fd, line) :]
        except OSError as error:
            self._cannot_write(error, line)

    def _cannot_write(self, error: OSError, unwritten: bytes = b"") -> None:
        self.turn_off(f"cannot write {self._path}: {error.strerror}", unwritten)

    def _write_at_any_cost(self, unwritten: bytes, line: bytes) -> None:
        """A trace that merely stops reads as a hung rank, which is worse than a lost trace."""
        self._free_reserve()
        with suppress(OSError):
            if os.write(self._fd, unwritten + line) == len(unwritten + line):
                return
        with suppress(OSError):
            os.ftruncate(self._fd, 0)
            os.write(self._fd, self._header[0] + line)

    def _free_reserve(self) -> None:
        if self._reserve is not None:
            with suppress(OSError):
                self._reserve.close()

    def _rotate(self) -> None:
        """Names are fixed, so the segments of earlier attempts count towards the cap."""
        names = [self._path, *(f"{self._path}.{age}" for age in range(1, SEGMENTS))]
        for age in reversed(range(1, SEGMENTS)):
            with suppress(FileNotFoundError):
                os.replace(names[age - 1], names[age])
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644)
        header = b"".join(self._header)
        self._room = max(self._segment_bytes - len(header), self._segment_bytes // 2)
        self._size_limit = len(header) + self._room
        if self._fd < 0:
            self._fd = fd
        try:
            while header:
                header = header[os.write(fd, header) :]
            # Until the new file has its header, the old one is the place for an `off`.
            fd, self._fd = self._fd, fd
        finally:
            if fd != self._fd:
                os.close(fd)
        self._moved(self._path)
