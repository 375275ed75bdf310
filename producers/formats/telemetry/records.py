"""What the formats with one record a line have in common."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from rankwatch.limits import MAX_NAME_CHARS
from rankwatch.producers.formats.base.format import Output, Reader
from rankwatch.producers.formats.base.terminal import COLOUR
from rankwatch.text import printable

MAX_PROCESSES = 1024
"""How many processes of one file are remembered."""

K = TypeVar("K")
V = TypeVar("V")


class LineReader(Reader):
    """Other programs' lines may stand anywhere in the file, and are not counted as skipped."""

    preamble = True

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._line = 0

    def read(self, block: bytes, line: int, count: int) -> None:
        for number, text in enumerate(plain(block).split("\n"), line):
            if text := text.strip():
                self._line = number
                try:
                    self._read_line(text)
                except ValueError as error:
                    self._skip(str(error))

    @abstractmethod
    def _read_line(self, text: str) -> None:
        """Raises ValueError, with the reason, to have the line counted as skipped."""

    def _skip(self, reason: str) -> None:
        """Counts a loss against the line in hand."""
        self._out.skip(self._line, reason)

    def _recall(self, known: dict[K, V], key: K, make: Callable[[], V]) -> V:
        """The process under `key`. A new one displaces the one that has been silent longest."""
        process = known.pop(key) if key in known else make()
        known[key] = process
        if len(known) > MAX_PROCESSES:
            del known[next(iter(known))]
            self._skip(f"over {MAX_PROCESSES:,} processes, so one is forgotten: split the file")
        return process


def plain(data: bytes) -> str:
    """The text without colour codes, byte order marks and no-break spaces."""
    text = data.decode(errors="replace").replace("\ufeff", "").replace("\xa0", " ")
    return COLOUR.sub("", text) if "\x1b" in text else text


def name(text: str) -> str:
    """`text`, fit to be a name in an event."""
    return printable(text)[:MAX_NAME_CHARS]


def time_ns(value: int) -> int:
    if not 0 <= value <= 2**62:
        raise ValueError("the time is out of range")
    return value
