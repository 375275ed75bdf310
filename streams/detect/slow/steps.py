"""Lines up the ranks' marks step by step, and sorts each step's ranks into roles."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from rankwatch.streams.detect.base.rank import Rank, Work
from rankwatch.windows import Mark

_MAX_PENDING_MARKS = 500_000
_MAX_PENDING_STEPS = 1024


class _Pending(msgspec.Struct):
    since_ns: int
    marks: dict[int, Mark] = {}


@dataclass(slots=True)
class Role:
    """The ranks that did the same work in one step, told by what they called."""

    key: str
    ranks: list[int]
    own: list[int]
    typical_own_ns: int
    """The lower median, which stays a healthy rank's with half of the role slow."""
    in_pipeline: bool


@dataclass(slots=True)
class Step:
    """One step of the whole job."""

    marks: dict[int, Mark]
    roles: list[Role]
    wall_ns: int
    excused: bool
    calls: float
    """Calls per rank, as a measure of how much work the step held."""


class Steps(msgspec.Struct):
    pending: dict[int, _Pending] = {}
    size: int = 0

    def add(self, rank: int, mark: Mark, now_ns: int) -> None:
        step = self.pending.get(mark.index)
        if step is None:
            step = self.pending[mark.index] = _Pending(now_ns)
        self.size += rank not in step.marks
        step.marks[rank] = mark

    @property
    def overfull(self) -> bool:
        return self.size > _MAX_PENDING_MARKS or len(self.pending) > _MAX_PENDING_STEPS

    def take(self, ranks: dict[int, Rank], expected: int, before_ns: int) -> Iterator[Step]:
        """The steps that all `expected` ranks have passed, or that began before `before_ns`."""
        indexes = list(self.pending)
        ready = 0
        for position, step in enumerate(self.pending.values(), 1):
            if len(step.marks) >= expected or step.since_ns < before_ns:
                ready = position
        for position, index in enumerate(indexes):
            if position >= ready and not self.overfull:
                break
            marks = self.pending.pop(index).marks
            self.size -= len(marks)
            if not marks.keys() <= ranks.keys():
                marks = {rank: mark for rank, mark in marks.items() if rank in ranks}
            if marks:
                yield _step(marks, ranks)


_name = lru_cache(maxsize=256)(str)


def _step(marks: dict[int, Mark], ranks: dict[int, Rank]) -> Step:
    depths = _depths(marks)
    roles: dict[tuple[int, tuple[int, ...]], Role] = {}
    calls = 0
    excused = False
    for number, mark in marks.items():
        rank = ranks[number]
        work = rank.work
        if work is None or work.lane_calls != mark.lane_calls:
            work = rank.work = _work(rank, mark)
        calls += work.calls
        excused |= mark.excused
        if mark.lossy:
            continue
        key = (depths.get(number, 0), work.shape)
        if key in roles:
            role = roles[key]
            role.ranks.append(number)
            role.own.append(mark.wall_ns - mark.wait_ns)
        else:
            roles[key] = Role(_name(key), [number], [mark.own_ns], 0, work.shape[0] > 0)
    for role in roles.values():
        role.typical_own_ns = sorted(role.own)[(len(role.own) - 1) // 2]
    walls = sorted([mark.wall_ns for mark in marks.values()])
    return Step(marks, [*roles.values()], walls[len(walls) // 2], excused, calls / len(marks))


def _work(rank: Rank, mark: Mark) -> Work:
    lanes = zip(rank.window.lanes, mark.lane_calls, strict=False)
    used = [(lane.peer, count) for lane, count in lanes if count]
    collectives = sorted(count for peer, count in used if peer is None)
    return Work(mark.lane_calls, sum(mark.lane_calls), (len(used) - len(collectives), *collectives))


def _depths(marks: dict[int, Mark]) -> dict[int, int]:
    """Each rank's pipeline stage: how many ranks its first receive is downstream of."""
    depths: dict[int, int] = {}
    for start, first in marks.items():
        if first.upstream is None or start in depths:
            continue
        if (depth := depths.get(first.upstream, -1)) > 0:
            depths[start] = depth + 1
            continue
        path: dict[int, None] = {}
        rank = start
        while rank not in depths and rank not in path:
            upstream = marks[rank].upstream if rank in marks else None
            if upstream is None:
                break
            path[rank] = None
            rank = upstream
        # A ring, as in ring attention, has no first stage: its ranks are alike.
        in_ring = rank in path or depths.get(rank) == -1
        for depth, follower in enumerate(reversed(path), depths.get(rank, 0) + 1):
            depths[follower] = -1 if in_ring else depth
    return depths
