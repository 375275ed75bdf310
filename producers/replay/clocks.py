"""Estimates how far the clocks of one job's hosts are apart, so that a replay can interleave them.

The members of a synchronising collective leave it at nearly the same moment, so the difference
between their end times is the difference between their clocks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from rankwatch.batches import UNKNOWN_HOST
from rankwatch.events import UNKNOWN_CALL, Begin, End, Event, Group, Meta
from rankwatch.units import DATES_FROM_NS, SECOND

SAMPLES = 16
_SYNCHRONISING = ("allreduce", "allgather", "reducescatter", "alltoall", "barrier", UNKNOWN_CALL)
_UNRELATED_NS = 3600 * SECOND


class Clock(NamedTuple):
    source: str
    host: str

    @classmethod
    def of(cls, meta: Meta) -> "Clock":
        since_boot = "begins" in meta.gaps and meta.ts < DATES_FROM_NS
        if since_boot and meta.host is None and meta.rank is not None:
            return cls(meta.source, f"rank {meta.rank}")  # Each may be on another host.
        return cls(meta.source, meta.host or UNKNOWN_HOST)


class Sample:
    """When one process started, and when it left its first synchronising collectives."""

    def __init__(self, meta: Meta) -> None:
        self.meta = meta
        self.start_ns = meta.ts
        self.ends: dict[tuple[int, int], int] = {}
        """By group and sequence number."""
        self._groups: dict[str | None, int] = {}
        self._open: dict[int, tuple[int, int]] = {}

    def observe(self, events: Iterable[Event]) -> None:
        for event in events:
            if len(self.ends) >= SAMPLES:
                return
            if isinstance(event, Group):
                # With the name, since two groups may have the same members.
                self._groups[event.group] = hash((event.group, *event.ranks))
            elif isinstance(event, Begin):
                if event.seq is not None and event.group in self._groups and _synchronises(event):
                    self._open[event.id] = (self._groups[event.group], event.seq)
            elif isinstance(event, End):
                call = self._open.pop(event.id, None)
                if call and event.error is None:
                    self.ends[call] = event.ts


def _synchronises(begin: Begin) -> bool:
    name = begin.name.lower().replace("_", "")
    return begin.cat == "coll" and any(operation in name for operation in _SYNCHRONISING)


def estimate_offsets(samples: Sequence[Sample]) -> dict[Clock, int]:
    """How far each clock of one job is ahead of the median one."""
    links = _links(samples)
    offsets: dict[Clock, int] = {}
    island_of: dict[Clock, Clock] = {}
    islands: defaultdict[Clock, list[Sample]] = defaultdict(list)
    for sample in samples:
        clock = Clock.of(sample.meta)
        if clock not in offsets:
            linked = _spread(clock, links)
            offsets.update(linked)
            island_of.update(dict.fromkeys(linked, clock))
        islands[island_of[clock]].append(sample)
    _align_unrelated(list(islands.values()), offsets)
    return offsets


def _links(samples: Sequence[Sample]) -> dict[Clock, dict[Clock, int]]:
    """`links[a][b]` is how far b is ahead of a."""
    leads: defaultdict[tuple[Clock, Clock], list[int]] = defaultdict(list)
    for attempt in _attempts(samples):
        # Each member is compared with the first only, which keeps the work linear.
        firsts: dict[tuple[int, int], tuple[Clock, int]] = {}
        for sample in attempt:
            clock = Clock.of(sample.meta)
            for call, end_ns in sample.ends.items():
                anchor, anchor_ns = firsts.setdefault(call, (clock, end_ns))
                if anchor != clock:
                    leads[anchor, clock].append(end_ns - anchor_ns)
    links: defaultdict[Clock, dict[Clock, int]] = defaultdict(dict)
    for (anchor, clock), values in leads.items():
        links[anchor][clock] = median_low(values)
        links[clock][anchor] = -links[anchor][clock]
    return links


def _attempts(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    """The processes that ran together. A restart uses the same sequence numbers again."""
    runs: defaultdict[tuple[str, int | None], list[Sample]] = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.start_ns):
        if sample.ends:
            runs[sample.meta.source, sample.meta.attempt].append(sample)
    for run in runs.values():
        yield from _in_step(run) or _split_at_gaps(run)


def _in_step(run: list[Sample]) -> list[list[Sample]]:
    """The attempts, if each rank ran equally often and on one host: that needs no common clock."""
    lives: defaultdict[int | None, list[Sample]] = defaultdict(list)
    for sample in run:
        lives[sample.meta.rank].append(sample)
    moved = len({(sample.meta.rank, sample.meta.host) for sample in run}) > len(lives)
    if moved or len({len(life) for life in lives.values()}) > 1:
        return []
    return [list(attempt) for attempt in zip(*lives.values(), strict=True)]


def _split_at_gaps(run: list[Sample]) -> Iterator[list[Sample]]:
    """Cuts at the longest pauses between starts, until no part holds a rank twice."""
    parts = [run]
    while parts:
        part = parts.pop()
        if len({sample.meta.rank for sample in part}) == len(part):
            yield part
        else:
            gaps = [later.start_ns - earlier.start_ns for earlier, later in pairwise(part)]
            cut = gaps.index(max(gaps)) + 1
            parts += part[:cut], part[cut:]


def _spread(root: Clock, links: dict[Clock, dict[Clock, int]]) -> dict[Clock, int]:
    """The offsets of all clocks that shared groups tie to `root`, from their median."""
    offsets = {root: 0}
    queue = [root]
    for clock in queue:
        for neighbour, lead in links.get(clock, {}).items():
            if neighbour not in offsets:
                offsets[neighbour] = offsets[clock] + lead
                queue.append(neighbour)
    middle = median_low(offsets.values())
    return {clock: offset - middle for clock, offset in offsets.items()}


def _align_unrelated(islands: list[list[Sample]], offsets: dict[Clock, int]) -> None:
    """Lets boot-time clocks that nothing ties to the rest of the job start when it starts."""
    starts = [min(s.start_ns - offsets[Clock.of(s.meta)] for s in island) for island in islands]
    dated = [start for start in starts if start >= DATES_FROM_NS]
    reference = min(dated or starts, default=0)
    placed: set[tuple[str, int | None]] = set()
    for start, island in sorted(zip(starts, islands, strict=True), key=lambda pair: pair[0]):
        ranks = {(s.meta.source, s.meta.rank) for s in island if s.meta.rank is not None}
        restart = not placed.isdisjoint(ranks)
        placed |= ranks
        if start < DATES_FROM_NS and abs(start - reference) > _UNRELATED_NS and not restart:
            for clock in {Clock.of(sample.meta) for sample in island}:
                offsets[clock] += start - reference
