"""Process groups: their members, and whether the members agree on each call."""

from bisect import bisect_left, insort
from collections.abc import Mapping
from functools import lru_cache

import msgspec
import numpy as np

from rankwatch import ranks
from rankwatch.limits import (
    MAX_COMPARED_CALLS,
    MAX_GROUPS,
    MAX_JOB_GROUPS,
    MAX_JOB_MEMBERSHIPS,
    MAX_UNSEEN_MEMBERSHIPS,
)
from rankwatch.ranks import RankItem
from rankwatch.streams.detect.base.rank import TAKEN, Rank
from rankwatch.windows import GroupCalls, Lane, Signature, Spelling

_RECENT_CALLS = 32
_CALLS_FOR_LATE_MEMBERS = 512
"""Kept where members may yet turn up: at a group's start, or while the job's size is unknown."""
_UNSEEN: Signature = (None, None, None)
"""It matches any call."""
_MAX_WHOLE_GROUPS = 8
_UNKNOWN_PEER = -1
"""The peer of a send or receive whose seat in its group no process has claimed."""
_SPELLINGS = msgspec.msgpack.Decoder(Spelling)


@lru_cache(maxsize=4096)
def _shared(signature: Signature) -> Signature:
    """One object for equal signatures, so that lists of them compare at a glance."""
    return signature


def _spelled(calls: list[int], signatures: list[Signature]) -> list[Signature]:
    return [*map([*map(_shared, signatures)].__getitem__, calls)]


@lru_cache(maxsize=256)
def _unpacked(packed: bytes) -> tuple[list[Signature], bool]:
    """The calls, which must not be changed, and whether all say what they are."""
    signatures, calls = _SPELLINGS.decode(packed)
    return _spelled(calls, signatures), all(op for op, _, _ in signatures)


class Dispute(msgspec.Struct):
    """The first position at which the members of a group made different calls."""

    seq: int
    reference: Signature
    """The call of whichever member was heard first."""
    dissent: dict[int, Signature]
    since_ns: int
    latest_ns: int
    """When the members last disagreed, here or later."""
    latest: tuple[int, int] | None = None
    """The furthest position at which they did, after the member that differed there."""


