"""Finds the files of a replay, and reads each without keeping it open."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import msgspec

from rankwatch.errors import InputError
from rankwatch.events import Begin, End, Event, Group, Meta
from rankwatch.hardware import NODE_SOURCES
from rankwatch.producers.formats.base.gunzip import GZIP_MAGIC
from rankwatch.producers.formats.decoder import Decoder, Segment
from rankwatch.producers.replay.clocks import SAMPLES, Sample
from rankwatch.text import printable
from rankwatch.units import SECOND

Ignore = Callable[[Path, str], None]

_PIECE_BYTES = 16 << 10  # The events of larger ones fall out of the CPU's cache before the join.
_HEAD_PIECE_BYTES = 8192
_WHOLE_PIECE_BYTES = 256 << 10
_HEAD_EVENTS = 8192
_OPENING_EVENTS = 32
_SPARSE_EVENTS = 200_000
_SPARSE_BYTES = 4 << 20
_GZIP_RATIO = 8
_DAY_NS = 86_400 * SECOND


def find_files(paths: Sequence[Path], ignore: Ignore) -> dict[Path, int]:
    """The size of each file in and below `paths`. Raises InputError for a path that is missing."""
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise InputError(printable(f"{path}: {error.strerror}; check the path")) from None
    sizes: dict[Path, int] = {}
    seen: set[tuple[int, int]] = set()
    stack = list(reversed(paths))
    while stack:
        path = stack.pop()
        try:
            info = path.stat()
            if (info.st_dev, info.st_ino) in seen:
                continue
            seen.add((info.st_dev, info.st_ino))
            if stat.S_ISDIR(info.st_mode):
                names = sorted(os.listdir(path), reverse=True)
                stack += (path / name for name in names if not name.startswith("."))
            elif stat.S_ISREG(info.st_mode):
                sizes[path] = info.st_size
            else:
                ignore(path, "not a regular file: save it to one first")
        except OSError as error:
            ignore(path, error.strerror or str(error))
    return sizes


class Reading:
    """One pass over the first `size` bytes of a file."""

    def __init__(self, path: Path, size: int, is_head: bool = False) -> None:
        self.is_head = is_head
        self.decoder = Decoder(path)
        self.position = 0
        self._path = path
        self._size = size
        self._error: str | None = None

    @property
    def failure(self) -> str | None:
        return self._error or self.decoder.rejected

    def segments(self, read_bytes: int) -> Iterator[Segment]:
        """Holds about `read_bytes` of the file at a time, and less of it as events."""
        piece_bytes = min(read_bytes, _PIECE_BYTES)
        data = self._read(len(GZIP_MAGIC))
        if data == GZIP_MAGIC:
            piece_bytes //= _GZIP_RATIO
        while data:
            for at in range(0, len(data), piece_bytes):
                yield from self.decoder.feed(data[at : at + piece_bytes])
            if self.decoder.whole or (self.position > _SPARSE_BYTES and self.is_head):
                read_bytes = piece_bytes = _WHOLE_PIECE_BYTES
            data = b"" if self.failure else self._read(read_bytes)
        yield from self.decoder.finish()
        self.position = self._size

    def _read(self, most: int) -> bytes:
        if self.position >= self._size:
            return b""
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, min(most, self._size - self.position), self.position)
            finally:
                os.close(descriptor)
        except OSError as error:
            self._error = error.strerror or str(error)
            return b""
        self.position += len(data)
        return data


class Whole(NamedTuple):
    """A file that had to be read to its end to learn its head, kept to spare a second pass."""

    reading: Reading
    segments: list[Segment]

    @property
    def events(self) -> int:
        return sum(len(segment.events) for segment in self.segments)


class TraceFile(NamedTuple):
    """What the head of a file tells. Times are on the clock of its first process."""

    path: Path
    size: int
    id: str
    """Equal for copies of a file, gzipped or not."""
    order_ns: int
    """Sorts the rotated files of one process."""
    samples: list[Sample]
    """One for each process met in the head, in the file's order."""
    whole: "Whole | None" = None
    dumped_ns: int | None = None
    """For a dump, which shows one moment, the time of its last event."""

    @property
    def meta(self) -> Meta:
        return self.samples[0].meta


def read_head(path: Path, size: int) -> TraceFile:
    """Raises InputError with the reason if the file holds no trace."""
    reading = Reading(path, size, is_head=True)
    samples: dict[str, Sample] = {}
    openings: dict[str, list[Event]] = {}
    seen = 0
    segments = []
    read_to_the_end = False
    for meta, events in reading.segments(_HEAD_PIECE_BYTES):
        segments.append(Segment(meta, events))
        sample = samples.setdefault(meta.process, Sample(meta))
        if not _is_dump(reading, meta):  # Dumps are played at one moment, whatever their clocks.
            sample.observe(events)
        opening = openings.setdefault(meta.process, [])
        for event in events:
            if len(opening) == _OPENING_EVENTS:
                break
            if not isinstance(event, Group):  # Groups are repeated, perhaps with their first times.
                opening.append(event)
        seen += 1 + len(events)
        enough = len(sample.ends) >= SAMPLES or seen >= _HEAD_EVENTS
        if enough and not reading.decoder.whole and not _is_sparse(reading, seen):
            break
    else:
        read_to_the_end = True
    if not samples:
        raise InputError(reading.failure or _nothing_usable(reading.decoder, path))
    for process, sample in samples.items():
        sample.start_ns = _start_ns(sample.meta, openings[process])
    process, first = min(samples.items(), key=lambda item: item[1].meta.source in NODE_SOURCES)
    opening = openings[process]
    digest = hashlib.blake2b(msgspec.msgpack.encode((first.meta, opening)), digest_size=12)
    order_ns = median_low([event.ts for event in opening] or [first.meta.ts])
    file = TraceFile(path, size, digest.hexdigest(), order_ns, list(samples.values()))
    if not reading.decoder.whole:
        keep = read_to_the_end and _is_sparse(reading, seen)
        return file._replace(whole=Whole(reading, segments)) if keep else file
    if _is_dump(reading, first.meta):
        last_ns = max((event.ts for event in segments[-1].events), default=first.meta.ts)
        file = file._replace(dumped_ns=last_ns)
    return file._replace(whole=Whole(reading, segments))


def _is_dump(reading: Reading, meta: Meta) -> bool:
    return reading.decoder.whole and "history" in meta.gaps


def _is_sparse(reading: Reading, events: int) -> bool:
    """Whether a file's events cost less to keep than to find again, as in a long job's log."""
    return events < _SPARSE_EVENTS and reading.position > max(_SPARSE_BYTES, 1000 * events)


def _nothing_usable(decoder: Decoder, path: Path) -> str:
    first = decoder.problems[0].removeprefix(printable(f"{path}:")) if decoder.problems else ""
    return f"no usable record; line {first}" if first else "no usable record"


def _start_ns(meta: Meta, opening: list[Event]) -> int:
    """When the file's story of a process starts.

    A rotated file may repeat the time of the first meta line. If the older files are gone, the
    hours since then must not read as a stalled start-up.
    """
    if not opening:
        return meta.ts
    first_ns = median_low([meta.ts, opening[0].ts, opening[:2][-1].ts])
    first_id = next((event.id for event in opening if isinstance(event, Begin | End)), 0)
    if first_id > 1 or first_ns - meta.ts > _DAY_NS:
        return first_ns
    return min(meta.ts, first_ns)
