"""Measures, for one step, what a rank's extra own time cost the others."""

import msgspec

from rankwatch.streams.detect.base.groups import Groups
from rankwatch.streams.detect.base.ranks import Ranks
from rankwatch.streams.detect.slow.step import Role, Step
from rankwatch.streams.tables.arrays import median_high, median_low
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
    def __init__(self, step: Step, ranks: Ranks, groups: Groups) -> None:
        self._step, self._ranks, self._groups = step, ranks, groups
        self._typical: dict[str, tuple[int, int, int]] = {}
        self._group_waits: dict[tuple[str, str], tuple[int, int] | None] = {}

    def sample(self, row: int, role: Role, stands_out: bool) -> Sample:
        own_ns = int(self._step.own_ns[row])
        sample = Sample(self._step.wall_ns, own_ns, own_ns - role.typical_own_ns)
        if stands_out:
            mark = self._step.marks[row]
            its_own_ns, its_wait_ns = int(mark["longest_own_ns"]), int(mark["longest_wait_ns"])
            longest_own_ns, longest_wait_ns, data_ns = self._typical_of(role)
            # Where calls overlap compute, a rank that is 1 ms late lengthens each of its peers'
            # calls by 1 ms, and the sum overstates the cost. A single stretch cannot.
            slower = 1 - longest_own_ns / its_own_ns if its_own_ns else 0
            sample.sure_ns = max(int(slower * own_ns), longest_wait_ns - its_wait_ns)
            sample.imposed_ns = self._imposed_ns(row, role, sample.excess_ns)
            sample.data_excess_ns = int(mark["data_ns"]) - data_ns
        return sample

    def _typical_of(self, role: Role) -> tuple[int, int, int]:
        if role.key not in self._typical:
            marks = self._step.marks
            self._typical[role.key] = (
                median_low(marks["longest_own_ns"][role.rows]),
                median_high(marks["longest_wait_ns"][role.rows]),
                median_low(marks["data_ns"][role.rows]),
            )
        return self._typical[role.key]

    def _imposed_ns(self, row: int, role: Role, excess_ns: int) -> int:
        number = int(self._step.ranks[row])
        lanes = self._ranks[number].window.lanes
        used = [
            (calls, digest, wait_ns - waits[0], waits[1] - wait_ns)
            for lane, (calls, wait_ns) in zip(lanes, self._step.lanes_of(row), strict=False)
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
            if calls > 1 and len(self._groups.by_digest[digest].members) < len(role.rows):
                used.remove(busiest)
        # Pipeline ranks that share no group are different stages, however alike they look.
        unshown_ns = 0 if role.in_pipeline else excess_ns
        return max(max((imposed_ns for *_, imposed_ns in used), default=unshown_ns), 0)

    def _waits(self, digest: str, lane: Lane, role: Role) -> tuple[int, int] | None:
        """The shortest and the typical time in a group's calls, of its members in this role."""
        key = (digest, role.key)
        if key not in self._group_waits:
            step = self._step
            rows = step.rows_of(self._groups.by_digest[digest].members)
            waits = step.waits_in(lane.name, rows[step.role[rows] == step.role[role.rows[0]]])
            several = len(waits) > 1
            self._group_waits[key] = (int(waits.min()), median_high(waits)) if several else None
        return self._group_waits[key]
