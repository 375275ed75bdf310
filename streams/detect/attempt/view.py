"""One attempt at one tick, as the detectors read it: each rank, and the condition that it is in."""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum, auto
from functools import cached_property

from msgspec.structs import replace

from rankwatch.lifecycle import Ending
from rankwatch.rules import Rules
from rankwatch.streams.detect.attempt.attempt import Attempt
from rankwatch.streams.detect.attempt.history import as_they_ended, silent_for_good_ns
from rankwatch.streams.detect.attempt.inference import with_inferred_calls
from rankwatch.streams.detect.attempt.pipeline_health import PipelineHealth
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.base.ranks import Ranks
from rankwatch.streams.tables.arrays import Flags, Ints
from rankwatch.streams.tables.rows import BEHIND, EXITED, GOODBYE, OFF
from rankwatch.units import SECOND, to_ns

_MISSED_HEARTBEATS = 4
_MISSED_ONE_HEARTBEAT = 1.4
"""In intervals between heartbeats, with room for jitter."""
_LATE_NS = 4 * SECOND
_USUAL_LAG_NS = 5 * SECOND
_STEPS_APART = 2
"""Ranks that train together differ by no more steps than this."""
_LIKELY_LOST = 0.002


class Condition(IntEnum):
    """An IntEnum, because a plain one is hashed by Python code, once for every rank and tick."""

    ALIVE = auto()
    UNRESPONSIVE = auto()
    """Its heartbeat has stopped, and its producer is at the end of its file."""
    VANISHED = auto()
    """Its heartbeat stopped, and then its producer said goodbye, as when a container is killed."""
    EXITED = auto()
    FAILED = auto()
    LEAVING = auto()
    """It was asked to stop, or its producer said goodbye while it still ran."""
    SILENT = auto()
    """Nothing comes from its producer."""
    BEHIND = auto()
    OFF = auto()
    ABSENT = auto()
    """No trace of it has been seen."""


GONE = (Condition.VANISHED, Condition.EXITED, Condition.FAILED, Condition.LEAVING)
UNOBSERVED = (Condition.SILENT, Condition.BEHIND, Condition.OFF, Condition.ABSENT)


