"""What a trace format implements, and where it puts what it reads."""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from rankwatch.events import Event, Meta
from rankwatch.limits import MAX_NAME_CHARS, MAX_PROBLEMS
from rankwatch.text import printable


class Segment(NamedTuple):
    """Consecutive events of one process, without the Meta itself."""

    meta: Meta
    events: list[Event]


class Output:
    """Collects the events and the skipped lines of one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read_ns: int | None = None
        """When the bytes were read, if live: the time of records that carry none."""
        self.skipped = 0
        self.problems: list[str] = []
        self._segments: list[Segment] = []

    def emit(self, meta: Meta, events: list[Event]) -> None:
        """Takes `events` over: the caller must not change the list afterwards."""
        if self._segments and self._segments[-1].meta is meta:
            self._segments[-1].events.extend(events)
        else:
            self._segments.append(Segment(meta, events))

    def skip(self, line: int, reason: str) -> None:
        self.skipped += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(printable(f"{self.path}:{line}: {reason[:MAX_NAME_CHARS]}"))

    def adopt(self, other: "Output") -> None:
        """Counts the skipped lines of another file as this one's."""
        self.skipped += other.skipped
        self.problems = (self.problems + other.problems)[:MAX_PROBLEMS]

    def take(self) -> list[Segment]:
        segments, self._segments = self._segments, []
        return segments


class Reader(ABC):
    """Turns one file of one format into events. It raises InputError to reject the whole file."""

    name: ClassVar[str]
    whole: ClassVar[bool] = False
    """It emits nothing before `finish`, so the size of its input is capped."""
    binary: ClassVar[bool] = False
    """It gets the bytes as they are, once gunzipped, instead of lines."""
    preamble: ClassVar[bool] = False
    """Text above the line that was recognised is normal, and not counted as skipped."""
    markers: ClassVar[tuple[bytes, ...]] = (
        b"NCCL",
        b"c10d",
        b"CollectiveFingerPrint",
        b"torch.distributed",
    )
    """With `preamble`: deep in a file, only lines that hold one are shown to `recognises`."""
    signature: ClassVar[re.Pattern[bytes] | None] = None
    """Shows a JSON document, near its start. The reader gets all of it as UTF-8, not as lines."""

    provisional: ClassVar[bool] = False
    """Other files quote its lines. So it gives way to any format in a line that it does not own."""

    def __init__(self, out: Output) -> None:
        self._out = out

    @staticmethod
    def owns(line: bytes) -> bool:
        return True

    @staticmethod
    @abstractmethod
    def recognises(line: bytes) -> bool:
        """Whether one line, or for a binary format the file's first bytes, shows this format."""

    @abstractmethod
    def read(self, block: bytes, line: int, count: int) -> None:
        """Reads `count` lines of UTF-8, each ended by LF, of which the first has number `line`.

        The first block starts with the recognised line. For a binary format both numbers are 0.
        """

    def companions(self) -> list[Path]:
        """Other files that `finish` depends on, so they must be complete by then."""
        return []

    def held_back(self) -> str | None:
        """Describes records that were read, and that only more input or `finish` will release."""
        return None

    def finish(self) -> None:  # noqa: B027
        """The file is complete."""
