"""Streaming gzip, with the same result however its input is cut into pieces."""

import zlib
from collections.abc import Iterator

from rankwatch.errors import InputError

GZIP_MAGIC = b"\x1f\x8b\x08"
MAX_RATIO = 200  # Traces reach about 20.
FREE_BYTES = 16 << 20
_STRIDE = 4096  # Unpacks to 4 MB at most.
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


class Gunzip:
    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None
        self._packed = 0
        self._unpacked = 0
        self._damaged = False

    @property
    def problem(self) -> str | None:
        """What is wrong, if the input ends here."""
        if self._damaged:
            return "the gzip data is damaged, and the rest of the file is lost"
        return "the gzip data is cut short" if self._member else None

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Raises InputError for a gzip bomb."""
        at = 0
        while at < len(data) and not self._damaged:
            piece = data[at : at + _STRIDE - self._packed % _STRIDE]
            at += len(piece)
            self._packed += len(piece)
            for unpacked in self._inflate(piece):
                self._unpacked += len(unpacked)
                yield unpacked
            # Checked at fixed offsets only, so that the verdict is the same for any pieces.
            allowed = FREE_BYTES + MAX_RATIO * self._packed
            if self._packed % _STRIDE == 0 and self._unpacked > allowed:
                raise InputError(
                    f"it unpacks to over {MAX_RATIO} times its size: if it is a trace, gunzip it"
                )

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._member is None:
                data = data.lstrip(b"\0")  # Padding may follow a member.
                if not data:
                    return
                self._member = zlib.decompressobj(_GZIP_WINDOW)
            before = self._member.copy()
            try:
                yield self._member.decompress(data)
            except zlib.error:
                self._damaged = True
                yield _up_to_damage(before, data)
                return
            data = self._member.unused_data
            if self._member.eof:
                self._member = None


def _up_to_damage(member: "zlib._Decompress", data: bytes) -> bytes:
    """zlib drops all output of a call that fails, so this goes byte by byte."""
    good = bytearray()
    for at in range(len(data)):
        try:
            good += member.decompress(data[at : at + 1])
        except zlib.error:
            break
    return bytes(good)
