"""Core events: what every trace format is turned into.

They are also the records of the native trace format, so its lines decode straight into them.
"""

from typing import Annotated

import msgspec

from rankwatch.limits import MAX_NAME_CHARS, MAX_WORLD
from rankwatch.ranks import RankItem, count

TRACE_VERSION = 1

Int64 = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_WORLD)]
Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_WORLD)]
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)]


class _Event(msgspec.Struct, tag_field="ev", omit_defaults=True, gc=False):
    ts: Count
    """Nanoseconds on the clock of the process's host."""


class Meta(_Event, tag="meta"):
    """Who writes the events that follow."""

    v: Count
    rank: Rank | None = None
    """The global rank, or None where the source does not know it."""
    proc: Name | None = None
    job: Name | None = None
    attempt: Count | None = None
    world: Size | None = None
    host: Name | None = None
    pid: Int64 | None = None
    device: Name | Int64 | None = None
    source: Name = "native"
    """The trace format. Each source of a job is judged apart, and the verdicts are merged."""

    @property
    def process(self) -> str:
        """What tells this process from every other, among the events of its source."""
        identity = self.proc or f"{self.host}/{self.pid}/{self.ts}"
        return f"{self.source}/{self.rank}/{identity}"


class Group(_Event, tag="group"):
    """The members of a process group."""

    group: Name
    ranks: list[RankItem]

    def __post_init__(self) -> None:
        # Checked here because msgspec 0.22 segfaults on a bounded int in a union with a tuple.
        for item in self.ranks:
            start, stop, step = (item, item + 1, 1) if isinstance(item, int) else item
            if not (
                0 <= start < MAX_WORLD and 0 <= stop <= 2 * MAX_WORLD and 0 < step <= MAX_WORLD
            ):
                raise ValueError(f"a group's ranks lie below {MAX_WORLD}, and its steps above 0")
        if count(self.ranks) > MAX_WORLD:
            raise ValueError(f"a group has at most {MAX_WORLD} ranks")


class Begin(_Event, tag="B"):
    """A span begins. `id` increases within a process."""

    id: Count
    cat: str
    """`coll`, `p2p`, `step`, `phase`, `opaque`, or `call` for a span that is only timed."""
    name: Name
    group: Name | None = None
    seq: Count | None = None
    peer: Rank | None = None
    bytes: Count | None = None
    dtype: Name | None = None
    step: Int64 | None = None


class End(_Event, tag="E"):
    """A span ends. With `dur_ns`, its begin marked only the enqueue."""

    id: Count
    error: str | None = None
    dur_ns: Count | None = None


class Heartbeat(_Event, tag="hb"):
    """The process is alive."""

    id: Count | None = None
    """The newest span begun, which shows a lost begin for what it is."""
    reached: Int64 | None = None
    """The newest call that the device has started, where calls are enqueued ahead of it."""


class Exit(_Event, tag="exit"):
    """The process ends."""

    code: Int64 | None = None
    signal: Int64 | Name | None = None


class Off(_Event, tag="off"):
    """Tracing stops while the process goes on."""

    reason: str = ""


Event = Meta | Group | Begin | End | Heartbeat | Exit | Off
