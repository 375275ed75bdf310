"""Crashes: a rank died or left while others need it.

Timestamps do not decide. The culprit is the one that never entered the call in which its peers
failed or wait.
"""

from rankwatch.ranks import name_ranks
from rankwatch.streams.detectors.finding import STALL, Finding, agree, who
from rankwatch.streams.detectors.scene import GONE, Scene, Sight
from rankwatch.streams.detectors.waits import WaitGraph
from rankwatch.streams.state.rank import Rank
from rankwatch.units import SECOND, counted, duration, to_ns

_FATAL = frozenset({"SIGKILL", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE"})
"""SIGABRT is not here: it is how a watchdog ends the ranks that waited."""

_ADVICE = {
    "failed": "Read the culprit's own log for its exception; the other ranks' errors only echo it.",
    "killed": (
        "Read the kernel log of the culprit's node: the out-of-memory killer and GPU errors both "
        "end a process like this. Drain the node only for the latter."
    ),
    "left": (
        "The culprit finished before its peers. Look for shards of unequal length, or an early "
        "return that depends on the rank."
    ),
    "stopped": "Part of the job was stopped and the rest was not. Stop or restart the whole job.",
    "all_failed": "No rank stands out. Read any rank's log, and look at what the ranks share.",
}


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
        if failed := [number for number in scene.seen[Sight.FAILED] if self._fell_alone(number)]:
            return self._failed_alone(failed)
        if any(scene.sight(number) is Sight.LEAVING for number in self._needed()):
            return self._left_behind()
        if left := [number for number in roots if scene.sight(number) is Sight.EXITED]:
            return self._finding("left", left)
        if not self.victims:
            return None
        if vanished := [number for number in roots if self._has_vanished(number)]:
            return self._finding("killed", vanished)
        if any(scene.sight(number) is not Sight.FAILED for number in roots):
            return None  # Its peers gave up on a rank that lives, or that we cannot see: a hang.
        return self._died_inside_a_call()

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
        if self.scene.final:
            # Its peers failed and the input ends. Had it hung, they would have waited first.
            return window.last_ns - window.progress_ns < to_ns(self.scene.rules.stall_min_s)
        return not window.heartbeat_ns and window.now_ns - window.last_ns >= self.hold_ns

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
        stopped = [n for n in self.scene.seen[Sight.LEAVING] if self._stopped_with_the_stall(n)]
        finding = self._finding("stopped", stopped) if stopped else None
        if finding:
            finding.severity = "warning"
        return finding

    def _stopped_with_the_stall(self, number: int) -> bool:
        """A producer that said goodbye long before has only left its ranks unobserved."""
        rank = self.ranks[number]
        wait_ns = max(self.ranks[waiter].window.quiet_ns for waiter in self.waiters)
        ago_ns = self.scene.now_ns - (rank.leaving_ns or 0)
        return rank.terminated or ago_ns <= wait_ns + to_ns(self.scene.rules.stop_grace_s)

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
            summary=self._summary(cause, culprits, failed or [], waiting),
            evidence=self._evidence(culprits),
            advice=_ADVICE[cause],
            chain=self.graph.chain(culprits),
        )

    def _dead_for_ns(self, rank: Rank) -> int:
        since_ns = rank.exit_ns or rank.goodbye_ns
        return rank.window.quiet_ns if since_ns is None else self.scene.now_ns - since_ns

    def _summary(
        self, cause: str, culprits: list[int], failed: list[int], waiting: list[int]
    ) -> str:
        if not culprits:
            ending = _ending(self.ranks[failed[0]])
            return f"{counted(len(failed), 'rank')} {ending}, and none stands out as the first."
        what = "stopped on request" if cause == "stopped" else _ending(self.ranks[culprits[0]])
        victims = len(set(self.victims).difference(culprits))
        effects = [f"{counted(victims, 'rank')} then failed"] if victims else []
        if waiting:
            effects.append(
                f"{counted(len(waiting), 'rank')} {agree(len(waiting), 'waits', 'wait')}"
            )
        effect = " and ".join(effects) or "the job ended with it"
        return f"{who(culprits, self.ranks)} {what}; {effect}."

    def _evidence(self, culprits: list[int]) -> list[str]:
        lines = []
        for number in culprits[:4]:
            window = self.ranks[number].window
            if call := self.graph.roots.get(number):
                lines.append(
                    f"Rank {number} never entered {call.label}, which holds "
                    f"{name_ranks(call.waiters)}."
                )
            if window.exit is None and (mute_ns := window.now_ns - window.last_ns):
                lines.append(f"Rank {number} has written nothing for {duration(mute_ns)}.")
        errors = (c.error for n in self.victims for c in self.ranks[n].window.calls if c.error)
        if error := next(errors, None):
            lines.append(f"A call failed with: {error}")
        if echoes := set(self.scene.seen[Sight.FAILED]).difference(culprits):
            lines.append(f"{name_ranks(echoes).capitalize()} {_ending(self.ranks[min(echoes)])}.")
        return lines or [f"{name_ranks(culprits).capitalize()} failed outside any call."]


def _ending(rank: Rank) -> str:
    end = rank.window.exit
    if end is None:
        return "died without an exit record"
    if rank.signal:
        return f"died of {rank.signal}"
    return f"exited with code {end.code}" if end.code else "exited early, with code 0"
