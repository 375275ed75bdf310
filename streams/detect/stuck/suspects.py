"""The roots of a stall, sorted by their condition. The rules of a hang read this."""

from collections.abc import Iterable

from rankwatch.streams.detect.attempt.view import Condition
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.streams.detect.stuck.wait_graph import Call
from rankwatch.units import to_ns

_ALSO_QUIET = 0.6
"""Beside a rank that has been quiet for the whole threshold, this share of it suffices."""
_CULPRITS_CHECKED = 32


class Suspects:
    def __init__(self, stall: Stall, threshold_ns: int) -> None:
        self.stall, self.view, self.graph = stall, stall.view, stall.graph
        self.ranks = stall.view.ranks
        self.threshold_ns = threshold_ns
        self.roots: dict[Condition, dict[int, Call]] = {condition: {} for condition in Condition}
        for number, call in self.graph.roots.items():
            self.roots[self._condition(number, call)][number] = call
        # A call that all have entered may hold a rank that froze or vanished inside it.
        for call in self.graph.full_calls:
            finished = set(call.finished)
            for number in call.members:
                if self.view.condition(number) is not Condition.ALIVE and number not in finished:
                    self.roots[self.view.condition(number)].setdefault(number, call)

    def may_be_over(self, culprits: list[int]) -> bool:
        """Whether the verdict rests on calls that other ranks have left, and are moving on from.

        Hosts' windows come at different times, so as a stall ends, the last ones to report look
        stuck in it. If they really are, the others soon stand still again.
        """
        if self.past_all_patience():
            return False
        ahead = {number for call in self.graph.calls for number in call.finished}
        for number in culprits[:: len(culprits) // _CULPRITS_CHECKED + 1]:
            ahead |= self.graph.gone_ahead_of(number) if number in self.ranks else set()
        return self._any_moves(ahead)

    def _any_moves(self, numbers: Iterable[int]) -> bool:
        return bool((self.view.quiet_ns(numbers) < _ALSO_QUIET * self.threshold_ns).any())

    def _condition(self, number: int, call: Call) -> Condition:
        """A rank whose trace stopped while its group went on is unobserved, not at fault."""
        condition = self.view.condition(number)
        if condition not in (Condition.ALIVE, Condition.UNRESPONSIVE):
            return condition
        quiet_ns = self.ranks[number].window.quiet_ns
        long_before = quiet_ns > self.stall.wait_ns + self.threshold_ns
        return Condition.OFF if long_before and call.behind_by(number) >= 2 else condition

    def frozen(self) -> dict[int, Call]:
        """The unresponsive roots, and whichever ranks of their hosts froze with them."""
        frozen = dict(self.roots[Condition.UNRESPONSIVE])
        by_host = {self.ranks[number].host: call for number, call in frozen.items()}
        for number in self.view.seen[Condition.UNRESPONSIVE]:
            if number not in self.roots[Condition.OFF] and self.ranks[number].host in by_host:
                frozen.setdefault(number, by_host[self.ranks[number].host])
        return frozen

    def is_excused(self, number: int) -> bool:
        rank = self.ranks[number]
        window, rules = rank.window, self.view.rules
        if rank.excuse is None or self.view.tells_pauses:
            return False  # Where pauses are told, the phase is weighed with all else.
        budget_s = rules.startup_budget_s if rank.excuse.name == "init" else rules.phase_budget_s
        # A long evaluation in which calls keep completing has overrun nothing.
        return min(window.now_ns - rank.excuse.ts, self.stall.wait_ns) < to_ns(budget_s)

    def stuck(self) -> dict[int, Call]:
        """Live roots that have themselves been quiet. Their own clocks say so: no lag fakes it."""
        candidates = {
            number: call
            for number, call in self.roots[Condition.ALIVE].items()
            if self._can_be_blamed(number)
        }
        # A device may wait, in communication that is not traced, for a rank that is stuck itself.
        on_host = {n: call for n, call in candidates.items() if not self.ranks[n].device_is_stuck}
        candidates = on_host or candidates
        quiet = {number: self.ranks[number].window.quiet_ns for number in candidates}
        if max(quiet.values(), default=0) >= self.threshold_ns:
            enough_ns = _ALSO_QUIET * self.threshold_ns
            return {
                number: call for number, call in candidates.items() if quiet[number] >= enough_ns
            }
        return candidates if self.past_all_patience() else {}

    def _can_be_blamed(self, number: int) -> bool:
        rank = self.ranks[number]
        hidden = rank.opaque or rank.window.unseen_begin or rank.may_wait_unseen
        return not (hidden or self.is_excused(number))

    def past_all_patience(self) -> bool:
        rules = self.view.rules
        return self.stall.wait_ns >= to_ns(max(rules.stall_max_s, rules.phase_budget_s))

    def someone_is_working(self) -> bool:
        """Whether the waits end at ranks that still move, as in an undeclared evaluation."""
        if self.past_all_patience():
            return False
        involved = [
            *self.roots[Condition.ALIVE],
            *(n for c in self.graph.full_calls for n in c.waiters),
        ]
        if self._any_moves(involved):
            return True
        if any(map(self._can_be_blamed, self.roots[Condition.ALIVE])):
            return True  # It has not been quiet for the whole threshold yet.
        # The begin that was lost may be that of a checkpoint.
        return any(self.ranks[number].window.unseen_begin for number in self.roots[Condition.ALIVE])

    def lost(self) -> dict[int, Call]:
        """The ranks of hosts whose producers fell silent as the stall began."""
        view = self.view
        slack_ns = to_ns(view.rules.silence_s) + (view.attempt.pace.step_ns or 0)
        by_host = {}
        for number, call in self.roots[Condition.SILENT].items():
            rank = self.ranks[number]
            coincides = abs(view.now_ns - rank.heard_ns - self.stall.wait_ns) <= slack_ns
            if not coincides or not view.is_really_silent(rank) or rank.excuse:
                return {}
            by_host[rank.host] = call
        silent = view.seen[Condition.SILENT]
        return {n: by_host[self.ranks[n].host] for n in silent if self.ranks[n].host in by_host}

    def laggards(self, calls: list[Call]) -> dict[int, Call]:
        """Ranks left inside a call that their peers completed, and went well beyond."""
        laggards = {}
        lossy = any(rank.window.lost for rank in self.ranks.values())
        for call in calls:
            stuck = len(call.members) - len(call.finished)
            if len(self.ranks) > 2 and call.finished and call.collective:
                far = call.ahead_by() >= 2
                if 2 * stuck < len(call.members) or (far and 2 * stuck == len(call.members)):
                    # Where records get lost, one that has begun another call may only lack an end.
                    sure = (
                        n for n in call.waiters if not lossy or len(self.ranks[n].window.calls) < 2
                    )
                    laggards.update(dict.fromkeys(call.waiters if far else sure, call))
        return laggards

    def strays(self) -> dict[int, Call | None]:
        """Ranks that look blocked and are not, or that sit outside an opaque stall."""
        strays: dict[int, Call | None] = {
            number: call
            for call in self.graph.calls
            for number in call.missing
            if number in self.graph.blocked and self.graph.is_only_in_background(number)
        }
        if not self.graph.calls:
            outside = set(self.view.seen[Condition.ALIVE]).difference(self.stall.waiters)
            strays = dict.fromkeys(outside) if 2 * len(outside) < len(self.ranks) else {}
        return {
            number: call
            for number, call in strays.items()
            if self._can_be_blamed(number)
            and self.ranks[number].window.quiet_ns >= self.threshold_ns
        }
