"""Undoes what container runtimes and terminals do to a program's lines."""

import re
from collections.abc import Iterator

import msgspec

from rankwatch.limits import MAX_LINE_BYTES
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.base.terminal import COLOUR

Line = tuple[int, str]
"""A line's number in the file, and its text."""

_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u2013\u2014\u2018\u2019", "  --''")
_CRI = re.compile(r"(\d{4}-\d\d-\d\dT\S{8,30}) (stdout|stderr) ([PF])(?::\S*)?(?: |$)")


class _DockerRecord(msgspec.Struct):
    log: str
    stream: str = ""
    time: str = ""


_DOCKER = msgspec.json.Decoder(_DockerRecord)


def plain(text: str) -> str:
    """`text` without colour codes, or the typography that it got in a ticket or a chat."""
    if not text.isascii():
        text = text.translate(_TYPOGRAPHY)
    return COLOUR.sub("", text) if "\x1b" in text else text


class Unwrapper:
    """Joins the parts of split container lines, and leaves the runtime's time as a prefix."""

    def __init__(self, out: Output) -> None:
        self._out = out
        self._partial: dict[bool, Line] = {}
        """By whether the stream is stderr."""
        self._record: tuple[str, bool, bool] | None = None
        """The time, stream and incompleteness of the last CRI record."""
        self._is_docker = False

    @property
    def is_wrapped(self) -> bool:
        """A container runtime wrote the file, so a word may be split over two of its lines."""
        return self._is_docker or self._record is not None

    def lines(self, block: bytes, first: int) -> Iterator[Line]:
        for number, text in enumerate(block.decode(errors="replace").split("\n")[:-1], first):
            if cri := _CRI.match(text):
                self._record = cri[1], cri[2] == "stderr", cri[3] == "P"
                yield from self._join(number, text[cri.end() :], *self._record)
            elif text.startswith('{"log":'):
                yield from self._docker(number, text)
            elif self._record and text:
                # A progress bar's carriage return has cut the record in two.
                yield from self._release(self._record[1])
                yield from self._join(number, text, *self._record)
            else:
                yield number, plain(text)

    def flush(self) -> Iterator[Line]:
        for stderr in (False, True):
            yield from self._release(stderr)

    def _docker(self, number: int, text: str) -> Iterator[Line]:
        try:
            record = _DOCKER.decode(text)
        except msgspec.DecodeError:
            yield number, plain(text)
            return
        self._is_docker = True
        partial = not record.log.endswith("\n")
        stderr = record.stream == "stderr"
        yield from self._join(number, record.log.rstrip("\r\n"), record.time, stderr, partial)

    def _join(
        self, number: int, part: str, time: str, stderr: bool, partial: bool
    ) -> Iterator[Line]:
        first, held = self._partial.get(stderr, (number, f"{time} "))
        self._partial[stderr] = first, held + part
        if partial and len(held) + len(part) > MAX_LINE_BYTES:
            self._out.skip(first, f"the parts of this line exceed {MAX_LINE_BYTES:,} bytes")
            del self._partial[stderr]
        elif not partial:
            yield from self._release(stderr)

    def _release(self, stderr: bool) -> Iterator[Line]:
        if held := self._partial.pop(stderr, None):
            yield held[0], plain(held[1])
