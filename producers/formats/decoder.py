"""Turns the raw bytes of one file into events, for the tailer and the replay alike.

Its result does not depend on how the bytes are cut into pieces. It does no I/O, except that a
format may read its `companions` at the end.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rankwatch.errors import InputError
from rankwatch.events import Event, Meta
from rankwatch.limits import MAX_LINE_BYTES
from rankwatch.producers.formats import READERS
from rankwatch.producers.formats.base.format import Output, Reader, Segment
from rankwatch.producers.formats.base.gunzip import GZIP_MAGIC, Gunzip
from rankwatch.producers.formats.base.lines import Block, Lines, Transcoder
from rankwatch.producers.formats.native import NativeReader

__all__ = ["Decoder", "Segment"]

MAX_WHOLE_BYTES = 256 << 20
MAX_JUNK_BYTES = 4 << 20
MAX_JUNK_LINES = 100_000
"""Past either bound, a binary file is rejected, and a text file is searched only for markers."""
_PIECE_BYTES = 128 << 10
_OPENING_BYTES = 64 << 10  # A JSON document's signature must lie within these.
_HEAD_BYTES = 16  # Enough for any magic number, and less than any record.
_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    b"BZh9": "bzip2",
}
_CONTROL = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_BINARY_SHARE = 0.02  # A file with more control bytes is binary. Random bytes have 0.09.
_TOO_LONG = f"the line is longer than {MAX_LINE_BYTES:,} bytes"


class Decoder:
    """Decodes one file from its first byte.

    `standing`, a Meta and its Groups, continues a native trace that was truncated in place. Unless
    the file starts with a meta line of its own, those Groups are its first events.

    With `logs_only`, lines are only searched for the markers of a log. That is for the output of
    containers, most of which are no training job.
    """

    def __init__(self, path: Path, standing: Sequence[Event] = (), logs_only: bool = False) -> None:
        self.rejected: str | None = None
        """Why the file cannot be read, once that is known."""
        self._out = Output(path)
        self._reader: Reader | None = None
        self._raw_head: bytes | None = b""
        self._head: bytes | None = b""
        self._opening: bytes | None = None if logs_only else b""
        self._gunzip: Gunzip | None = None
        self._transcoder: Transcoder | None = None
        self._lines = Lines()
        self._junk = Output(path)
        self._junk_bytes = 0
        self._control_bytes = 0
        self._deep = logs_only
        self._whole_bytes = 0
        self._finished = False
        if any(isinstance(event, Meta) and event.source == NativeReader.name for event in standing):
            self._reader = NativeReader(self._out, standing)

    @property
    def format(self) -> str | None:
        return self._reader.name if self._reader else None

    @property
    def whole(self) -> bool:
        """The format yields nothing before `finish`."""
        return self._reader is not None and self._reader.whole

    @property
    def skipped(self) -> int:
        return self._out.skipped

    @property
    def problems(self) -> list[str]:
        """The first few skipped lines, as `path:line: reason`."""
        return list(self._out.problems)

    def companions(self) -> list[Path]:
        """Other files that `finish` will depend on."""
        return self._reader.companions() if self._reader else []

    def held_back(self) -> str | None:
        """Describes what a file that is read line by line would yield only at `finish`."""
        if self._reader is None or self.whole or self.rejected:
            return None
        cut = f"line {self._lines.line}, which has no newline" if self._lines.unfinished else None
        return self._reader.held_back() or cut

    def feed(self, data: bytes, read_ns: int | None = None) -> list[Segment]:
        """Takes the next bytes. `read_ns` is the wall clock, for formats without times."""
        if self.rejected is None and not self._finished:
            self._out.read_ns = read_ns
            try:
                self._unpack(data)
            except InputError as error:
                self.rejected = str(error)
        return self._out.take()

    def finish(self) -> list[Segment]:
        """The file is complete: reads whatever was held back."""
        if self.rejected is None and not self._finished:
            self._finished = True
            try:
                self._flush()
            except InputError as error:
                self.rejected = str(error)
        return self._out.take()

    def _flush(self) -> None:
        self._unpack(b"")
        self._route(b"")
        self._read_blocks(self._lines.flush())
        damage = self._gunzip.problem if self._gunzip else None
        if self._reader is None:
            raise InputError(damage or (_unknown() if self._junk.skipped else "the file is empty"))
        if damage:
            self._out.skip(self._lines.line, damage)
        self._reader.finish()

    def _unpack(self, data: bytes) -> None:
        if self._raw_head is not None:
            data = self._raw_head + data
            if len(data) < len(GZIP_MAGIC) and not self._finished:
                self._raw_head = data
                return
            self._raw_head = None
            self._gunzip = Gunzip() if data.startswith(GZIP_MAGIC) else None
        for unpacked in self._gunzip.feed(data) if self._gunzip else (data,):
            for at in range(0, len(unpacked), _PIECE_BYTES):
                self._route(unpacked[at : at + _PIECE_BYTES])

    def _route(self, data: bytes) -> None:
        """Hands unpacked bytes to a binary reader, or on as text."""
        if self._head is not None:
            data = self._head + data
            if len(data) < _HEAD_BYTES and not self._finished:
                self._head = data
                return
            self._head = None
            self._inspect(data[:_HEAD_BYTES])
        if self._transcoder:
            self._read_text(self._transcoder.feed(data))
        elif self._reader:
            self._hand_over(self._reader, data, 0, 0)

    def _inspect(self, head: bytes) -> None:
        for reader in READERS:
            if reader.binary and reader.recognises(head):
                self._reader = reader(self._out)
                return
        for magic, kind in _ARCHIVES.items():
            if head.startswith(magic):
                raise InputError(f"a {kind} file: unpack it first, since only gzip is read")
        self._transcoder = Transcoder(head)

    def _read_text(self, text: bytes) -> None:
        if self._reader is None and self._opening is not None:
            text = self._seek_document(self._opening, text)
        if self._reader and self._reader.signature:
            self._hand_over(self._reader, text, 0, 0)
        else:
            self._read_lines(text)

    def _seek_document(self, before: bytes, text: bytes) -> bytes:
        """Chooses a reader if the file starts with its JSON document. Returns the unread text."""
        opening = before + text[: _OPENING_BYTES - len(before)]
        if opening.lstrip()[:1] not in (b"", b"{"):
            self._opening = None
            return text
        self._opening = opening if len(opening) < _OPENING_BYTES else None
        matches = ((r.signature.search(opening), r) for r in READERS if r.signature)
        found = [(match.end() - len(before), reader) for match, reader in matches if match]
        if not found:
            return text
        end, reader = min(found, key=lambda pair: pair[0])
        self._read_lines(text[:end])  # A line of another format that comes first wins.
        if self._reader:
            return text[end:]
        self._reader, self._lines = reader(self._out), Lines()
        return before + text

    def _read_lines(self, text: bytes) -> None:
        while text and self._reader is None and not self._deep:
            room = MAX_JUNK_BYTES - self._junk_bytes
            piece, text = text[:room], text[room:]
            self._junk_bytes += len(piece) - piece.count(0)  # NULs are holes, not junk.
            self._control_bytes += len(piece) - len(piece.translate(None, _CONTROL))
            self._read_blocks(self._lines.feed(piece))
            if self._reader is None and self._junk_bytes == MAX_JUNK_BYTES:
                if self._control_bytes > _BINARY_SHARE * MAX_JUNK_BYTES:
                    raise InputError(_unknown())
                self._deep = True
        self._read_blocks(self._lines.feed(text))

    def _read_blocks(self, blocks: Iterable[Block]) -> None:
        for text, line, count in blocks:
            if text is None:
                (self._out if self._reader else self._junk).skip(line, _TOO_LONG)
            elif self._reader:
                self._read_block(self._reader, text, line, count)
            else:
                self._recognise(text, line, count)

    def _read_block(self, reader: Reader, block: bytes, first: int, count: int) -> None:
        at = 0
        for index, text in enumerate(block.split(b"\n")[:-1] if reader.provisional else ()):
            if not reader.owns(text) and (other := _rival(text)):
                self._hand_over(reader, block[:at], first, index)
                self._out.skipped, self._out.problems = 0, []
                self._reader = other(self._out)
                self._hand_over(self._reader, block[at:], first + index, count - index)
                return
            at += len(text) + 1
        self._hand_over(reader, block, first, count)

    def _recognise(self, block: bytes, first: int, count: int) -> None:
        if self._searching and not _marked(block):
            return
        at = 0
        for index, text in enumerate(block.split(b"\n")[:-1]):
            for reader in _candidates(text, self._searching):
                if reader.recognises(text):
                    if not reader.preamble:
                        self._out.skipped = self._junk.skipped
                        self._out.problems = self._junk.problems
                    self._reader = reader(self._out)
                    self._read_block(self._reader, block[at:], first + index, count - index)
                    return
            at += len(text) + 1
            if text.strip():
                self._junk.skip(first + index, "not a trace record")

    @property
    def _searching(self) -> bool:
        return self._deep or self._junk.skipped > MAX_JUNK_LINES

    def _hand_over(self, reader: Reader, block: bytes, line: int, count: int) -> None:
        if reader.whole:
            self._whole_bytes += len(block)
            if self._whole_bytes > MAX_WHOLE_BYTES:
                raise InputError(
                    f"a {reader.name} file is read whole, and this one holds over "
                    f"{MAX_WHOLE_BYTES >> 20} MiB: trace a shorter stretch"
                )
        reader.read(block, line, count)


def _marked(text: bytes) -> bool:
    markers = {marker for reader in READERS if reader.preamble for marker in reader.markers}
    return any(marker in text for marker in markers)


def _candidates(line: bytes, searching: bool) -> list[type[Reader]]:
    if searching:
        return [r for r in READERS if r.preamble and any(mark in line for mark in r.markers)]
    return [reader for reader in READERS if not reader.binary]


def _rival(line: bytes) -> type[Reader] | None:
    readers = (reader for reader in READERS if not (reader.binary or reader.provisional))
    return next((reader for reader in readers if reader.recognises(line)), None)


def _unknown() -> str:
    names = dict.fromkeys(reader.name for reader in READERS)
    return (
        f"not in a known trace format ({', '.join(names)}); if it is a job's log, it shows no "
        "error, so give the job's stderr too"
    )