class View:
    """Building it and reading it change nothing in the attempt.

    `health` is None in a replay, which has no producers to fall silent.
    """

    def __init__(
        self,
        attempt: Attempt,
        rules: Rules,
        now_ns: int,
        health: PipelineHealth | None,
        final: bool = False,
        restarted: bool = False,
    ) -> None:
        self.attempt = attempt
        self.rules = rules
        self.now_ns = now_ns
        self.health = health
        self.over_for_ns: int | None = None
        """If its traces ended long ago, how long. The view then shows it as it was at that time."""
        if health is not None and not restarted:
            self.over_for_ns = silent_for_good_ns(attempt, rules, now_ns, health)
        self.final = final or restarted or self.over_for_ns is not None
        """Its input has ended, so nothing is gained by waiting for more."""
        self.restarted = restarted
        """It has ended for a new attempt, which may be heard of before this one's last records."""
        self._silence_ns = to_ns(rules.silence_s)
        self._heartbeat_ns = to_ns(rules.heartbeat_timeout_s)
        self.proof_ns, self.wait_is_stated = self._proven_wait()
        """The wait that a timeout or a dump proves, or the shortest stall if it states none."""
        self.ranks = self._ranks()
        self.seen: defaultdict[Condition, list[int]] = defaultdict(list)
        self.alive = self._surely_alive()
        """By slot in `ranks`."""
        self._conditions: dict[int, Condition] = {}
        """Of the ranks that are not surely alive."""
        others = (~self.alive).nonzero()[0]
        for slot, number in zip(others.tolist(), self.ranks.numbers(others), strict=True):
            condition = self._conditions[number] = self.condition_of(self.ranks[number])
            if condition is Condition.ALIVE:
                self.alive[slot] = True
            else:
                self.seen[condition].append(number)
        self.seen[Condition.ALIVE] = self.ranks.numbers(self.alive)
        if waiters := self._silent_waiters():
            self._conditions.update(dict.fromkeys(waiters, Condition.ALIVE))
            self.seen[Condition.ALIVE] += waiters
            self.alive[self.ranks.slots(waiters)[0]] = True
        self.longest_quiet_ns = int(self.ranks.quiet_ns.max(initial=0, where=self.alive))
        if mute := self.seen[Condition.UNRESPONSIVE]:
            mute[:] = [n for n in mute if self._conditions[n] is Condition.UNRESPONSIVE]

    def _surely_alive(self) -> Flags:
        """Spares nearly all ranks `condition_of`, which decides on the rest."""
        rows, heard = self.ranks.rows, self.ranks.heard
        alive = ~self.ranks.having(EXITED | GOODBYE | OFF | BEHIND)
        mute_ns = rows["now_ns"] - rows["last_ns"]
        alive &= (mute_ns <= self._heartbeat_ns) | (rows["heartbeat_ns"] == 0)
        if self.health and not self.final:
            alive &= heard["heard_ns"] >= self.now_ns - self._silence_ns
        lag_ns = heard["heard_ns"] - heard["offset_ns"] - rows["now_ns"]
        late = (lag_ns > _LATE_NS) & (heard["has_offset"] == 1)
        if late.any():
            alive &= ~late | (lag_ns - self._least_lag_ns <= _LATE_NS)
        return alive

    def _silent_waiters(self) -> list[int]:
        """Ranks whose heartbeats all stopped in calls, while a live rank has yet to enter one.

        On a GPU, a thread that holds the GIL can block for as long as the device waits. Such
        ranks are taken to be waiting, until a live rank waits too and the usual rules apply.
        """
        windows = ((n, self.ranks[n].window) for n in self.seen[Condition.UNRESPONSIVE])
        mute = {number: window for number, window in windows if window.enqueues and window.calls}
        if not mute:
            return []
        least_entered: dict[str, int] = {}
        for number in self.seen[Condition.ALIVE]:
            window = self.ranks[number].window
            if window.calls:
                return []
            for lane in window.lanes:
                if lane.peer is None and lane.digest:
                    known = least_entered.get(lane.digest, lane.entered)
                    least_entered[lane.digest] = min(known, lane.entered)
        for window in mute.values():
            for call in window.calls:
                lane, seq = window.lanes[call.lane], call.begin.seq or 0
                if lane.peer is None and least_entered.get(lane.digest, seq + 1) <= seq:
                    return list(mute)
        return []

    def _proven_wait(self) -> tuple[int | None, bool]:
        attempt = self.attempt
        if attempt.timeout_ns is None:
            return None, True
        shortest_ns = to_ns(self.rules.stall_min_s)
        waits = [t.waited_ns for rank in attempt.processes() if (t := rank.window.timeout)]
        stated_ns = max((wait_ns for wait_ns in waits if wait_ns is not None), default=None)
        # The ranks' messages and dumps come seconds apart, and a late one must not look silent.
        settled = self.final or self.now_ns - attempt.timeout_ns >= self._silence_ns
        if not waits or not settled or (stated_ns is not None and stated_ns < shortest_ns):
            return None, True
        return stated_ns or shortest_ns, stated_ns is not None

    def _ranks(self) -> Ranks:
        """The attempt's ranks, or copies of them with what their source leaves out filled in."""
        ranks, gaps = self.attempt.ranks, self.attempt.gaps
        if self.over_for_ns is not None:
            ranks = Ranks(as_they_ended(ranks, self.now_ns))
        if "ends" in gaps:
            ranks = Ranks(with_inferred_calls(ranks, self.attempt.groups))
        if "history" in gaps and self.proof_ns is not None:
            ranks = Ranks({n: _quiet_for(rank, self.proof_ns) for n, rank in ranks.items()})
        return ranks

    def condition(self, number: int) -> Condition:
        if number in self._conditions:
            return self._conditions[number]
        return Condition.ALIVE if number in self.ranks else Condition.ABSENT

    def quiet_ns(self, numbers: Iterable[int]) -> Ints:
        """For how long each of those ranks has stood still, if it is alive."""
        slots, known = self.ranks.slots(numbers)
        quiet_ns: Ints = self.ranks.quiet_ns[slots[known & self.alive[slots]]]
        return quiet_ns

    def condition_of(self, rank: Rank) -> Condition:
        window = rank.window
        if self.proof_ns is not None and (window.timeout or not rank.failed):
            return Condition.ALIVE  # As it was at the timeout. What came after is the aftermath.
        if window.exit is not None:
            if rank.terminated:
                return Condition.LEAVING
            return Condition.FAILED if rank.failed else Condition.EXITED
        mute_ns = window.now_ns - window.last_ns
        if rank.goodbye_ns is not None:
            if self._job_went_on_after(rank, rank.goodbye_ns):
                return Condition.OFF  # Only its producer was stopped.
            died_first = 0 < _MISSED_ONE_HEARTBEAT * window.heartbeat_ns < mute_ns
            certain = died_first and window.off is None and not window.behind
            return Condition.VANISHED if certain and self.records_exits else Condition.LEAVING
        if window.off is not None:
            return Condition.OFF
        if self.health and not self.final and self.now_ns - rank.heard_ns > self._silence_ns:
            return Condition.SILENT
        if window.behind:
            return Condition.BEHIND
        if mute_ns > self._heartbeat_ns and 0 < _MISSED_HEARTBEATS * window.heartbeat_ns < mute_ns:
            return Condition.UNRESPONSIVE
        offset_ns = rank.clock.offset_ns
        if offset_ns is not None and window.heartbeat_ns and not self.final:
            lag_ns = rank.heard_ns - offset_ns - window.now_ns
            if lag_ns > _LATE_NS and lag_ns - self._least_lag_ns > _LATE_NS:
                return Condition.BEHIND  # Its windows were queued, and show it as it was earlier.
        return Condition.ALIVE

    @cached_property
    def _least_lag_ns(self) -> int:
        # Where other ranks have ended, they are not heard any more, and were not late.
        all_are_heard = self.ranks.heard["heard_ns"].min() >= self.now_ns - self._silence_ns
        return int(self.ranks.lags_ns().min()) if all_are_heard else 0

    def _job_went_on_after(self, rank: Rank, goodbye_ns: int) -> bool:
        steps, moved_ns = self._furthest
        late = moved_ns - goodbye_ns > to_ns(self.rules.stop_grace_s)
        return late and steps > rank.window.repeats + _STEPS_APART

    @cached_property
    def _furthest(self) -> tuple[int, int]:
        """The most steps that a rank has done, and when we last heard of progress."""
        ranks = self.ranks.values()
        steps = max((rank.window.repeats for rank in ranks), default=0)
        return steps, max((rank.moved_ns for rank in ranks), default=0)

    def lost_with_their_node(self) -> list[int]:
        """The ranks whose producers fell silent, with no goodbye, as the job's progress ended."""
        steps, moved_ns = self._furthest
        slack_ns = self._silence_ns + (self.attempt.pace.step_ns or 0)
        return [
            number
            for number in self.seen[Condition.SILENT]
            if self.is_really_silent(rank := self.ranks[number])
            and (moved_ns - rank.heard_ns <= slack_ns or steps <= rank.window.repeats + 1)
        ]

    def any_in(self, *conditions: Condition) -> bool:
        return any(self.seen[condition] for condition in conditions)

    @cached_property
    def records_exits(self) -> bool:
        """Whether a missing exit record means that a rank died, and not that a line was lost."""
        windows = [rank.window for rank in self.attempt.ranks.values()]
        lines = 2 * sum(window.spans for window in windows)
        expected_losses = len(windows) * sum(window.lost for window in windows) / (lines or 1)
        return not self.attempt.gaps and expected_losses < _LIKELY_LOST

    @cached_property
    def lag_ns(self) -> int:
        """How long ago the attempt was as this view shows it. 0 unless we read old records."""
        if self.health is None or self.over_for_ns is not None:
            return self.over_for_ns or 0
        lags = [rank.lag_ns for rank in self.attempt.unranked.values()]
        if self.attempt.ranks:
            lags.append(int(self.attempt.ranks.lags_ns().min()))
        lag_ns = min(lags, default=0)
        return lag_ns if lag_ns >= _USUAL_LAG_NS else 0

    @cached_property
    def ending(self) -> Ending | None:
        """How the attempt has ended, once none of its processes runs any more."""
        found = {condition for condition, numbers in self.seen.items() if numbers}
        found.update(map(self.condition_of, self.attempt.unranked.values()))
        long_over = self.over_for_ns is not None
        if not long_over and (found.isdisjoint(GONE) or found & _MAY_RUN):
            return None
        if Condition.LEAVING in found:
            return Ending.CANCELLED
        if Condition.FAILED in found or Condition.VANISHED in found:
            return Ending.FAILED
        if found == {Condition.EXITED}:
            return Ending.FINISHED
        if not (mute := self.without_exit_record()):
            return Ending.FINISHED if Condition.EXITED in found else Ending.UNRECORDED
        # The last rank may hold the GIL while it saves the model, after the others have finished.
        mute_ns = min(self.ranks[number].mute_ns for number in mute)
        given_up = self.final or mute_ns >= to_ns(self.rules.critical_after_s)
        return Ending.FAILED if given_up else None

    def without_exit_record(self) -> list[int]:
        """The ranks that have stopped writing, although they would have recorded an exit."""
        mute = self.seen[Condition.UNRESPONSIVE] + self.seen[Condition.VANISHED]
        if self.over_for_ns is not None:
            mute += [n for n in self.seen[Condition.ALIVE] if self.ranks[n].window.heartbeat_ns]
        return sorted(mute) if mute and self.records_exits else []

    def is_really_silent(self, rank: Rank) -> bool:
        """Whether we would have heard its producer, had it said anything."""
        if self.health is None:
            return False
        return self.health.healthy_ns(rank.partition, self.now_ns) >= self._silence_ns

    def ranks_are_still_appearing(self) -> bool:
        """Whether a rank that we have not heard of may be in a file that is yet to be read."""
        return self.health is not None and self.now_ns - self.attempt.joined_ns < self._silence_ns

    def in_stop_grace(self) -> bool:
        """Whether part of the job has begun to stop so recently that the rest may follow."""
        since = [self.ranks[number].leaving_ns or 0 for number in self.seen[Condition.LEAVING]]
        return bool(since) and self.now_ns - min(since) < to_ns(self.rules.stop_grace_s)

    def may_be_a_producer_restart(self) -> bool:
        """Whether the only sign of an end is goodbyes, too recent to rule out a return."""
        numbers = self.seen[Condition.LEAVING] + self.seen[Condition.VANISHED]
        leaving = [self.ranks[number] for number in numbers]
        if not leaving or any(rank.window.exit for rank in leaving):
            return False
        return self.now_ns - max(rank.goodbye_ns or 0 for rank in leaving) < 2 * self._silence_ns

    @cached_property
    def tells_pauses(self) -> bool:
        """Whether a stall is weighed by what the ranks are doing. A timeout leaves no doubt."""
        return self.proof_ns is None and self.attempt.shows_stacks

    def pause_ns(self) -> int:
        """The wait that is reported. In start-up only a pause can be, long before a hang."""
        early = not self.attempt.pace.started and self.tells_pauses
        return to_ns(self.rules.stall_min_s) if early else self.stall_ns()

    def stall_ns(self) -> int:
        """The wait that counts as a stall now."""
        rules, pace = self.rules, self.attempt.pace
        if self.proof_ns is not None:
            return to_ns(rules.stall_min_s)
        if pace.started:
            return pace.stall_ns(rules)
        budget_ns = to_ns(rules.startup_budget_s)
        rows = self.ranks.rows
        if (rows["now_ns"] - rows["started_ns"]).max(initial=0) < budget_ns:
            return budget_ns
        # Start-up has used its budget. What is normal for the job is still unknown.
        return min(to_ns(rules.stall_max_s), budget_ns // 2)


_MAY_RUN = frozenset({Condition.ALIVE, Condition.BEHIND})


def _quiet_for(rank: Rank, quiet_ns: int) -> Rank:
    return replace(rank, window=replace(rank.window, progress_ns=rank.window.now_ns - quiet_ns))
