"""Measures, for one step, what a rank's extra own time cost the others."""

from statistics import median_high, median_low

import msgspec

from rankwatch.streams.detect.base.groups import Groups
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.slow.steps import Role, Step
from rankwatch.windows import Lane

_SLACK = 0.4


class Sample(msgspec.Struct, array_like=True, gc=False):
    wall_ns: int
    own_ns: int
    excess_ns: int
    """Own time beyond the role's."""
    sure_ns: int = 0
    """The part of the excess that overlapping communication cannot have faked."""
    imposed_ns: int = 0
    """How much longer than this rank the other members of one of its groups waited."""
    data_excess_ns: int = 0

    @property
    def share(self) -> float:
        return self.excess_ns / self.wall_ns

    def lost_ns(self, usual_wall_ns: int | None) -> int:
        """What the job lost: the cost, and no more than the step has grown."""
        cost_ns = self.cost_ns(usual_wall_ns)
        return min(cost_ns, max(self.wall_ns - usual_wall_ns, 0)) if usual_wall_ns else cost_ns

    def cost_ns(self, usual_wall_ns: int | None) -> int:
        rise_ns = self.wall_ns - usual_wall_ns if usual_wall_ns else 0
        return max(min(self.excess_ns, max(self.sure_ns, rise_ns)), 0)


class Lateness:
    def __init__(self, step: Step, ranks: dict[int, Rank], groups: Groups) -> None:
        self._step, self._ranks, self._groups = step, ranks, groups
        self._typical: dict[str, tuple[int, int, int]] = {}
        self._peers: dict[str, set[int]] = {}
        self._group_waits: dict[tuple[str, str], tuple[int, int] | None] = {}

    def sample(self, number: int, role: Role, stands_out: bool) -> Sample:
        mark = self._step.marks[number]
        own_ns = mark.own_ns
        sample = Sample(self._step.wall_ns, own_ns, own_ns - role.typical_own_ns)
        if stands_out:
            longest_own_ns, longest_wait_ns, data_ns = self._typical_of(role)
            # Where calls overlap compute, a rank that is 1 ms late lengthens each of its peers'
            # calls by 1 ms, and the sum overstates the cost. A single stretch cannot.
            slower = 1 - longest_own_ns / mark.longest_own_ns if mark.longest_own_ns else 0
            sample.sure_ns = max(int(slower * own_ns), longest_wait_ns - mark.longest_wait_ns)
            sample.imposed_ns = self._imposed_ns(number, role, sample.excess_ns)
            sample.data_excess_ns = mark.data_ns - data_ns
        return sample

    def _typical_of(self, role: Role) -> tuple[int, int, int]:
        if role.key not in self._typical:
            marks = [self._step.marks[number] for number in role.ranks]
            self._typical[role.key] = (
                median_low([mark.longest_own_ns for mark in marks]),
                median_high([mark.longest_wait_ns for mark in marks]),
                median_low([mark.data_ns for mark in marks]),
            )
        return self._typical[role.key]

    def _imposed_ns(self, number: int, role: Role, excess_ns: int) -> int:
        mark = self._step.marks[number]
        lanes = self._ranks[number].window.lanes
        used = [
            (calls, digest, wait_ns - waits[0], waits[1] - wait_ns)
            for lane, calls, wait_ns in zip(lanes, mark.lane_calls, mark.lane_waits, strict=False)
            if calls
            and lane.peer is None
            and (digest := self._groups.find(lane, number))
            and (waits := self._waits(digest, lane, role))
        ]
        # A rank that itself waits for much of the time by which it is late passes a delay on.
        if any(slack_ns > _SLACK * excess_ns for _, _, slack_ns, _ in used):
            return 0
        if role.in_pipeline and len(used) > 1:
            # A stage may have slack, and then only the rank's tensor-parallel partners wait.
            calls, digest, _, _ = busiest = max(used)
            if calls > 1 and len(self._groups.by_digest[digest].members) < len(role.ranks):
                used.remove(busiest)
        # Pipeline ranks that share no group are different stages, however alike they look.
        unshown_ns = 0 if role.in_pipeline else excess_ns
        return max(max((imposed_ns for *_, imposed_ns in used), default=unshown_ns), 0)

    def _waits(self, digest: str, lane: Lane, role: Role) -> tuple[int, int] | None:
        """The shortest and the typical time in a group's calls, of its members in this role."""
        key = (digest, role.key)
        if key not in self._group_waits:
            if role.key not in self._peers:
                self._peers[role.key] = set(role.ranks)
            peers, marks = self._peers[role.key], self._step.marks
            waits = [
                wait_ns
                for member in self._groups.by_digest[digest].members
                if member in peers
                for theirs, wait_ns in zip(
                    self._ranks[member].window.lanes, marks[member].lane_waits, strict=False
                )
                if theirs.peer is None and theirs.name == lane.name
            ]
            self._group_waits[key] = (min(waits), median_high(waits)) if len(waits) > 1 else None
        return self._group_waits[key]
