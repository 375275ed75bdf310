"""The ranks of an NCCL log: their communicators, and how many calls they have made in each."""

from collections import Counter
from dataclasses import dataclass, field

from rankwatch.events import TRACE_VERSION, Begin, End, Event, Exit, Gap, Group, Meta, Off
from rankwatch.producers.formats.base.bounded import digest
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.logs.prefixes import Stamps

SOURCE = "nccl-log"


def gaps(timed: bool) -> tuple[Gap, ...]:
    return ("ends",) if timed else ("ends", "times")


@dataclass(slots=True, eq=False)
class Communicator:
    """One rank's handle on a communicator."""

    name: str
    """Equal on all members."""
    index: int
    size: int
    owner: "Rank"
    declared: bool = False
    calls: Counter[tuple[str, int] | None] = field(default_factory=Counter)
    """Collectives under None, sends and receives by direction and peer. NCCL's own opCount counts
    kernel launches, and in recent versions stays 0 within a host."""


class Rank:
    """What one process does on one device. It is announced with its first call."""

    def __init__(self, out: Output, stamps: Stamps, host: str, pid: int, device: int) -> None:
        self.device = device
        self.communicators: list[Communicator] = []
        self._out = out
        self._stamps = stamps
        self._host = host
        self._pid = pid
        self._largest: Communicator | None = None
        self._labelled: int | None = None
        """The rank that a launcher's prefix gave it."""
        self._meta: Meta | None = None
        self._timed = True
        self._lost = False
        self._last_ns = 0
        self._next_id = 0

    def join(self, comm: Communicator, label: int | None, time_ns: int | None) -> None:
        self.communicators.append(comm)
        if self._meta is None:
            self._timed &= time_ns is not None
            self._labelled = label if self._labelled is None else self._labelled
        if self._largest and comm.size <= self._largest.size:
            return
        self._largest = comm
        if self._meta and (self._labelled is None or comm.index > (self._meta.rank or 0)):
            self._end(Off(self._now(time_ns), "a larger communicator gives this process its rank"))

    def leave(self, comm: Communicator, time_ns: int | None) -> None:
        self.communicators.remove(comm)
        if not self.communicators:
            self._end(Exit(self._now(time_ns), code=0))

    def lose_count(self, reason: str) -> None:
        """A call went missing, so every later one would be paired with the wrong ones."""
        self._end(Off(self._now(None), reason))
        self._lost = True

    def call(self, comm: Communicator, begin: Begin, time_ns: int | None) -> None:
        """Completes `begin` with its time, id and position, and emits it as an enqueue."""
        if self._lost:
            return
        if self._meta is None:
            self._timed &= time_ns is not None
        begin.ts = ts = self._now(time_ns)
        meta = self._meta = self._meta or self._identify(self._largest or comm, ts)
        begin.id = self._next_id
        self._next_id += 1
        events: list[Event] = [begin, End(ts, begin.id)]
        if begin.cat != "call":
            lane = None if begin.peer is None else (begin.name, begin.peer)
            begin.group, begin.seq = comm.name, comm.calls[lane]
            comm.calls[lane] += 1
            if not comm.declared:
                comm.declared = True
                events.insert(0, self._group(comm, ts))
        self._out.emit(meta, events)

    def _identify(self, largest: Communicator, ts: int) -> Meta:
        return Meta(
            ts,
            TRACE_VERSION,
            # An index in a subgroup and a launcher's count per host can both only be too low.
            rank=max(largest.index, self._labelled or 0),
            proc=digest(self._host, self._pid, largest.name),
            world=largest.size if self._labelled is None else None,
            host=self._host,
            pid=self._pid,
            device=self.device,
            source=SOURCE,
            gaps=gaps(self._timed),
        )

    def _group(self, comm: Communicator, ts: int) -> Group:
        if comm is self._largest and self._labelled is None:
            return Group(ts, comm.name, [(0, comm.size, 1)])
        return Group(ts, comm.name, [], size=comm.size, index=comm.index)

    def _now(self, time_ns: int | None) -> int:
        if not self._timed:
            return self._stamps.next()
        self._last_ns = time_ns or self._last_ns
        return self._last_ns

    def _end(self, event: Exit | Off) -> None:
        if self._meta:
            self._out.emit(self._meta, [event])
        self._meta = None
        for comm in self.communicators:
            comm.declared = False
