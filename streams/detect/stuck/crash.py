"""Crashes: a rank died or left while others need it.

Timestamps do not decide. The culprit is the one that never entered the call in which its peers
failed or wait.
"""

from rankwatch.streams.detect.attempt.view import GONE, Scene, Sight
from rankwatch.streams.detect.base.finding import STALL, Finding
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.stuck import crash_text
from rankwatch.streams.detect.stuck.wait_graph import WaitGraph
from rankwatch.units import SECOND, to_ns

_FATAL = frozenset({"SIGKILL", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE"})
"""SIGABRT is not here: it is how a watchdog ends the ranks that waited."""

_LAG_NS = 2 * SECOND
"""How much later than another's the record of an earlier exit may reach us."""


def find_crash(scene: Scene) -> Finding | None:
    ranks = scene.ranks
    if scene.proof_ns is None and "history" in scene.attempt.gaps:
        return None  # A log of failures is not a list of ranks, so nothing shows who needed whom.
    victims = [n for n in scene.seen[Sight.FAILED] if ranks[n].window.calls]
    victims += [
        number
        for number in scene.seen[Sight.ALIVE]
        if (calls := ranks[number].window.calls) and any(call.error for call in calls)
    ]
    if not victims and not any(scene.seen[sight] for sight in GONE):
        return None
    return _Crash(scene, victims).judge()


class _Crash:
    def __init__(self, scene: Scene, victims: list[int]) -> None:
        self.scene, self.ranks = scene, scene.ranks
        self.victims = victims
        """Ranks that failed inside a call."""
        self.hold_ns = 0 if scene.final else to_ns(scene.rules.crash_hold_s)
        self.mute_ns = scene.attempt.pace.stall_ns(scene.rules)
        untimed = scene.final and "times" in scene.attempt.gaps
        self.waiters = [
            number
            for number in scene.seen[Sight.ALIVE]
            if any(not call.passed for call in self.ranks[number].window.calls)
            and (untimed or self.ranks[number].window.quiet_ns >= to_ns(scene.rules.crash_hold_s))
        ]
        self.graph = WaitGraph(scene, [*victims, *self.waiters])

    def judge(self) -> Finding | None:
        scene, roots = self.scene, self.graph.roots
        first = self._failed_before_any_stop()
        if scene.seen[Sight.LEAVING] and scene.seen[Sight.FAILED] and not first:
            return self._left_behind()  # As when a slow rank is killed after the grace period.
        if failed := [number for number in first if self._fell_alone(number)]:
            return self._failed_alone(failed)
        if finding := self._timed_out(first):
            return finding
        if any(scene.sight(number) is Sight.LEAVING for number in self._needed()):
            return self._fell_with_calls_open(first) or self._left_behind()
        if left := self._left():
            return self._finding("left", left)
        if not self.victims:
            return None
        if vanished := [number for number in roots if self._has_vanished(number)]:
            return self._finding("killed", vanished)
        if any(scene.sight(number) is not Sight.FAILED for number in roots):
            return None  # Its peers gave up on a rank that lives, or that we cannot see: a hang.
        return self._died_inside_a_call()

    def _failed_before_any_stop(self) -> list[int]:
        """By the order in which we heard of it: no two hosts' clocks are compared."""
        failed, leaving = self.scene.seen[Sight.FAILED], self.scene.seen[Sight.LEAVING]
        if not leaving:
            return failed
        stop_ns = min(self.ranks[number].leaving_ns or 0 for number in leaving) + _LAG_NS
        return [number for number in failed if (self.ranks[number].exit_ns or 0) <= stop_ns]

    def _timed_out(self, failed: list[int]) -> Finding | None:
        """Ranks gave up on one that was alive, within a budget that kept us from saying so."""
        stall_ns = to_ns(self.scene.rules.stall_min_s)
        windows = [self.ranks[number].window for number in failed]
        if not any(w.calls and w.last_ns - w.calls[0].begin.ts >= stall_ns for w in windows):
            return None
        if self.scene.restarted:
            stall_ns = self.mute_ns  # An old window may show no more than a stretch of compute.
        late = [
            number
            for number in self.graph.roots
            if self.scene.sight(number) in (Sight.ALIVE, Sight.LEAVING)
            and (window := self.ranks[number].window).last_ns - window.progress_ns >= stall_ns
        ]
        finding = self._finding("never_entered", late) if late else None
        if finding:
            finding.kind = "hang"
        return finding

    def _fell_with_calls_open(self, failed: list[int]) -> Finding | None:
        """A few ranks failed, and the launcher stopped the rest."""
        ranks, leaving = self.ranks, self.scene.seen[Sight.LEAVING]
        if not failed or len(failed) > len(leaving) or 2 * len(failed) > len(ranks):
            return None
        fatal = [number for number in failed if ranks[number].signal in _FATAL]
        # The peers of a preempted pod fail too, and at once, so we may hear of them first.
        failed_ns = min(ranks[number].exit_ns or 0 for number in failed)
        if all(any(call.error for call in ranks[number].window.calls) for number in failed):
            failed_ns += to_ns(self.scene.rules.crash_hold_s)
        early = {
            rank.host
            for rank in map(ranks.__getitem__, leaving)
            if not rank.terminated or (rank.leaving_ns or 0) <= failed_ns
        }
        if not fatal and early - {ranks[number].host for number in failed}:
            return None
        return self._finding("killed" if fatal else "failed", fatal or failed)

    def _fell_alone(self, number: int) -> bool:
        window = self.ranks[number].window
        hurt = window.unseen_begin or any(call.error for call in window.calls)
        return not hurt and not self.graph.position(number)

    def _needed(self) -> list[int]:
        """The roots, and the members of calls that all have entered."""
        inside = [
            number
            for call in self.graph.full_calls
            for number in set(call.members).difference(call.finished)
        ]
        roots = list(self.graph.roots)
        # A launcher answers one death by stopping the other ranks, wherever they are.
        if any(self._has_vanished(number) for number in roots + inside):
            return []
        return roots + inside

    def _has_vanished(self, number: int) -> bool:
        sight = self.scene.sight(number)
        if sight is not Sight.ALIVE or not self.victims:
            return sight is Sight.UNRESPONSIVE
        window = self.ranks[number].window
        if self.scene.restarted and window.now_ns - window.last_ns <= _LAG_NS:
            return False  # It was not seen to fall silent: its last records may be on their way.
        if self.scene.final:
            # Its peers failed and the input ends. Had it hung, they would have waited first.
            return window.last_ns - window.progress_ns < to_ns(self.scene.rules.stall_min_s)
        # Without heartbeats, a long stretch of compute is silent too.
        return not window.heartbeat_ns and window.now_ns - window.last_ns >= self.mute_ns

    def _failed_alone(self, failed: list[int]) -> Finding | None:
        """Some ranks failed outside any call, so no peer dragged them down."""
        scene = self.scene
        needed = [number for number in failed if number in self.graph.roots]
        dragged = self.victims or any(self.ranks[n].terminated for n in scene.seen[Sight.LEAVING])
        dragged = dragged or scene.proof_ns is not None
        everyone = len(failed) == len(self.ranks)
        if not (needed or dragged or everyone):
            return None
        if 2 * len(failed) > len(self.ranks) and len(self.ranks) > 1 and not needed:
            return None if scene.seen[Sight.LEAVING] else self._finding("all_failed", [], failed)
        culprits = needed or failed
        killed = all(self.ranks[number].signal for number in culprits)
        return self._finding("killed" if killed else "failed", culprits)

    def _left_behind(self) -> Finding | None:
        """Part of the job was cancelled. That is no fault, unless the rest goes on waiting."""
        if self.scene.in_stop_grace() or not self.waiters:
            return None
        # A producer that said goodbye long before the stall has only left its ranks unobserved.
        wait_ns = max(self.ranks[waiter].window.quiet_ns for waiter in self.waiters)
        since_ns = self.scene.now_ns - wait_ns - to_ns(self.scene.rules.stop_grace_s)
        stopped = [
            number
            for number in self.scene.seen[Sight.LEAVING]
            if self.ranks[number].terminated or (self.ranks[number].leaving_ns or 0) >= since_ns
        ]
        finding = self._finding("stopped", stopped) if stopped else None
        if finding:
            finding.severity = "warning"
        return finding

    def _left(self) -> list[int]:
        """The ranks that exited with 0 while others need them.

        One that did so with calls open seems to wait, and is no root. It counts unless another
        root explains the waits.
        """
        left = {number for number in self.graph.roots if self.scene.sight(number) is Sight.EXITED}
        exited = {
            number: self.ranks[number].exit_ns or 0
            for number in self.scene.seen[Sight.EXITED]
            if not any(call.error for call in self.ranks[number].window.calls)
        }
        if not exited or len(left) < len(self.graph.roots):
            return list(left)
        victims = set(self.victims)
        for call in self.graph.calls:
            if self.graph.roots or not victims.isdisjoint(call.waiters):
                left.update(exited.keys() & call.missing)
            # Without such proof the wait must outlast the exit: at a job's end, hosts report late.
            heard = [
                rank.heard_ns
                for number in call.waiters
                if self.scene.sight(number) is Sight.ALIVE
                and (rank := self.ranks[number]).window.quiet_ns >= self.mute_ns
            ]
            if heard:
                until_ns = max(heard) - self.hold_ns
                needed = exited.keys() & (call.missing or set(call.members) - set(call.finished))
                left.update(number for number in needed if exited[number] <= until_ns)
        return list(left)

    def _died_inside_a_call(self) -> Finding | None:
        """All had entered. Victims raise and exit; a rank that is killed leaves no such record."""
        members = {number for call in self.graph.full_calls for number in call.members}
        dead = [
            number
            for number in members.difference(self.victims)
            if self._has_vanished(number) and self.ranks[number].window.calls
        ]
        dead += [n for n in self.victims if self.ranks[n].signal in _FATAL]
        if dead and 2 * len(dead) <= len(self.ranks):
            return self._finding("killed", dead)
        failed = self.scene.seen[Sight.FAILED]
        # Where victims record an error, a rank without one merely had calls under way.
        windows = {number: self.ranks[number].window for number in failed}
        unhurt = [
            number
            for number, window in windows.items()
            if not window.unseen_begin and not any(call.error for call in window.calls)
        ]
        alive = (self.ranks[number].window for number in self.scene.seen[Sight.ALIVE])
        in_doubt = not self.scene.final and any(
            0 < w.heartbeat_ns < w.now_ns - w.last_ns for w in alive
        )
        if in_doubt:
            return None  # One of them may prove to be dead.
        if unhurt and 2 * len(unhurt) <= len(failed):
            return self._finding("failed", unhurt)
        if failed and self.waiters and 2 * len(failed) <= len(self.ranks):
            return self._finding("failed", failed)
        return self._finding("all_failed", [], failed) if failed else None

    def _finding(
        self, cause: str, culprits: list[int], failed: list[int] | None = None
    ) -> Finding | None:
        """None while a goodbye may still come and show that the job was cancelled."""
        scene, culprits = self.scene, sorted(culprits)
        concerned = [self.ranks[number] for number in (*culprits, *(failed or ()), *self.victims)]
        age_ns = max(self._dead_for_ns(rank) for rank in concerned)
        if age_ns < self.hold_ns:
            return None
        waiting = sorted(
            {n for n in scene.seen[Sight.ALIVE] if self.ranks[n].window.calls}.difference(culprits)
        )
        return Finding(
            slot=STALL,
            kind="crash",
            cause=cause,
            severity="critical",
            culprits=culprits,
            waiting=waiting,
            age_ns=age_ns,
            gpu_seconds_lost=scene.attempt.size * age_ns / SECOND,
            summary=crash_text.summary(
                cause, culprits or failed or [], bool(culprits), self.victims, waiting, scene
            ),
            evidence=crash_text.evidence(culprits, self.victims, self.graph, scene),
            advice=crash_text.ADVICE[cause],
            chain=self.graph.chain(culprits),
        )

    def _dead_for_ns(self, rank: Rank) -> int:
        since_ns = rank.exit_ns or rank.goodbye_ns
        return rank.window.quiet_ns if since_ns is None else self.scene.now_ns - since_ns
