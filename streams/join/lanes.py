"""Counters of one process for each group and each point-to-point peer."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from rankwatch import ranks
from rankwatch.events import UNKNOWN_CALL, Begin
from rankwatch.ranks import RankItem
from rankwatch.windows import Lane, Signature

SIGNATURES_PER_WINDOW = 256

LaneKey = str | tuple[str, int, str | None]
"""A group's name; or the direction, peer and group of sends or receives."""

SAME_SIZE = frozenset(
    {
        "all_reduce",
        "broadcast",
        "reduce",
        "reduce_scatter",
        "reduce_scatter_tensor",
        "all_gather_into_tensor",
    }
)
"""Collectives whose size all ranks must agree on. All others may be uneven."""


class Declared(msgspec.Struct, gc=False):
    """A group, as one process declared it."""

    digest: str
    members: list[RankItem]
    seat: tuple[int, int] | None = None


@dataclass(slots=True)
class LaneState:
    index: int
    op: str
    name: str
    peer: int | None
    entered: int
    done: int
    marked: int
    """`done` at the last mark."""
    closed: int = 0
    """Calls that ended since the last mark. It falls short of `done - marked` by the lost ones."""
    wait_ns: int = 0
    recent: list[Begin] = field(default_factory=list)
    """Collectives with consecutive numbers up to `entered`, not yet reported or still open."""

    def report(self, group: Declared | None) -> Lane:
        """The lane for a window. Signatures of finished calls are reported once."""
        recent = self.recent[-SIGNATURES_PER_WINDOW:]
        calls: list[Signature] = [
            (call.name, call.bytes, call.dtype)
            if call.name in SAME_SIZE
            else (None if call.name == UNKNOWN_CALL else call.name, None, call.dtype)
            for call in recent
        ]
        unfinished = self.entered - self.done
        self.recent = recent[-unfinished:] if unfinished > 0 else []
        digest, seat = (group.digest, group.seat) if group else ("", None)
        return Lane(self.op, self.name, digest, self.peer, self.entered, self.done, calls, seat)


@lru_cache(maxsize=256)
def identify(name: str, members: tuple[RankItem, ...]) -> tuple[str, list[RankItem]]:
    """A group's digest and its members as ranges, however the trace spelled them.

    Cached, because each of a large group's processes declares it.
    """
    canonical = ranks.canonical(members)
    digest = hashlib.blake2b(msgspec.msgpack.encode((name, canonical)), digest_size=8)
    return digest.hexdigest(), canonical
