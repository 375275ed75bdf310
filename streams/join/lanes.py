"""Counters of one process for each group and each point-to-point peer."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from rankwatch import ranks
from rankwatch.events import UNKNOWN_CALL, Begin
from rankwatch.limits import MAX_COMPARED_CALLS
from rankwatch.ranks import RankItem
from rankwatch.windows import Lane, LaneOp, Signature

FEW_ITEMS = 64
"""A list of members with more ranks and ranges than this counts towards a limit."""
_FEW_SIGNATURES = 8
"""Up to so many are cheaper to send again than to sort out."""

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
    op: LaneOp
    name: str
    peer: int | None
    entered: int
    done: int
    marked: int
    """`done` at the last mark."""
    model: Begin
    """A call like the newest one, which the next is likely to repeat."""
    codes: dict[Signature, int]
    """What the numbers in `recent` stand for. They count up from 0."""
    model_code: int = 0
    missed: int = 0
    """Of the calls from `marked` to `done`, how many were not seen to end."""
    wait_ns: int = 0
    recent: list[int] = field(default_factory=list)
    """Collectives with consecutive numbers up to `entered`, not yet reported or still open."""
    reported: int = 0
    """`entered` at the last window."""

    @classmethod
    def start(cls, index: int, first: Begin, seq: int) -> "LaneState":
        peer = None if first.cat == "coll" else first.peer
        op: LaneOp = "coll" if peer is None else "send" if first.name == "send" else "recv"
        return cls(index, op, first.group or "", peer, seq, seq, seq, first, {_signature(first): 0})

    def note(self, call: Begin) -> None:
        """Add a collective to `recent`."""
        model = self.model
        if call.bytes != model.bytes or call.name != model.name or call.dtype != model.dtype:
            self.model, self.model_code = call, self.code(call)
        self.recent.append(self.model_code)

    def code(self, call: Begin) -> int:
        return self.codes.setdefault(_signature(call), len(self.codes))

    def report(self, group: Declared | None) -> Lane:
        """The lane for a window. Finished calls are reported once."""
        digest, seat = (group.digest, group.seat) if group else ("", None)
        calls = self.recent
        if not calls:
            return Lane(self.op, self.name, digest, self.peer, self.entered, self.done, seat=seat)
        del calls[:-MAX_COMPARED_CALLS]
        if len(self.codes) > _FEW_SIGNATURES:
            signatures, codes = list(self.codes), dict[Signature, int]()
            calls = [codes.setdefault(signatures[code], len(codes)) for code in calls]
            self.codes, self.model_code = codes, calls[-1]
        new, self.reported = min(self.entered - self.reported, len(calls)), self.entered
        unfinished = self.entered - self.done
        self.recent = calls[-unfinished:] if unfinished > 0 else []
        return Lane(
            self.op,
            self.name,
            digest,
            self.peer,
            self.entered,
            self.done,
            calls,
            [*self.codes],
            seat,
            new,
        )


def lane_key(call: Begin) -> LaneKey:
    return call.group or "" if call.cat == "coll" else (call.name, call.peer or 0, call.group)


def _signature(call: Begin) -> Signature:
    if call.name in SAME_SIZE:
        return call.name, call.bytes, call.dtype
    return None if call.name == UNKNOWN_CALL else call.name, None, call.dtype


@lru_cache(maxsize=256)
def identify(name: str, members: tuple[RankItem, ...]) -> tuple[str, list[RankItem]]:
    """A group's digest and its members as ranges, however the trace spelled them.

    Cached, because each of a large group's processes declares it.
    """
    canonical = ranks.canonical(members)
    digest = hashlib.blake2b(msgspec.msgpack.encode((name, canonical)), digest_size=8)
    return digest.hexdigest(), canonical
