"""Which ranks have died, in what order, and who needed them. The rules of a crash read this.

Within one host the ranks' own timestamps give the order. Across hosts it is the order in which we
heard of it, so that no two hosts' clocks are compared.
"""

from functools import cached_property

from rankwatch.events import UNKNOWN_SIGNAL
from rankwatch.streams.detect.attempt.view import Condition, View
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.stuck.wait_graph import WaitGraph
from rankwatch.streams.tables.rows import CALL_FAILED
from rankwatch.units import SECOND, to_ns

FATAL_SIGNALS = frozenset({"SIGKILL", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", UNKNOWN_SIGNAL})
"""SIGABRT is not here: it is how a watchdog ends the ranks that waited."""
LAG_NS = 2 * SECOND
"""How much later than another's the record of an earlier exit may reach us."""

_KILLS = frozenset({"SIGKILL", UNKNOWN_SIGNAL})
_ONE_STROKE_NS = SECOND // 4
"""Processes of one host that are killed together die within this time."""


class Deaths:
    def __init__(self, view: View) -> None:
        self.view, self.ranks = view, view.ranks
        self.failed, self.leaving = view.seen[Condition.FAILED], view.seen[Condition.LEAVING]
        self.victims = [n for n in self.failed if self.ranks[n].window.calls]
        """Ranks that failed inside a call."""
        self.victims += self.ranks.numbers(view.alive & self.ranks.having(CALL_FAILED))
        self.hold_ns = 0 if view.final else to_ns(view.rules.crash_hold_s)
        self.usual_stall_ns = view.attempt.pace.stall_ns(view.rules)

    @cached_property
    def waiters(self) -> list[int]:
        """Live ranks that have waited in a call for longer than a crash is held."""
        untimed = self.view.final and "times" in self.view.attempt.gaps
        least_ns = 0 if untimed else to_ns(self.view.rules.crash_hold_s)
        return [
            number
            for number in self.view.seen[Condition.ALIVE]
            if _waits(self.ranks[number]) and self.ranks[number].window.quiet_ns >= least_ns
        ]

    @cached_property
    def cut_off(self) -> list[int]:
        """Ranks whose traces end inside a call, as when a launcher kills the peers of an exit."""
        view = self.view
        if not view.any_in(Condition.EXITED, Condition.FAILED) or view.attempt.gaps:
            return []
        numbers = view.seen[Condition.UNRESPONSIVE] + view.seen[Condition.VANISHED]
        if view.final and not view.restarted and view.records_exits:
            numbers += view.seen[Condition.ALIVE]
        if view.seen[Condition.EXITED]:
            numbers += self.terminated
        return [number for number in numbers if _waits(self.ranks[number])]

    @cached_property
    def graph(self) -> WaitGraph:
        return WaitGraph(self.view, [*self.victims, *self.waiters, *self.cut_off])

    @cached_property
    def terminated(self) -> list[int]:
        """The ranks that recorded a request to stop."""
        return [number for number in self.leaving if self.ranks[number].terminated]

    @cached_property
    def failed_first(self) -> list[int]:
        """The failed ranks, but for those that were stopped or killed in answer to something."""
        failed = [number for number in self.failed if number not in self._killed_in_answer]
        if not self.leaving:
            return failed
        stop_ns = min(self.ranks[number].leaving_ns or 0 for number in self.leaving) + LAG_NS
        return [number for number in failed if (self.ranks[number].exit_ns or 0) <= stop_ns]

    @cached_property
    def needed(self) -> list[int]:
        """The roots of the waits, and the members of calls that all have entered."""
        inside = [
            number
            for call in self.graph.full_calls
            for number in set(call.members).difference(call.finished)
        ]
        return [*self.graph.roots, *inside]

    def fell_alone(self, number: int) -> bool:
        """Whether a rank failed outside any call, so that no peer dragged it down."""
        rank = self.ranks[number]
        hurt = rank.window.unseen_begin or rank.has_failed_call
        return not hurt and not self.graph.position(number)

    def has_vanished(self, number: int) -> bool:
        """Whether a rank has died without an exit record."""
        view, condition = self.view, self.view.condition(number)
        if condition is Condition.SILENT:
            return number in self._lost
        if condition is not Condition.ALIVE or not self.victims:
            return condition in (Condition.UNRESPONSIVE, Condition.VANISHED)
        rank = self.ranks[number]
        if view.restarted and rank.mute_ns <= LAG_NS:
            return False  # It was not seen to fall silent: its last records may be on their way.
        if view.final:
            # Its peers failed and the input ends. Had it hung, they would have waited first.
            return rank.window.last_ns - rank.window.progress_ns < to_ns(view.rules.stall_min_s)
        # Without heartbeats, a long stretch of compute is silent too.
        return not rank.window.heartbeat_ns and rank.mute_ns >= self.usual_stall_ns

    @cached_property
    def vanished_before_the_stop(self) -> list[int]:
        """Ranks without an exit record, which had fallen silent when the first was asked to stop.

        A rank that is slow to obey the request goes on writing heartbeats, and is not among them.
        """
        view = self.view
        if not self.terminated or not view.records_exits:
            return []
        # A producer that is killed with a cancelled job says no goodbye either, but not before it.
        asked_ns = min(self.ranks[number].exit_ns or 0 for number in self.terminated)
        lost = [
            n for n in view.lost_with_their_node() if self.ranks[n].heard_ns < asked_ns - LAG_NS
        ]
        silent = view.without_exit_record()
        if view.final:
            alive = (n for n in view.seen[Condition.ALIVE] if self.ranks[n].window.heartbeat_ns)
            silent += [n for n in alive if not view.restarted or self.ranks[n].mute_ns > LAG_NS]
        first_stop = _Moments([self.ranks[number] for number in self.terminated])
        return sorted({*lost, *(n for n in silent if not first_stop.is_before(self.ranks[n]))})

    def was_stopped_from_elsewhere(self, failed: list[int]) -> bool:
        """Whether a host without any of these failures was stopped first, as in a preemption."""
        ranks = self.ranks
        failed_ns = min(ranks[number].exit_ns or 0 for number in failed)
        # The peers of a preempted pod fail too, and at once, so we may hear of them first.
        if all(ranks[number].has_failed_call for number in failed):
            failed_ns += to_ns(self.view.rules.crash_hold_s)
        early = {
            rank.host
            for rank in map(ranks.__getitem__, self.leaving)
            if not rank.terminated or (rank.leaving_ns or 0) <= failed_ns
        }
        return bool(early - {ranks[number].host for number in failed})

    def came_before_every_stop(self, failed: list[int]) -> list[int]:
        """Those of the failed ranks that no request to stop can have caused."""
        first_stop = _Moments([self.ranks[number] for number in self.terminated])
        return [number for number in failed if not first_stop.is_before(self.ranks[number])]

    def dead_for_ns(self, number: int) -> int:
        rank = self.ranks[number]
        since_ns = rank.exit_ns or rank.goodbye_ns
        if since_ns is None and self.view.condition(number) is Condition.SILENT:
            since_ns = rank.heard_ns
        return rank.window.quiet_ns if since_ns is None else self.view.now_ns - since_ns

    @cached_property
    def _lost(self) -> set[int]:
        return set(self.view.lost_with_their_node())

    @cached_property
    def _killed_in_answer(self) -> set[int]:
        """Some launchers answer the end of one rank by sending SIGKILL to the others."""
        ranks = self.ranks
        killed = {n for n in self.failed if ranks[n].signal in _KILLS and not ranks[n].note("oom")}
        if not killed:
            return set()
        earlier = [n for n in self.failed if n not in killed and self.fell_alone(n)]
        earlier += [n for n in self.view.seen[Condition.EXITED] if n in self.graph.roots]
        if earlier:
            first = _Moments([ranks[number] for number in earlier])
            return {number for number in killed if first.is_before(ranks[number])}
        by_host: dict[str, dict[int, int]] = {}
        for number in killed:
            by_host.setdefault(ranks[number].host, {})[number] = ranks[number].window.last_ns
        early = [few for times in by_host.values() if (few := _early(times, _ONE_STROKE_NS))]
        # Where ranks die apart on several hosts, only the order in which we heard of it is left.
        heard = {number: ranks[number].exit_ns or 0 for number in killed}
        cause = early[0] if len(early) == 1 else _early(heard, LAG_NS)
        return killed.difference(cause) if cause else set()


def _early(times: dict[int, int], gap_ns: int) -> list[int]:
    """The ranks, if at most half, that died at least `gap_ns` before all the others."""
    order = sorted(times, key=times.__getitem__)
    for count in range(1, len(order) // 2 + 1):
        if times[order[count]] - times[order[count - 1]] >= gap_ns:
            return order[:count]
    return []


class _Moments:
    """When the first of some ranks exited: on each host's own clock, and on ours."""

    def __init__(self, ranks: list[Rank]) -> None:
        self._by_host: dict[str, int] = {}
        for rank in ranks:
            ended_ns = rank.window.last_ns
            self._by_host[rank.host] = min(ended_ns, self._by_host.get(rank.host, ended_ns))
        self._heard_ns = min((rank.exit_ns or 0 for rank in ranks), default=None)

    def is_before(self, rank: Rank) -> bool:
        """Whether it came before the rank's last record."""
        if rank.host in self._by_host:
            return self._by_host[rank.host] < rank.window.last_ns
        if self._heard_ns is None:
            return False
        ended_ns = rank.exit_ns or rank.heard_ns - rank.mute_ns
        return self._heard_ns < ended_ns


def _waits(rank: Rank) -> bool:
    return any(not call.passed for call in rank.window.calls)
