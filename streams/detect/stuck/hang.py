"""Hangs: ranks wait far longer than the job ever does. The roots of the waits are to blame."""

from collections.abc import Iterable

from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import GONE, Scene, Sight
from rankwatch.streams.detect.base.finding import STALL, Finding, name_hosts, who
from rankwatch.streams.detect.stuck import hang_text
from rankwatch.streams.detect.stuck.no_signal import blind_stall
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.streams.detect.stuck.wait_graph import Call
from rankwatch.units import SECOND, counted, duration, to_ns

_ALSO_QUIET = 0.6
"""Beside a rank that has been quiet for the whole threshold, this share of it suffices."""
_CULPRITS_CHECKED = 32


def find_hang(stall: Stall, threshold_ns: int) -> Finding | None:
    """The verdict on a stall. It is `no_signal` where the waits end at ranks we cannot see."""
    if stall.wait_ns < threshold_ns or stall.scene.in_stop_grace():
        return None
    hang = _Hang(stall, threshold_ns)
    finding = hang.judge()
    return None if finding and hang.may_be_over(finding.culprits) else finding


def find_idle(scene: Scene, threshold_ns: int) -> Finding | None:
    """The verdict where nobody is in a call, and yet nobody moves."""
    alive = [scene.ranks[number] for number in scene.seen[Sight.ALIVE]]
    if scene.longest_quiet_ns < threshold_ns or any(scene.seen[sight] for sight in GONE):
        return None
    # Without heartbeats this looks the same as a job that has ended and left no exit record.
    if not alive or not all(rank.window.heartbeat_ns for rank in alive):
        return None
    quiet_ns = min(rank.window.quiet_ns for rank in alive)
    phases = {rank.phase.name if rank.phase else None for rank in alive}
    rules = scene.rules
    if not scene.attempt.pace.started:
        budget_ns = threshold_ns
    elif any(rank.excuse for rank in alive):
        budget_ns = to_ns(rules.phase_budget_s)
    else:
        budget_ns = threshold_ns if phases == {"data"} else to_ns(rules.stall_max_s)
    if quiet_ns < budget_ns or len(alive) < len(scene.ranks):
        return None
    absent = [number for number in range(scene.attempt.size) if number not in scene.ranks]
    phase = phases.pop() if len(phases) == 1 else None
    where = f"in phase {phase}" if phase else "outside any call"
    finding = Finding(
        slot=STALL,
        kind="hang",
        cause="phase_overrun",
        severity="warning",
        waiting=sorted(scene.ranks),
        age_ns=quiet_ns,
        gpu_seconds_lost=scene.attempt.size * quiet_ns / SECOND,
        summary=f"Every rank has been {where} for {duration(quiet_ns)}; none stands out.",
        evidence=["All ranks are alive, and none waits for another."],
        advice="Look at what the ranks share: storage, the data service, or the rendezvous.",
    )
    if absent and not any(rank.calls_done for rank in alive):
        finding.cause, finding.culprits = "never_started", absent
        finding.summary = (
            f"{who(absent, scene.ranks)} never started; "
            f"{counted(len(alive), 'rank')} waited {duration(quiet_ns)} {where}."
        )
        finding.evidence = [f"No trace of {name_ranks(absent)} has been seen."]
        finding.advice = hang_text.ADVICE["never_started"]
    return finding


