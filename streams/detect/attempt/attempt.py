"""One run of a job, as one source shows it."""

from collections.abc import Iterator

import msgspec

from rankwatch.events import Gap
from rankwatch.rules import Rules
from rankwatch.streams.detect.base.groups import Groups
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.slow.imbalance import Imbalance
from rankwatch.streams.detect.slow.pace import Pace
from rankwatch.streams.detect.slow.slowdown import Slowdown
from rankwatch.streams.detect.slow.steps import Row, Rows
from rankwatch.streams.detect.slow.straggler import Stragglers
from rankwatch.units import to_ns
from rankwatch.windows import Window, Windows

_PACE = ("straggler", "slowdown", "imbalance")
_HIDDEN_BY: dict[Gap, tuple[str, ...]] = {
    # Such sources number calls by their order, which one dropped record shifts.
    "begins": ("hang", "deadlock", "mismatch", "crash"),
    "ends": ("straggler", "imbalance"),
    "calls": ("deadlock", "mismatch", "straggler", "imbalance"),
    "history": _PACE,
    "records": ("hang", "deadlock", "crash"),
    "times": _PACE,
}


class Attempt(msgspec.Struct):
    number: int = 0
    world: int | None = None
    """As the traces state it."""
    ranks: dict[int, Rank] = {}
    unranked: dict[str, Rank] = {}
    """Processes whose rank the source does not know. They are counted, and not judged."""
    joined_ns: int = 0
    """When a process was last heard of for the first time, on the detect stage's clock."""
    stalled: bool = False
    """It has hung or crashed, and not recovered."""
    timeout_ns: int | None = None
    """When a process last brought proof of a stall, on the detect stage's clock."""
    groups: Groups = msgspec.field(default_factory=Groups)
    rows: Rows = msgspec.field(default_factory=Rows)
    pace: Pace = msgspec.field(default_factory=Pace)
    stragglers: Stragglers = msgspec.field(default_factory=Stragglers)
    slowdown: Slowdown = msgspec.field(default_factory=Slowdown)
    imbalance: Imbalance = msgspec.field(default_factory=Imbalance)

    @property
    def size(self) -> int:
        return max(self.world or 0, max(self.ranks, default=len(self.unranked) - 1) + 1)

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """What its source cannot show."""
        return next((rank.window.meta.gaps for rank in self.processes()), ())

    @property
    def cannot(self) -> set[str]:
        """The kinds of incident that its source cannot show."""
        kinds = {kind for gap in self.gaps for kind in _HIDDEN_BY[gap]}
        return kinds if self.ranks else kinds | {*_PACE, "deadlock", "mismatch", "crash"}

    @property
    def is_under_way(self) -> bool:
        """Past start-up, or shown by a source that cannot tell."""
        return self.pace.started or not self.ranks or "begins" in self.gaps

    def processes(self) -> Iterator[Rank]:
        yield from self.ranks.values()
        yield from self.unranked.values()

    def update(self, rank: Rank, window: Window, message: Windows, now_ns: int) -> None:
        """Take in a window of one of this attempt's processes."""
        rank.heard_ns, rank.origin, rank.partition = now_ns, message.origin, message.partition
        rank.goodbye_ns = (rank.goodbye_ns or now_ns) if message.goodbye else None
        known = rank.window
        if (window.last_ns, window.now_ns) < (known.last_ns, known.now_ns):
            return  # A join worker is replaying what it had sent before it died.
        window.spans = max(window.spans, known.spans)
        rank.window = window
        if window.exit and rank.exit_ns is None:
            rank.exit_ns = now_ns
        marks, window.marks = window.marks, []
        if window.timeout and (window is known or not known.timeout):
            self.timeout_ns = now_ns
        if window.meta.rank is None:
            return
        self.groups.observe(window.meta.rank, window.lanes, message.groups, now_ns, len(self.ranks))
        last = rank.mark
        for mark in marks:
            # Lines without times that were read at once all have the same time.
            if last is None or (mark.end_ns, mark.index) > (last.end_ns, last.index):
                last = mark
                self.rows.add(window.meta.rank, mark, now_ns)
        rank.mark = last

    def digest_steps(self, rules: Rules, now_ns: int, final: bool = False) -> None:
        """Show the steps that all visible ranks have finished to the detectors of pace."""
        if not self.rows.pending:
            return
        patience_ns = to_ns(rules.silence_s)
        ranks = self.ranks.values()
        expected = sum(
            now_ns - rank.heard_ns < patience_ns and rank.window.off is None for rank in ranks
        )
        if any(rank.window.behind for rank in ranks):
            patience_ns *= 100
        unseen = self.cannot
        before_ns = now_ns + 1 if final else now_ns - patience_ns
        for row in self.rows.take(self.ranks, expected, before_ns):
            if self.pace.started and not row.excused and row.wall_ns > 0:
                if "straggler" not in unseen:
                    self.stragglers.observe(row, self.ranks, self.groups, self.pace, rules)
                    self.imbalance.observe(row, rules)
                if "slowdown" not in unseen:
                    self.slowdown.observe(row, self.ranks, self.stragglers.delay_ns, rules)
            stepless = self.ranks[next(iter(row.marks))].window.stepless
            whole = self.pace.started or not stepless or self._is_whole_step(row)
            self.pace.observe(row, stepless, whole, rules)

    def _is_whole_step(self, row: Row) -> bool:
        """A repeat that stays inside one of the job's smaller groups is likely a layer."""
        number, mark = next(iter(row.marks.items()))
        window = self.ranks[number].window
        used = [lane for lane, calls in zip(window.lanes, mark.lane_calls, strict=False) if calls]
        if len(used) != 1 or used[0].peer is not None:
            return True
        digest = self.groups.find(used[0], number)
        return digest is None or len(self.groups.by_digest[digest].members) >= len(self.ranks)
