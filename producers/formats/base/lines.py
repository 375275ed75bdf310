"""Turns pieces of a text file into blocks of whole UTF-8 lines, in bounded memory."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.limits import MAX_LINE_BYTES

_HOLE = re.compile(rb"\0+")
# UTF-16 and UTF-32 have up to three NULs in a row, between single characters. Others are holes.
_HOLE_IN_ANY_ENCODING = re.compile(rb"\0{4,}|\0+(?=[^\0]{4})")
_HEAD_BYTES = 16


class Block(NamedTuple):
    text: bytes | None
    """Lines that each end in LF, or None for one line that was too long to keep."""
    line: int
    lines: int


class Transcoder:
    """Converts to UTF-8 from the encoding that the first bytes of a file show."""

    def __init__(self, head: bytes) -> None:
        # A log that was truncated under its writer starts with a hole, which is not text.
        encoding = json.detect_encoding(_HOLE_IN_ANY_ENCODING.sub(b"", head[:_HEAD_BYTES]))
        self._is_utf8 = encoding == "utf-8"
        self._decoder = codecs.getincrementaldecoder(encoding)("replace")

    def feed(self, data: bytes) -> bytes:
        return data if self._is_utf8 else self._decoder.decode(data).encode()


class Lines:
    """Splits at LF, CRLF and CR. A run of NULs, which a sparse file has, also ends a record."""

    def __init__(self) -> None:
        self.line = 1
        """The number of the line that is not complete yet."""
        self._partial = bytearray()
        self._too_long = False
        self._after_cr = False

    @property
    def unfinished(self) -> bool:
        """There is text after the last newline."""
        return bool(self._partial.strip())

    def feed(self, data: bytes) -> Iterator[Block]:
        """`data` must not exceed MAX_LINE_BYTES: only a line that spans pieces is measured."""
        if not data:
            return
        after_cr, self._after_cr = self._after_cr, data.endswith(b"\r")
        if after_cr:
            data = data.removeprefix(b"\n")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if b"\0" in data:
            *before_holes, data = _HOLE.split(data)
            for text in before_holes:
                yield from self._split(text)
                yield from self.flush()
        yield from self._split(data)

    def flush(self) -> Iterator[Block]:
        """Ends the line that has no newline yet."""
        if self._too_long:
            yield Block(None, self.line, 1)
        elif self._partial:
            yield Block(bytes(self._partial) + b"\n", self.line, 1)
        self._partial.clear()
        self._too_long = False

    def _split(self, data: bytes) -> Iterator[Block]:
        end = data.rfind(b"\n") + 1
        if end:
            start = 0
            first_end = data.find(b"\n")
            if self._too_long or len(self._partial) + first_end > MAX_LINE_BYTES:
                self._too_long = True
                yield from self.flush()
                self.line += 1
                start = first_end + 1
            text = b"".join((self._partial, memoryview(data)[start:end]))
            self._partial.clear()
            if text:
                # replace() finds the newlines with memchr, which is faster than count().
                lines = len(text) - len(text.replace(b"\n", b""))
                yield Block(text, self.line, lines)
                self.line += lines
        if not self._too_long:
            self._partial += data[end:]
            if len(self._partial) > MAX_LINE_BYTES:
                self._too_long = True
                self._partial.clear()