class Group(msgspec.Struct):
    name: str
    members: list[int]
    base: int = 0
    reference: list[Signature] = msgspec.field(default_factory=list, name="ledger")
    """The reference call at each sequence number from `base`."""
    heard: dict[int, tuple[int, int]] = {}
    """The range of sequence numbers that each member's calls were compared over."""
    vague: dict[int, None] = {}
    """Members that do not say what they call, and so have no vote."""
    dispute: Dispute | None = None
    seats: dict[int, int] | None = None
    """Ranks by their index, in a group whose members are gathered as they appear."""
    size: int | None = None
    """The size of such a group."""
    trim_at: int = 2 * _RECENT_CALLS
    """The length of `reference` at which it is next trimmed."""
    keeps: int = _RECENT_CALLS
    """The fewest calls that `reference` is trimmed to."""
    reached: dict[int, int] = {}
    """Where a member's range ends, if it has grown since `heard`. It is cheaper to keep up."""

    def __post_init__(self) -> None:
        self.reference = [*map(_shared, self.reference)]

    def __contains__(self, rank: int) -> bool:
        at = bisect_left(self.members, rank)
        return at < len(self.members) and self.members[at] == rank

    def compare(self, rank: int, first: int, calls: list[Signature], now_ns: int) -> int:
        """Check a member's newest calls, from number `first` on, against the reference calls.

        Returns how many of its calls went unchecked, as its window or the reference was short.
        """
        entered = first + len(calls)
        gap = first - self.base - len(self.reference)
        if gap > (MAX_COMPARED_CALLS if self.reference else _CALLS_FOR_LATE_MEMBERS):
            self.base, self.reference = first, []
        elif gap > 0:
            self.reference += [_UNSEEN] * gap  # The next member that shows them fills them in.
        elif first < self.base:
            calls, first = calls[self.base - first :], min(self.base, entered)
        low, high = self._range(rank) or (first, first)
        if not calls and high >= first:
            return 0
        self.heard[rank] = (low if high >= first else first, entered)
        self.reached.pop(rank, None)
        if calls:
            known = self.reference[first - self.base : first - self.base + len(calls)]
            if known != calls[: len(known)]:
                self._disagree(rank, first, known, calls, now_ns)
            if calls[-1][0] is None:
                self.vague[rank] = None
            self._extend(calls[len(known) :])
        return max(first - high, 0)

    def compare_all(self, agreed: GroupCalls, left_out: set[int], now_ns: int) -> int:
        """The same for members that agree with each other, and have no gap before these calls."""
        (calls, are_named), at = _unpacked(agreed.calls), agreed.first - self.base
        known = self.reference[at : at + len(calls)]
        if (
            0 <= at <= len(self.reference) > 0
            and known == calls[: len(known)]
            and are_named
            and (not left_out or left_out.isdisjoint(agreed.ranks))
        ):
            self.reached.update(zip(agreed.ranks, agreed.entered, strict=True))
            self._extend(calls[len(known) :])
            return 0
        at, firsts = agreed.first, np.frombuffer(agreed.firsts, "<i8").tolist()
        return sum(
            self.compare(rank, first, calls[first - at : entered - at], now_ns)
            for rank, first, entered in zip(agreed.ranks, firsts, agreed.entered, strict=True)
            if rank not in left_out
        )

    def skip_to(self, rank: int, entered: int) -> int:
        """A member shows no calls. Returns how many it has made that went unchecked."""
        heard = self._range(rank)
        if heard and heard[1] >= entered:
            return 0
        self.heard[rank] = entered, entered
        self.reached.pop(rank, None)
        return entered - heard[1] if heard else 0

    def _range(self, rank: int) -> tuple[int, int] | None:
        heard = self.heard.get(rank)
        return (heard[0] if heard else 0, self.reached[rank]) if rank in self.reached else heard

    def _extend(self, calls: list[Signature]) -> None:
        """Keeps the calls that some member has yet to be compared with, and the last few."""
        self.reference += calls
        if len(self.reference) <= self.trim_at:
            return
        end, size, highs = (
            self.base + len(self.reference),
            self.size or len(self.members),
            self.reached,
        )
        if not 0 < size <= len(highs):
            highs = {rank: high for rank, (_, high) in self.heard.items()} | highs
        slowest = min(highs.values()) if len(highs) >= size else self.base
        kept = min(max(end - slowest, self.keeps), MAX_COMPARED_CALLS, len(self.reference))
        self.base, self.trim_at = end - kept, kept + _RECENT_CALLS
        del self.reference[:-kept]

    def _disagree(
        self, rank: int, first: int, known: list[Signature], calls: list[Signature], now_ns: int
    ) -> None:
        for seq, (reference, call) in enumerate(zip(known, calls, strict=False), first):
            if all(a is None or b is None or a == b for a, b in zip(reference, call, strict=True)):
                if reference[0] is None:
                    self.reference[seq - self.base] = call
                continue
            if self.dispute is None or seq < self.dispute.seq:
                self.dispute = Dispute(seq, reference, {}, now_ns, now_ns)
            if seq == self.dispute.seq:
                self.dispute.dissent[rank] = call
            self.dispute.latest_ns = now_ns
            if self.dispute.latest is None or seq > self.dispute.latest[1]:
                self.dispute.latest = rank, seq

    def has_agreed_since(self, since_ns: int) -> bool:
        """Whether the members have gone past their dispute, and not differed since `since_ns`."""
        if self.dispute is None:
            return True
        went_on = self.base + len(self.reference) > self.dispute.seq + 1
        return went_on and self.dispute.latest_ns < since_ns

    def votes(self, dispute: Dispute) -> dict[Signature, list[int]]:
        """Who made which call at the disputed position."""
        votes: dict[Signature, list[int]] = {}
        for rank in sorted(self.heard.keys() | self.reached.keys()):
            low, high = self._range(rank) or (0, 0)
            if rank in dispute.dissent or (low <= dispute.seq < high and rank not in self.vague):
                votes.setdefault(dispute.dissent.get(rank, dispute.reference), []).append(rank)
        return votes


