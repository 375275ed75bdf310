"""One attempt at one tick: which ranks can be seen, and in what condition."""

from collections import defaultdict
from enum import IntEnum, auto

from rankwatch.rules import Rules
from rankwatch.streams.detect.attempt.attempt import Attempt
from rankwatch.streams.detect.attempt.inference import infer_open_calls
from rankwatch.streams.detect.attempt.pipeline_health import Signal
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.units import to_ns

_MISSED_HEARTBEATS = 4


class Sight(IntEnum):
    """An IntEnum, because a plain one is hashed by Python code, once for every rank and tick."""

    ALIVE = auto()
    UNRESPONSIVE = auto()
    """Its heartbeat has stopped, and its producer is at the end of its file."""
    EXITED = auto()
    FAILED = auto()
    LEAVING = auto()
    """It was asked to stop, or its producer said goodbye."""
    SILENT = auto()
    """Nothing comes from its producer."""
    BEHIND = auto()
    OFF = auto()
    ABSENT = auto()
    """No trace of it has been seen."""


GONE = frozenset({Sight.EXITED, Sight.FAILED, Sight.LEAVING})


class Scene:
    """`signal` is None in a replay, which has no producers to fall silent."""

    def __init__(
        self, attempt: Attempt, rules: Rules, now_ns: int, signal: Signal | None, final: bool
    ) -> None:
        self.attempt = attempt
        self.ranks = attempt.ranks
        self.rules = rules
        self.now_ns = now_ns
        self.signal = signal
        self.final = final
        """The input has ended, so nothing is gained by waiting for more."""
        self.restarted = False
        """It has ended for a new attempt, which may be heard of before this one's last records."""
        self._silence_ns = to_ns(rules.silence_s)
        self._heartbeat_ns = to_ns(rules.heartbeat_timeout_s)
        self.proof_ns: int | None = None
        """The wait that a timeout or a dump proves, or the shortest stall if it states none."""
        self.wait_is_stated = True
        self._fill_gaps()
        self.seen: defaultdict[Sight, list[int]] = defaultdict(list)
        self._sights: dict[int, Sight] = {}
        self.longest_quiet_ns = 0
        for number, rank in self.ranks.items():
            sight = self._sights[number] = self.look(rank)
            self.seen[sight].append(number)
            if sight is Sight.ALIVE and rank.window.quiet_ns > self.longest_quiet_ns:
                self.longest_quiet_ns = rank.window.quiet_ns

    def _fill_gaps(self) -> None:
        """Bring what a source that knows less has said into the shape that the detectors read."""
        attempt = self.attempt
        if attempt.groups.whole:
            attempt.groups.span_the_job(attempt.size, len(attempt.ranks))
        if "ends" in attempt.gaps:
            infer_open_calls(attempt)
        if attempt.timeout_ns is None:
            return
        shortest_ns = to_ns(self.rules.stall_min_s)
        waits = [t.waited_ns for rank in attempt.processes() if (t := rank.window.timeout)]
        stated_ns = max((wait_ns for wait_ns in waits if wait_ns is not None), default=None)
        # The ranks' messages and dumps come seconds apart, and a late one must not look silent.
        settled = self.final or self.now_ns - attempt.timeout_ns >= self._silence_ns
        if not waits or not settled or (stated_ns is not None and stated_ns < shortest_ns):
            return
        self.proof_ns, self.wait_is_stated = stated_ns or shortest_ns, stated_ns is not None
        if "history" in attempt.gaps:
            for rank in attempt.processes():
                rank.window.progress_ns = rank.window.now_ns - self.proof_ns

    def sight(self, number: int) -> Sight:
        return self._sights.get(number, Sight.ABSENT)

    def look(self, rank: Rank) -> Sight:
        window = rank.window
        if self.proof_ns is not None and (window.timeout or not rank.failed):
            return Sight.ALIVE  # As it was at the timeout. What befell it since is the aftermath.
        if window.exit is not None:
            if rank.terminated:
                return Sight.LEAVING
            return Sight.FAILED if rank.failed else Sight.EXITED
        if rank.goodbye_ns is not None:
            return Sight.LEAVING
        if window.off is not None:
            return Sight.OFF
        if self.signal is not None and self.now_ns - rank.heard_ns > self._silence_ns:
            return Sight.SILENT
        if window.behind:
            return Sight.BEHIND
        mute_ns = window.now_ns - window.last_ns
        if mute_ns > self._heartbeat_ns and 0 < _MISSED_HEARTBEATS * window.heartbeat_ns < mute_ns:
            return Sight.UNRESPONSIVE
        return Sight.ALIVE

    def is_really_silent(self, rank: Rank) -> bool:
        """Whether we would have heard its producer, had it said anything."""
        if self.signal is None:
            return False
        return self.signal.healthy_ns(rank.partition, self.now_ns) >= self._silence_ns

    def ranks_are_still_appearing(self) -> bool:
        """Whether a rank that we have not heard of may be in a file that is yet to be read."""
        return self.signal is not None and self.now_ns - self.attempt.joined_ns < self._silence_ns

    def in_stop_grace(self) -> bool:
        """Whether part of the job has begun to stop so recently that the rest may follow."""
        since = [self.ranks[number].leaving_ns or 0 for number in self.seen[Sight.LEAVING]]
        return bool(since) and self.now_ns - min(since) < to_ns(self.rules.stop_grace_s)

    def may_be_a_producer_restart(self) -> bool:
        """Whether the only sign of an end is goodbyes, too recent to rule out a return."""
        leaving = [self.ranks[number] for number in self.seen[Sight.LEAVING]]
        if not leaving or any(rank.window.exit for rank in leaving):
            return False
        return self.now_ns - max(rank.goodbye_ns or 0 for rank in leaving) < 2 * self._silence_ns

    def stall_ns(self) -> int:
        """The wait that counts as a stall now."""
        rules, pace = self.rules, self.attempt.pace
        if self.proof_ns is not None:
            return to_ns(rules.stall_min_s)
        if pace.started:
            return pace.stall_ns(rules)
        budget_ns = to_ns(rules.startup_budget_s)
        windows = (rank.window for rank in self.ranks.values())
        if max((w.now_ns - w.meta.ts for w in windows), default=0) < budget_ns:
            return budget_ns
        # Start-up has used its budget. What is normal for the job is still unknown.
        return min(to_ns(rules.stall_max_s), budget_ns // 2)
