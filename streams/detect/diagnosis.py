"""Runs the detectors on one attempt, and settles which verdict explains a stall."""

from collections.abc import Iterator

from rankwatch.streams.detect.attempt.view import GONE, Scene, Sight
from rankwatch.streams.detect.base.finding import Finding
from rankwatch.streams.detect.stuck.crash import find_crash
from rankwatch.streams.detect.stuck.deadlock import find_deadlock
from rankwatch.streams.detect.stuck.hang import find_hang, find_idle
from rankwatch.streams.detect.stuck.mismatch import find_mismatch
from rankwatch.streams.detect.stuck.no_signal import SIGNAL, find_no_signal
from rankwatch.streams.detect.stuck.stall import find_stall
from rankwatch.streams.detect.stuck.step_hang import find_step_hang
from rankwatch.units import to_ns


def diagnose(scene: Scene) -> Iterator[Finding]:
    attempt = scene.attempt
    unseen = attempt.cannot
    stall = None if "mismatch" in unseen else find_mismatch(scene)
    if stall is None and "hang" not in unseen:
        stall = find_crash(scene) or _judge_waits(scene)
    if stall:
        yield stall
    explained = stall is not None and (stall.slot == SIGNAL or stall.cause == "node_lost")
    # A source that writes only now and then is silent by nature.
    steady = not {"history", "begins", "records"}.intersection(attempt.gaps)
    if steady and not explained and (silence := find_no_signal(scene)):
        yield silence
    yield from attempt.stragglers.findings(attempt.ranks)
    yield from attempt.slowdown.findings(attempt.ranks)
    if attempt.stragglers.delay_ns is None:
        yield from attempt.imbalance.findings(attempt.size)


def _judge_waits(scene: Scene) -> Finding | None:
    shortest_ns = to_ns(scene.rules.stall_min_s)
    if scene.longest_quiet_ns < shortest_ns:
        return None
    threshold_ns = scene.stall_ns()
    if "calls" in scene.attempt.gaps:
        return find_step_hang(scene, threshold_ns)
    # Deadlocks have no start-up budget.
    stall = find_stall(scene, threshold_ns if scene.attempt.pace.started else shortest_ns)
    if stall is None:
        return find_idle(scene, threshold_ns)
    return find_deadlock(stall) or find_hang(stall, threshold_ns)


def ending(scene: Scene) -> str | None:
    """`finished`, `stopped` or `failed` once no rank of the attempt runs any more."""
    sights = {sight for sight, numbers in scene.seen.items() if numbers}
    sights.update(map(scene.look, scene.attempt.unranked.values()))
    if not sights & GONE or sights & {Sight.ALIVE, Sight.BEHIND}:
        return None
    if Sight.LEAVING in sights:
        return "stopped"
    return "failed" if Sight.FAILED in sights else "finished"
