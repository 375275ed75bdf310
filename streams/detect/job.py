"""One job in the detect stage: its sources, attempts and incidents."""

import msgspec

from rankwatch.batches import Skips
from rankwatch.incidents import Change
from rankwatch.rules import Rules
from rankwatch.streams.detect.attempt.pipeline_health import Signal
from rankwatch.streams.detect.attempt.restarts import Lineage
from rankwatch.streams.detect.attempt.view import Scene, Sight
from rankwatch.streams.detect.base.finding import STALL, Finding
from rankwatch.streams.detect.casebook import Case, Casebook
from rankwatch.streams.detect.diagnosis import ending
from rankwatch.streams.detect.sources import Sources
from rankwatch.streams.detect.stuck.crash import find_crash
from rankwatch.streams.detect.stuck.crash_loop import find_crash_loop
from rankwatch.streams.detect.stuck.mismatch import find_mismatch
from rankwatch.streams.detect.stuck.no_signal import SIGNAL
from rankwatch.streams.detect.stuck.pauses import Pauses
from rankwatch.units import DATES_FROM_NS, SECOND, to_ns
from rankwatch.windows import Windows

_MAX_SKIPPED_FILES = 65_536
_RETURN_NS = 60 * SECOND


class Job(msgspec.Struct):
    cases: Casebook
    sources: Sources = msgspec.field(default_factory=Sources)
    skips: dict[str, Skips] = {}
    pauses: Pauses = msgspec.field(default_factory=Pauses)
    state: str = "starting"
    attempt: int = 0
    ended: bool = False
    """No rank ran at the last tick, so the detectors of pace have had their say."""
    active_ns: int = 0
    """When a process last wrote a record, on the detect stage's clock."""
    recovered_ns: int | None = None
    """When a stall last ended by itself, on that clock."""

    @property
    def main(self) -> Lineage:
        return self.sources.lineages[self.sources.main]

    def apply(self, message: Windows, now_ns: int, rules: Rules) -> None:
        for skips in message.skips:
            known = self.skips.get(skips.file)
            if known.lines < skips.lines if known else len(self.skips) < _MAX_SKIPPED_FILES:
                self.skips[skips.file] = skips
        for window in message.windows:
            self.sources.apply(window, message, now_ns, rules)
            self.active_ns = max(self.active_ns, now_ns - (window.now_ns - window.last_ns))

    def tick(self, now_ns: int, rules: Rules, signal: Signal | None, final: bool) -> list[Change]:
        """Judge the job. `signal` is None in a replay."""
        self.sources.forget_silent_pods(now_ns)
        if self.sources.only_pods:
            self.state = "starting" if self.sources.pods else "stopped"
            return []
        self._follow_restarts(rules, now_ns)
        scenes = self.sources.look(rules, now_ns, signal, final)
        main, scene = next(iter(scenes.items()))
        found = set()
        for source, finding in self.sources.findings(scenes):
            if self._stands(finding, scenes[source]):
                self._report(finding, source, scenes[source])
                found.add(finding.slot)
        end = ending(scene)
        if end not in ("finished", "stopped"):
            self._report(None, main, scene)
        settled = None if scene.may_be_a_producer_restart() else end
        for slot, case in list(self.cases.open.items()):
            if outcome := self._outcome(slot, case, scenes[case.source], slot in found, settled):
                self.cases.resolve(slot, outcome, now_ns)
        if end is None:
            self.cases.escalate_old_hang(scene)
        self.state, self.ended = self._state(scene, end), settled is not None
        if not self.cases.open and not self.cases.outbox:
            return []
        return self.cases.changes(is_news=signal is None or self._is_news(scene, end))

    def is_over(self, now_ns: int, rules: Rules, signal: Signal) -> bool:
        """Whether it can be forgotten. A hung job may write nothing: it stays while reported."""
        since_ns = now_ns - to_ns(rules.forget_after_s)
        if self.active_ns >= since_ns:
            return False
        ranks = list(self.main.attempt.processes())
        # After an outage of ours, its producers get the time to be heard again.
        enough_ns = min(_RETURN_NS, now_ns - since_ns)
        partitions = {rank.partition for rank in ranks} or signal.runs.keys()
        if min((signal.healthy_ns(p, now_ns) for p in partitions), default=0) < enough_ns:
            return False
        return self.state != "hung" or not any(rank.heard_ns >= since_ns for rank in ranks)

    def close(self, now_ns: int) -> list[Change]:
        """Resolve what is still open, as the job is forgotten."""
        for slot in list(self.cases.open):
            self.cases.resolve(slot, "stopped", now_ns)
        if self.state not in ("finished", "failed"):
            self.state = "stopped"
        return self.cases.changes(is_news=False)

    def _follow_restarts(self, rules: Rules, now_ns: int) -> None:
        main = self.main
        previous = main.previous
        for lineage in self.sources.lineages.values():
            lineage.previous = None
        if previous is not None:
            # A launcher may restart a job while its crash is still held back for a goodbye.
            scene = Scene(previous, rules, now_ns, None, final=True)
            scene.restarted = True
            finding = None if previous.gaps else find_mismatch(scene) or find_crash(scene)
            if finding:
                self._report(finding, self.sources.main, scene)
            # A stall stays open until the new attempt is under way; the rest end with the old.
            for slot in self.cases.open.keys() - {STALL}:
                self.cases.resolve(slot, "restarted", now_ns)
            self.sources.forget_failures()
            self.attempt, self.ended = self.attempt + 1, False
        self.attempt = max(self.attempt, main.attempt.number)

    def _stands(self, finding: Finding, scene: Scene) -> bool:
        just_now_ns = scene.now_ns - to_ns(scene.rules.stall_min_s)
        if finding.kind == "hang" and self.recovered_ns and self.recovered_ns > just_now_ns:
            return False  # Some hosts may have yet to report that the last one is over.
        if finding.place and STALL not in self.cases.open:
            return not self.pauses.excuses(finding.place, finding.age_ns, scene.now_ns, scene.rules)
        if finding.slot == SIGNAL:
            return STALL not in self.cases.open  # Silence after a fault is its aftermath.
        return finding.slot == STALL or not self.ended

    def _report(self, finding: Finding | None, source: str, scene: Scene) -> None:
        """Report a finding, or the crash loop that it is part of. None looks for a loop alone."""
        lineage = self.sources.lineages[source]
        scene.attempt.stalled |= finding is not None and finding.slot == STALL
        may_loop = finding is None or finding.slot == STALL
        if may_loop and (loop := find_crash_loop(lineage, finding, scene)):
            self.cases.reopen_last_crash(since_attempt=self.attempt - lineage.barren - 1)
            self.cases.report(loop, source, scene, self.attempt)
        elif finding is not None:
            case = self.cases.open.get(finding.slot)
            if (
                case
                and case.incident.attempt < self.attempt
                and case.incident.cause != "crash_loop"
            ):
                self.cases.resolve(finding.slot, "restarted", scene.now_ns)
            self.cases.report(finding, source, scene, self.attempt)

    def _outcome(
        self, slot: str, case: Case, scene: Scene, found: bool, end: str | None
    ) -> str | None:
        """How an incident has ended, if it has."""
        incident = case.incident
        if slot != STALL:
            return "stopped" if end else None if found else "recovered"
        if end == "stopped" and not scene.seen[Sight.FAILED]:
            return end
        if incident.cause == "crash_loop":
            over = end == "finished" or self.main.has_progressed(scene.rules)
            return "restarted" if over else None
        if incident.attempt < self.attempt:
            return "restarted" if self.main.attempt.pace.started or end == "finished" else None
        if found or incident.kind == "crash" or not case.has_moved_on(scene):
            return None
        if incident.cause == "gpu_idle" and not self.sources.hardware.is_active:
            return None
        scene.attempt.stalled, self.recovered_ns = False, scene.now_ns
        if case.place:
            self.pauses.learn(case.place, scene.now_ns - incident.started_ns, scene.now_ns)
        return "recovered"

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
        return "running" if scene.attempt.is_under_way else "starting"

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
        return not (end and DATES_FROM_NS < last_ns < scene.now_ns - history_ns)
