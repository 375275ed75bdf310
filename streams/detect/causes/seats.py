"""Where a rank runs and when it stopped, and which node facts are about it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from rankwatch.events import Fault, Gauge
from rankwatch.hardware import host_key, pci_key, same_host, uuid_key
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.base.ranks import Ranks
from rankwatch.streams.detect.causes.nodes import Node, Nodes
from rankwatch.units import SECOND

_VAGUEST_NS = 300 * SECOND
"""A counter that went unread for longer may have risen at any time."""


class Seat(msgspec.Struct, kw_only=True, gc=False):
    """It outlives its attempt, for a cause that comes late. Times are on its host's clock."""

    rank: int
    name: str
    """Its machine, as incidents give it."""
    host: str
    node: str | None = None
    pod: str | None = None
    pid: int | None = None
    device: str | None = None
    uuid: str | None = None
    pci: str | None = None
    now_ns: int = 0
    moved_ns: int = 0
    stopped_ns: int = 0
    """When it last moved, or entered the oldest call that it is in."""
    last_ns: int = 0
    """It has written nothing since, and was due to by then."""
    exited: bool = False

    @classmethod
    def of(cls, number: int, rank: Rank) -> "Seat":
        window, meta = rank.window, rank.window.meta
        uuid, pci = rank.gpu
        waits = [call.begin.ts for call in window.calls if not call.passed]
        return cls(
            rank=number,
            name=rank.node,
            host=meta.host or rank.node,
            node=rank.origin.node or meta.node,
            pod=rank.origin.pod,
            pid=meta.pid,
            device=rank.device,
            uuid=uuid,
            pci=pci,
            now_ns=window.now_ns,
            moved_ns=window.progress_ns,
            stopped_ns=min([window.progress_ns, *waits]),
            last_ns=window.exit.ts if window.exit else window.last_ns + window.heartbeat_ns,
            exited=window.exit is not None,
        )

    @property
    def names(self) -> set[str]:
        return {host_key(self.host), host_key(self.name), self.uuid or ""}

    def is_on(self, node: Node) -> bool:
        if self.uuid in node.gpus:
            return True
        if self.node and node.node:  # A scheduler's nodes may share one host name.
            return same_host(self.node, node.node)
        theirs = (node.host, node.node or node.host)
        return any(same_host(ours, name) for ours in (self.host, self.name) for name in theirs)

    def has_gpu_of(self, fault: Fault, nodes: list[Node]) -> bool | None:
        """None if the two do not name a GPU in the same way."""
        uuid, pci = uuid_key(fault.gpu_uuid), pci_key(fault.pci)
        if uuid and self.uuid:
            return uuid == self.uuid
        ours = self.pci or next((p for n in nodes if (p := n.gpus.get(self.uuid or ""))), None)
        return pci == ours if pci and ours else None


class Hit(NamedTuple):
    """A fault of a rank's machine."""

    seat: Seat
    fault: Fault
    own: bool | None
    """Whether it is of the rank's own GPU."""

    def lies_in(self, since_ns: int, until_ns: int) -> bool:
        fault = self.fault
        overlaps = since_ns <= fault.ts and fault.ts - fault.within_ns <= until_ns
        return overlaps and fault.within_ns <= _VAGUEST_NS


@dataclass(frozen=True, slots=True)
class Machines:
    """The node facts, as one job may see them."""

    nodes: Nodes
    job: str
    others: Callable[[], Iterable[Ranks]]
    """The ranks of the other live jobs."""

    def of(self, seat: Seat) -> list[Node]:
        return [node for node in self.nodes.named(seat.names, self.job) if seat.is_on(node)]

    def hits(self, seats: Iterable[Seat]) -> Iterator[Hit]:
        for seat in seats:
            nodes = self.of(seat)
            for fault in (fault for node in nodes for fault in node.faults):
                yield Hit(seat, fault, fault.part == "gpu" and seat.has_gpu_of(fault, nodes))

    def gauge(self, seat: Seat, name: str) -> Gauge | None:
        keys = (name, seat.uuid or ""), (name, seat.pci or "")
        found = [node.gauges[key] for node in self.of(seat) for key in keys if key in node.gauges]
        return max(found, key=lambda gauge: gauge.ts, default=None)

    def troubled_seats(self, ranks: Ranks, most: int, since_ns: int = 0) -> list[Seat]:
        """Of the ranks on up to `most` nodes with faults since then. No other rank is read."""
        if not self.nodes.troubled:
            return []
        nodes = self.nodes.named(sorted(ranks.by_place.keys() & self.nodes.troubled), self.job)
        recent = [node for node in nodes if node.faults and node.troubled_ns >= since_ns]
        return _seats_on(recent[:most], ranks)

    def is_taken(self, hit: Hit, own: Ranks) -> bool:
        """Whether the GPU is known to be another rank's, of this job or another."""
        nodes = self.of(hit.seat)
        return any(
            seat.has_gpu_of(hit.fault, nodes) and not seat.exited
            for ranks in (own, *self.others())
            for seat in _seats_on(nodes, ranks)
        )


def _seats_on(nodes: list[Node], ranks: Ranks) -> list[Seat]:
    seats: dict[int, Seat] = {}
    for node in nodes:
        for number in {n for name in node.names for n in ranks.by_place.get(name, ())}:
            if number not in seats and (seat := Seat.of(number, ranks[number])).is_on(node):
                seats[number] = seat
    return [seats[number] for number in sorted(seats)]
