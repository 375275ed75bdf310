"""What a producer publishes on the events topic."""

import msgspec
from msgspec.structs import replace

from rankwatch.columns import OTHER, Columns, in_columns, suit_columns
from rankwatch.events import Count, Event, Meta

UNKNOWN_HOST = "unknown"
"""The host of a finished file that names none."""


class Chunk(msgspec.Struct, omit_defaults=True):
    """Consecutive events of one process from one file. With no events it is a heartbeat."""

    meta: Meta
    file: str
    """Identifies the file's content: equal for every tailer that reads it, and across restarts."""
    first: Count
    """How many events of this process the file holds before these. Repeats are dropped by it."""
    events: list[Event] = []
    standing: list[Event] = []
    """Groups, open begins and the exit from before `first`, resent for a worker that lost them."""
    idle_ns: Count = 0
    """How long the producer has been at the end of the file since this process's last event."""
    behind: bool = False
    """The file holds more than has been read."""
    age_ns: Count = 0
    """How long ago the file was last written."""
    columns: Columns | None = None
    """A long chunk's begins and ends. `events` then holds only the rest."""

    def __post_init__(self) -> None:
        if (columns := self.columns) and not (
            columns.order.count(OTHER) == len(self.events) == len(columns.order) - columns.rows
        ):
            raise ValueError("a chunk's events do not fit the order of its columns")

    def in_columns(self) -> "Chunk":
        """The same chunk, with columns if its events suit them."""
        if self.columns or not suit_columns(self.events):
            return self
        columns, others = in_columns(self.events)
        return replace(self, events=others, columns=columns)

    @property
    def end(self) -> int:
        """The position after its last event."""
        return self.first + len(self.columns.order if self.columns else self.events)


class Skips(msgspec.Struct):
    """Lines of one file that could not be used, counted from its start."""

    file: str
    lines: Count
    problems: list[str] = []
    """The first few, as `path:line: reason`."""


class Origin(msgspec.Struct, omit_defaults=True, frozen=True):
    """Where a producer runs, as far as it was told."""

    node: str | None = None
    pod: str | None = None
    namespace: str | None = None


class Batch(msgspec.Struct, omit_defaults=True):
    """News of one job on one host. A producer sends at least one a second while it lives."""

    job: str
    host: str
    """The traced processes' host, which need not be the producer's."""
    chunks: list[Chunk] = []
    skips: list[Skips] = []
    origin: Origin = Origin()
    goodbye: bool = False
    """The producer was told to stop, as it is when its pod is deleted."""

    @property
    def key(self) -> bytes:
        return f"{self.job}\0{self.host}".encode()
