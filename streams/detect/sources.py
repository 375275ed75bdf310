"""Merges the sources of one job into one picture: no double counts, and no second incident."""

from collections.abc import Iterator

import msgspec

from rankwatch.rules import Rules
from rankwatch.status import POD_SOURCE
from rankwatch.streams.detect.attempt.pipeline_health import Signal
from rankwatch.streams.detect.attempt.restarts import Lineage
from rankwatch.streams.detect.attempt.view import Scene, Sight
from rankwatch.streams.detect.base.finding import STALL, Finding
from rankwatch.streams.detect.diagnosis import diagnose, ending
from rankwatch.streams.detect.stuck.hardware import Hardware
from rankwatch.streams.detect.stuck.no_signal import SIGNAL
from rankwatch.units import DATES_FROM_NS, SECOND, to_ns
from rankwatch.windows import Window, Windows

_MAX_SOURCES = 16
_MAX_PODS = 65_536
_POD_SILENCE_NS = 60 * SECOND


class Sources(msgspec.Struct):
    lineages: dict[str, Lineage] = {}
    hardware: Hardware = msgspec.field(default_factory=Hardware)
    pods: dict[str, int] = {}
    """When each pod without ranks was last heard of."""

    @property
    def only_pods(self) -> bool:
        """Nothing has been traced yet. An empty lineage then keeps the job in the reports."""
        return POD_SOURCE in self.lineages

    @property
    def main(self) -> str:
        """The source that shows the job best. It gives the job's counts, state and attempts."""
        if len(self.lineages) == 1:
            return next(iter(self.lineages))
        return min(self.lineages, key=self._weakness)

    def _weakness(self, name: str) -> tuple[bool, int, int, str]:
        attempt = self.lineages[name].attempt
        return not attempt.ranks, len(attempt.cannot), -attempt.size, name

    def apply(self, window: Window, message: Windows, now_ns: int, rules: Rules) -> None:
        name = window.meta.source
        if name == POD_SOURCE:
            self._hear_pod(window, message, now_ns)
            return
        self.lineages.pop(POD_SOURCE, None)
        if name not in self.lineages and len(self.lineages) < _MAX_SOURCES:
            self.lineages[name] = Lineage()
        if lineage := self.lineages.get(name):
            lineage.apply(window, message, now_ns, rules)
            if lineage.attempt.rows.overfull:
                lineage.attempt.digest_steps(rules, now_ns)

    def forget_silent_pods(self, now_ns: int) -> None:
        self.pods = {pod: ns for pod, ns in self.pods.items() if now_ns - ns < _POD_SILENCE_NS}

    def _hear_pod(self, window: Window, message: Windows, now_ns: int) -> None:
        if not self.lineages:
            self.lineages[POD_SOURCE] = Lineage()
        if message.goodbye or window.off is not None:
            self.pods.pop(message.host, None)
        elif message.host in self.pods or len(self.pods) < _MAX_PODS:
            self.pods[message.host] = now_ns

    def look(
        self, rules: Rules, now_ns: int, signal: Signal | None, final: bool
    ) -> dict[str, Scene]:
        """Each source's scene, the best first."""
        names = (
            sorted(self.lineages, key=self._weakness) if len(self.lineages) > 1 else self.lineages
        )
        scenes = {}
        for name in names:
            attempt = self.lineages[name].attempt
            attempt.digest_steps(rules, now_ns, final)
            scenes[name] = Scene(attempt, rules, now_ns, signal, final)
        return scenes

    def findings(self, scenes: dict[str, Scene]) -> Iterator[tuple[str, Finding]]:
        """What each source shows, unless a better one would have shown it too."""
        views = list(scenes.values())
        main, now_ns, rules = views[0], views[0].now_ns, views[0].rules
        has_hosts = any(view.attempt.unranked for view in views)
        if has_hosts:
            self.hardware.observe(views, now_ns, rules)
        decided = False
        for position, (name, scene) in enumerate(scenes.items()):
            for finding in diagnose(scene):
                if any(_overrules(better, scene, finding) for better in views[:position]):
                    continue
                if has_hosts and finding.kind == "hang":
                    self.hardware.explain(finding, views, now_ns)
                decided |= finding.slot == STALL
                yield name, finding
        undecided = has_hosts and not decided and not _is_moving(main)
        if undecided and (alone := self.hardware.find(views, now_ns, rules)):
            yield next(iter(scenes)), alone

    def forget_failures(self) -> None:
        """The job has restarted, so timeouts and dumps tell of the attempt before."""
        main = self.main
        for name, lineage in self.lineages.items():
            if name != main:
                lineage.attempt.timeout_ns = None
                if "history" in lineage.attempt.gaps:
                    lineage.retire_all()


def _overrules(better: Scene, scene: Scene, finding: Finding) -> bool:
    if finding.slot == SIGNAL:
        return True
    if finding.slot == STALL and scene.proof_ns is not None:
        return _is_moving(better) or ending(better) == "finished" or _began_after(better, scene)
    visible = len(better.ranks) - len(better.seen[Sight.OFF]) - len(better.seen[Sight.SILENT])
    return finding.kind not in better.attempt.cannot and visible >= len(scene.ranks)


def _began_after(better: Scene, scene: Scene) -> bool:
    """Whether a timeout or a dump is left over from an earlier run in the same folder."""
    began_ns = min((rank.window.meta.ts for rank in better.ranks.values()), default=0)
    last_ns = max(rank.window.last_ns for rank in scene.attempt.processes())
    # Logs give local times with no zone, which may be off by most of a day.
    return not better.attempt.gaps and DATES_FROM_NS < last_ns < began_ns - 86_400 * SECOND


def _is_moving(scene: Scene) -> bool:
    """Whether a live source shows the job at work, whatever an old message says."""
    if scene.final or "hang" in scene.attempt.cannot or not scene.seen[Sight.ALIVE]:
        return False
    return scene.longest_quiet_ns < to_ns(scene.rules.stall_min_s)
