"""One job in the detect stage: its sources, attempts and incidents."""

import msgspec

from rankwatch.batches import Skips
from rankwatch.incidents import Change
from rankwatch.rules import Rules
from rankwatch.streams.detectors.crash_loop import find_crash_loop
from rankwatch.streams.detectors.finding import STALL, Finding
from rankwatch.streams.detectors.no_signal import SIGNAL
from rankwatch.streams.detectors.pauses import Pauses
from rankwatch.streams.detectors.scene import Scene, Sight
from rankwatch.streams.diagnosis import diagnose, ending
from rankwatch.streams.incidents import Casebook
from rankwatch.streams.state.lineage import Lineage
from rankwatch.streams.state.signal import Signal
from rankwatch.units import SECOND, to_ns
from rankwatch.windows import Windows

_MAX_SOURCES = 16
_MAX_SKIPPED_FILES = 65_536
_YEAR_2001_NS = 10**9 * SECOND
"""Times before it are not dates, but counted from boot."""


class Job(msgspec.Struct):
    cases: Casebook
    sources: dict[str, Lineage] = {}
    skips: dict[str, Skips] = {}
    pauses: Pauses = msgspec.field(default_factory=Pauses)
    state: str = "starting"
    attempt: int = 0
    ended: bool = False
    """No rank ran at the last tick, so the detectors of pace have had their say."""
    active_ns: int = 0
    """When a process last wrote a record, on the detect stage's clock."""

    @property
    def main(self) -> Lineage:
        """The source that shows the job best: the native trace, or the one with most spans."""
        if len(self.sources) == 1 or "native" in self.sources:
            return self.sources.get("native") or next(iter(self.sources.values()))
        return max(self.sources.values(), key=lambda lineage: lineage.spans)

    def apply(self, message: Windows, now_ns: int, rules: Rules) -> None:
        for skips in message.skips:
            known = self.skips.get(skips.file)
            if known.lines < skips.lines if known else len(self.skips) < _MAX_SKIPPED_FILES:
                self.skips[skips.file] = skips
        for window in message.windows:
            source = window.meta.source
            if source not in self.sources and len(self.sources) < _MAX_SOURCES:
                self.sources[source] = Lineage()
            if lineage := self.sources.get(source):
                lineage.apply(window, message, now_ns, rules)
                self.active_ns = max(self.active_ns, now_ns - (window.now_ns - window.last_ns))
                if lineage.attempt.rows.overfull:
                    lineage.attempt.digest_steps(rules, now_ns)

    def tick(self, now_ns: int, rules: Rules, signal: Signal | None, final: bool) -> list[Change]:
        """Judge the job. `signal` is None in a replay."""
        main = self.main
        scenes: dict[str, Scene] = {}
        for source, lineage in self.sources.items():
            lineage.attempt.digest_steps(rules, now_ns, final)
            scenes[source] = Scene(lineage.attempt, rules, now_ns, signal, final)
        scene = next(scene for scene in scenes.values() if scene.attempt is main.attempt)
        if main.attempt.number != self.attempt:
            self._restarted(main.attempt.number, now_ns)
        found = set()
        # The main source goes first, so that the others only add to its verdict.
        for source, view in sorted(scenes.items(), key=lambda item: item[1] is not scene):
            for finding in diagnose(view):
                if self._stands(finding, view, view is scene):
                    self._report(finding, source, view)
                    found.add(finding.slot)
        if loop := find_crash_loop(main, None, scene):
            self._report_loop(loop, next(s for s, v in scenes.items() if v is scene), scene)
        end = ending(scene)
        settled = None if scene.may_be_a_producer_restart() else end
        self._resolve(found, scenes, settled, rules, now_ns)
        if end is None:
            self.cases.escalate_old_hang(scene)
        self.state, self.ended = self._state(scene, end), settled is not None
        if not self.cases.open and not self.cases.outbox:
            return []
        return self.cases.changes(is_news=signal is None or self._is_news(scene, end))

    def is_over(self, now_ns: int, rules: Rules) -> bool:
        """Whether it can be forgotten. A hung job may write nothing: it stays while reported."""
        since_ns = now_ns - to_ns(rules.forget_after_s)
        if self.active_ns >= since_ns:
            return False
        ranks = self.main.attempt.processes()
        return self.state != "hung" or not any(rank.heard_ns >= since_ns for rank in ranks)

    def close(self, now_ns: int) -> list[Change]:
        """Resolve what is still open, as the job is forgotten."""
        for slot in list(self.cases.open):
            self.cases.resolve(slot, "stopped", now_ns)
        if self.state not in ("finished", "failed"):
            self.state = "stopped"
        return self.cases.changes(is_news=False)

    def _restarted(self, attempt: int, now_ns: int) -> None:
        """A stall stays open until the new attempt is under way; the rest end with the old."""
        self.attempt, self.ended = attempt, False
        for slot in self.cases.open.keys() - {STALL}:
            self.cases.resolve(slot, "restarted", now_ns)

    def _stands(self, finding: Finding, scene: Scene, is_main: bool) -> bool:
        if finding.place and STALL not in self.cases.open:
            return not self.pauses.excuses(finding.place, finding.age_ns, scene.now_ns, scene.rules)
        if finding.slot == SIGNAL:
            # Silence after a fault is that fault's aftermath.
            return is_main and STALL not in self.cases.open
        return finding.slot == STALL or not self.ended

    def _report(self, finding: Finding, source: str, scene: Scene) -> None:
        case = self.cases.open.get(finding.slot)
        if finding.slot == STALL:
            if loop := find_crash_loop(self.sources[source], finding, scene):
                self._report_loop(loop, source, scene)
                return
            if case and case.incident.attempt < self.attempt:
                self.cases.resolve(STALL, "restarted", scene.now_ns)
        self.cases.report(finding, source, scene, self.attempt)

    def _report_loop(self, loop: Finding, source: str, scene: Scene) -> None:
        self.cases.reopen_last_crash(since_attempt=self.attempt - self.main.barren - 1)
        self.cases.report(loop, source, scene, self.attempt)

    def _resolve(
        self, found: set[str], scenes: dict[str, Scene], end: str | None, rules: Rules, now_ns: int
    ) -> None:
        for slot, case in list(self.cases.open.items()):
            scene, incident = scenes[case.source], case.incident
            outcome = None
            if slot != STALL:
                outcome = "stopped" if end else None if slot in found else "recovered"
            elif incident.cause == "crash_loop":
                outcome = "restarted" if self.main.has_progressed(rules) else None
            elif incident.attempt < self.attempt:
                outcome = "restarted" if scene.attempt.pace.started or end == "finished" else None
            elif slot not in found and incident.kind != "crash" and case.has_moved_on(scene):
                outcome = "recovered"
                if case.place:
                    self.pauses.learn(case.place, now_ns - incident.started_ns, now_ns)
            if outcome is None and end == "stopped" and not scene.seen[Sight.FAILED]:
                outcome = "stopped"
            if outcome:
                self.cases.resolve(slot, outcome, now_ns)

    def _state(self, scene: Scene, end: str | None) -> str:
        incidents = {slot: case.incident for slot, case in self.cases.open.items()}
        stall = incidents.get(STALL)
        if stall and (stall.attempt == self.attempt or stall.cause == "crash_loop"):
            if end == "stopped" and not scene.seen[Sight.FAILED]:
                return end
            return "failed" if end or stall.kind == "crash" else "hung"
        if end:
            return end
        if scene.seen[Sight.LEAVING] and scene.longest_quiet_ns >= to_ns(scene.rules.stall_min_s):
            return "stopped"
        if SIGNAL in incidents and incidents[SIGNAL].cause != "partial":
            return "no_signal"
        if any(incident.severity != "info" for incident in incidents.values()):
            return "degraded"
        return "running" if scene.attempt.pace.started else "starting"

    @staticmethod
    def _is_news(scene: Scene, end: str | None) -> bool:
        """Whether what we see is the present, and not a backlog or a job that is long over."""
        windows = [rank.window for rank in scene.attempt.processes()]
        if not windows or 2 * sum(window.behind for window in windows) > len(windows):
            return False
        history_ns = to_ns(scene.rules.history_s)
        if min(window.age_ns for window in windows) > history_ns:
            return False
        last_ns = max(window.last_ns for window in windows)
        return not (end and _YEAR_2001_NS < last_ns < scene.now_ns - history_ns)