class Groups(msgspec.Struct):
    by_digest: dict[str, Group] = {}
    by_name: dict[str, list[str]] = {}
    disputed: dict[str, None] = {}
    whole: list[str] = []
    memberships: int = 0
    dropped: int = 0
    uncompared: int = 0

    def find(self, lane: Lane, rank: int) -> str | None:
        """The digest of a lane's group. If the rank's own declaration was lost, a peer's serves."""
        if lane.digest:
            return lane.digest if lane.digest in self.by_digest else None
        named = self.by_name.get(lane.name, ())
        return next((digest for digest in named if rank in self.by_digest[digest]), None)

    def observe(
        self,
        rank: int,
        lanes: list[Lane],
        declared: dict[str, list[RankItem]],
        now_ns: int,
        seen: int,
    ) -> None:
        """`seen` is the number of ranks that the job has shown."""
        for lane in lanes:
            if lane.digest in declared and lane.digest not in self.by_digest:
                self._declare(lane, declared[lane.digest], seen)
            if lane.seat and lane.digest in self.by_digest:
                self._seat(self.by_digest[lane.digest], rank, lane, *lane.seat)
            if lane.peer is None and (digest := self.find(lane, rank)):
                group = self.by_digest[digest]
                if lane.calls:
                    calls = _spelled(lane.calls, lane.signatures)
                    self.uncompared += group.compare(rank, lane.entered - len(calls), calls, now_ns)
                else:
                    self.uncompared += group.skip_to(rank, lane.entered)
                if group.dispute:
                    self.disputed[digest] = None
            lane.calls = lane.signatures = TAKEN

    def observe_all(self, calls: list[GroupCalls], left_out: set[int], now_ns: int) -> None:
        """Compares the calls of a sheet, but for those of the ranks that are left out."""
        for agreed in calls:
            if group := self.by_digest.get(agreed.digest):
                self.uncompared += group.compare_all(agreed, left_out, now_ns)
                if group.dispute:
                    self.disputed[agreed.digest] = None

    def declared(self) -> dict[str, list[RankItem]]:
        """The members of each group, as a message gives them."""
        return {digest: ranks.compress(group.members) for digest, group in self.by_digest.items()}

    def renew_disputes(self, ranks: Mapping[int, Rank], now_ns: int) -> None:
        """One is current while a call that differs is open: its device may be far behind."""
        for digest in self.disputed:
            group = self.by_digest[digest]
            if (dispute := group.dispute) and dispute.latest and dispute.latest[0] in ranks:
                number, seq = dispute.latest
                lanes = (lane for lane in ranks[number].window.lanes if lane.peer is None)
                if any(lane.name == group.name and lane.done <= seq for lane in lanes):
                    dispute.latest_ns = now_ns

    def forget_disputes(self, before_ns: int) -> None:
        """Forget those of the groups that have agreed since then."""
        for digest in list(self.disputed):
            group = self.by_digest[digest]
            if group.has_agreed_since(before_ns):
                group.dispute = None
                del self.disputed[digest]

    def span_the_job(self, size: int, seen: int) -> None:
        """Fill in the groups that were declared as all of the job's ranks."""
        if size > _room(seen):
            return
        for digest in self.whole:
            group = self.by_digest[digest]
            if len(group.members) != size:
                group.members = list(range(size))

    def _seat(self, group: Group, rank: int, lane: Lane, index: int, size: int) -> None:
        group.seats, group.size = group.seats or {}, size
        if rank not in group and self.memberships < MAX_JOB_MEMBERSHIPS:
            self.memberships += 1
            group.seats[index] = rank
            insort(group.members, rank)
        if lane.peer is not None:
            lane.peer = group.seats.get(lane.peer, _UNKNOWN_PEER)

    def _declare(self, lane: Lane, members: list[RankItem], seen: int) -> None:
        size = ranks.count(members)
        if len(self.by_digest) >= MAX_JOB_GROUPS or self.memberships + size > _room(seen):
            self.dropped += 1
            return
        self.memberships += size
        group = self.by_digest[lane.digest] = Group(lane.name, ranks.expand(members))
        if not members and not lane.seat and len(self.whole) < _MAX_WHOLE_GROUPS:
            self.whole.append(lane.digest)
            group.keeps = _CALLS_FOR_LATE_MEMBERS
        self.by_name.setdefault(lane.name, []).append(lane.digest)


def _room(seen: int) -> int:
    """Each member costs work at every tick of a stall, so a claimed size alone buys only so many.

    A group that found no room is declared again, by when a job of that size has shown its ranks.
    """
    return min(MAX_UNSEEN_MEMBERSHIPS + seen * MAX_GROUPS, MAX_JOB_MEMBERSHIPS)