class _Hang:
    def __init__(self, stall: Stall, threshold_ns: int) -> None:
        self.stall, self.scene, self.graph = stall, stall.scene, stall.graph
        self.ranks = stall.scene.ranks
        self.threshold_ns = threshold_ns
        self.roots: dict[Sight, dict[int, Call]] = {sight: {} for sight in Sight}
        for number, call in self.graph.roots.items():
            self.roots[self._sight(number, call)][number] = call
        # A call that all have entered may hold a rank that froze or vanished inside it.
        for call in self.graph.full_calls:
            finished = set(call.finished)
            for number in call.members:
                if self.scene.sight(number) is not Sight.ALIVE and number not in finished:
                    self.roots[self.scene.sight(number)].setdefault(number, call)

    def judge(self) -> Finding | None:
        if frozen := self._frozen():
            return self._finding("unresponsive", {**self._stuck(), **frozen})
        if any(self._is_excused(number) for number in self.roots[Sight.ALIVE]):
            # The others may be helping with the phase, undeclared. Waiting for data is no help.
            starved = {n: call for n, call in self._stuck().items() if self.ranks[n].is_in_data}
            return self._finding("never_entered", starved) if starved else None
        if stuck := self._stuck():
            overrun = all(self.ranks[number].excuse for number in stuck)
            return self._finding("phase_overrun" if overrun else "never_entered", stuck)
        if any(self.roots[sight] for sight in GONE) or self._someone_is_working():
            return None
        if lost := self._lost():
            return self._finding("node_lost", lost)
        absent = self.roots[Sight.ABSENT]
        if absent and self.scene.ranks_are_still_appearing():
            return None
        proven = self.scene.proof_ns is not None
        if absent and not proven and not any(rank.calls_done for rank in self.ranks.values()):
            return self._finding("never_started", absent)
        if proven:
            return self._after_a_timeout(absent)
        unseen = (Sight.SILENT, Sight.BEHIND, Sight.OFF, Sight.ABSENT)
        if hidden := [number for sight in unseen for number in self.roots[sight]]:
            return blind_stall(self.stall, hidden)
        return self._inside_calls()

    def may_be_over(self, culprits: list[int]) -> bool:
        """Whether the verdict rests on calls that other ranks have left, and are moving on from.

        Hosts' windows come at different times, so as a stall ends, the last ones to report look
        stuck in it. If they really are, the others soon stand still again.
        """
        if self._past_all_patience():
            return False
        ahead = {number for call in self.graph.calls for number in call.finished}
        for number in culprits[:: len(culprits) // _CULPRITS_CHECKED + 1]:
            ahead |= self.graph.gone_ahead_of(number) if number in self.ranks else set()
        return self._any_moves(ahead)

    def _any_moves(self, numbers: Iterable[int]) -> bool:
        windows = (self.ranks[n].window for n in numbers if self.scene.sight(n) is Sight.ALIVE)
        return any(window.quiet_ns < _ALSO_QUIET * self.threshold_ns for window in windows)

    def _after_a_timeout(self, absent: dict[int, Call]) -> Finding | None:
        """Ranks that time out are victims. Suspect those that say nothing, if they are few."""
        silent: dict[int, Call] = {}
        for call in dict.fromkeys(absent.values()):
            unheard = [number for number in call.missing if number not in self.ranks]
            if 2 * len(unheard) <= len(call.members) and min(unheard) >= 0:
                silent.update(dict.fromkeys(unheard, call))
        return self._finding("never_entered", silent) if silent else self._inside_calls()

    def _sight(self, number: int, call: Call) -> Sight:
        """A rank whose trace stopped while its group went on is unobserved, not at fault."""
        sight = self.scene.sight(number)
        if sight not in (Sight.ALIVE, Sight.UNRESPONSIVE):
            return sight
        quiet_ns = self.ranks[number].window.quiet_ns
        long_before = quiet_ns > self.stall.wait_ns + self.threshold_ns
        return Sight.OFF if long_before and call.behind_by(number) >= 2 else sight

    def _frozen(self) -> dict[int, Call]:
        """The unresponsive roots, and whichever ranks of their hosts froze with them."""
        frozen = dict(self.roots[Sight.UNRESPONSIVE])
        by_host = {self.ranks[number].host: call for number, call in frozen.items()}
        for number in self.scene.seen[Sight.UNRESPONSIVE]:
            if number not in self.roots[Sight.OFF] and self.ranks[number].host in by_host:
                frozen.setdefault(number, by_host[self.ranks[number].host])
        return frozen

    def _is_excused(self, number: int) -> bool:
        rank = self.ranks[number]
        window, rules = rank.window, self.scene.rules
        if rank.excuse is None:
            return False
        budget_s = rules.startup_budget_s if rank.excuse.name == "init" else rules.phase_budget_s
        # A long evaluation in which calls keep completing has overrun nothing.
        return min(window.now_ns - rank.excuse.ts, self.stall.wait_ns) < to_ns(budget_s)

    def _stuck(self) -> dict[int, Call]:
        """Live roots that have themselves been quiet. Their own clocks say so: no lag fakes it."""
        candidates = {
            number: call
            for number, call in self.roots[Sight.ALIVE].items()
            if self._can_be_blamed(number)
        }
        quiet = {number: self.ranks[number].window.quiet_ns for number in candidates}
        if max(quiet.values(), default=0) >= self.threshold_ns:
            enough_ns = _ALSO_QUIET * self.threshold_ns
            return {
                number: call for number, call in candidates.items() if quiet[number] >= enough_ns
            }
        return candidates if self._past_all_patience() else {}

    def _can_be_blamed(self, number: int) -> bool:
        rank = self.ranks[number]
        return not (rank.opaque or rank.window.unseen_begin or self._is_excused(number))

    def _past_all_patience(self) -> bool:
        rules = self.scene.rules
        return self.stall.wait_ns >= to_ns(max(rules.stall_max_s, rules.phase_budget_s))

    def _someone_is_working(self) -> bool:
        """Whether the waits end at ranks that still move, as in an undeclared evaluation."""
        if self._past_all_patience():
            return False
        involved = [
            *self.roots[Sight.ALIVE],
            *(n for c in self.graph.full_calls for n in c.waiters),
        ]
        if self._any_moves(involved):
            return True
        if any(map(self._can_be_blamed, self.roots[Sight.ALIVE])):
            return True  # It has not been quiet for the whole threshold yet.
        # The begin that was lost may be that of a checkpoint.
        return any(self.ranks[number].window.unseen_begin for number in self.roots[Sight.ALIVE])

    def _lost(self) -> dict[int, Call]:
        """The ranks of hosts whose producers fell silent as the stall began."""
        scene = self.scene
        slack_ns = to_ns(scene.rules.silence_s) + (scene.attempt.pace.step_ns or 0)
        by_host = {}
        for number, call in self.roots[Sight.SILENT].items():
            rank = self.ranks[number]
            coincides = abs(scene.now_ns - rank.heard_ns - self.stall.wait_ns) <= slack_ns
            if not coincides or not scene.is_really_silent(rank) or rank.excuse:
                return {}
            by_host[rank.host] = call
        silent = scene.seen[Sight.SILENT]
        return {n: by_host[self.ranks[n].host] for n in silent if self.ranks[n].host in by_host}

    def _inside_calls(self) -> Finding | None:
        """Every rank that is waited for is itself in a call."""
        calls = self.graph.full_calls
        involved = {number for call in calls for number in call.waiters} or self.stall.waiters
        if not self._past_all_patience() and any(self._is_excused(n) for n in involved):
            return None
        if laggards := self._laggards(calls):
            return self._finding("never_finished", laggards)
        if not calls and self.graph.roots:
            return self._finding("opaque", {}, list(dict.fromkeys(self.graph.roots.values())))
        if not calls and (strays := self._strays()):
            return self._finding("never_entered", strays)
        return self._finding("all_entered", {}, calls)

    def _laggards(self, calls: list[Call]) -> dict[int, Call]:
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

    def _strays(self) -> dict[int, Call | None]:
        """Ranks that look blocked and are not, or that sit outside an opaque stall."""
        strays: dict[int, Call | None] = {
            number: call
            for call in self.graph.calls
            for number in call.missing
            if number in self.graph.blocked and self.graph.is_only_in_background(number)
        }
        if not self.graph.calls:
            outside = set(self.scene.seen[Sight.ALIVE]).difference(self.stall.waiters)
            strays = dict.fromkeys(outside) if 2 * len(outside) < len(self.ranks) else {}
        return {
            number: call
            for number, call in strays.items()
            if self._can_be_blamed(number)
            and self.ranks[number].window.quiet_ns >= self.threshold_ns
        }

    def _finding(
        self,
        cause: str,
        blamed: dict[int, Call] | dict[int, Call | None],
        calls: list[Call] | None = None,
    ) -> Finding:
        stall, culprits = self.stall, sorted(blamed)
        calls = calls or [call for number in culprits if (call := blamed[number])]
        waiting = stall.others_than(culprits)
        hosts = None
        if not culprits and calls:
            nodes = {self.ranks[n].node for c in calls for n in c.members if n in self.ranks}
            hosts = (
                sorted(nodes) if len(nodes) == 1 and len(calls[0].members) < len(waiting) else []
            )
        evidence = hang_text.evidence(cause, culprits, calls, stall, self.threshold_ns)
        if where := name_hosts(hosts or ()):
            evidence.insert(0, f"All of those ranks are on {where}.")
        return Finding(
            slot=STALL,
            kind="hang",
            cause=cause,
            severity="warning",
            culprits=culprits,
            hosts=hosts,
            waiting=waiting,
            age_ns=stall.wait_ns,
            gpu_seconds_lost=stall.gpu_seconds_lost,
            summary=hang_text.summary(cause, culprits, calls, stall, len(waiting)),
            evidence=evidence,
            advice=hang_text.advice(cause, culprits, stall),
            chain=self.graph.chain(culprits or [n for call in calls for n in call.waiters]),
            place=self._place(cause, culprits),
        )

    def _place(self, cause: str, culprits: list[int]) -> str | None:
        if (
            cause not in ("never_entered", "all_entered", "opaque")
            or not self.scene.attempt.pace.started
        ):
            return None
        paused = [self.ranks[n] for n in culprits or self.stall.waiters if n in self.ranks]
        if not paused or self.scene.proof_ns is not None:
            return None
        if any(rank.excuse or rank.is_in_data for rank in paused):
            return None
        return f"{cause}/{min(rank.window.place for rank in paused)}"
