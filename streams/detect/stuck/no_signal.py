"""No signal: rankwatch cannot see the job, or part of it. Our silence is never called a hang."""

from rankwatch.incidents import Severity
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import GONE, Scene, Sight
from rankwatch.streams.detect.base.finding import Finding, agree, name_hosts
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.units import counted, duration, to_ns

SIGNAL = "signal"
_CHECK_PRODUCERS = "Check that `rankwatch tail` runs beside these ranks and can reach Kafka."


def blind_stall(stall: Stall, hidden: list[int]) -> Finding | None:
    """Ranks have stalled, and the waits end at ranks that we cannot see."""
    scene = stall.scene
    ours = any(
        scene.sight(number) is Sight.BEHIND
        or (scene.sight(number) is Sight.SILENT and not scene.is_really_silent(scene.ranks[number]))
        for number in hidden
    )
    if ours and stall.wait_ns < to_ns(scene.rules.critical_after_s):
        return None
    count = len(stall.waiters)
    reasons = {scene.ranks[n].window.off for n in hidden if n in scene.ranks} - {None, ""}
    return Finding(
        slot=SIGNAL,
        kind="no_signal",
        cause="stalled_unseen",
        severity="warning",
        waiting=sorted(stall.waiters),
        age_ns=stall.wait_ns,
        gpu_seconds_lost=stall.gpu_seconds_lost,
        summary=(
            f"{counted(count, 'rank')} {agree(count, 'has', 'have')} waited "
            f"{duration(stall.wait_ns)} for ranks that rankwatch cannot see."
        ),
        evidence=[
            f"The waits end at {name_ranks(hidden)}: unobserved, and not proven at fault.",
            *(f"Tracing stopped: {reason}" for reason in sorted(map(str, reasons))[:2]),
        ],
        advice=f"Look at those ranks by hand. {_CHECK_PRODUCERS}",
        chain=stall.graph.chain(hidden),
    )


def find_no_signal(scene: Scene) -> Finding | None:
    silent, mute = scene.seen[Sight.SILENT], scene.seen[Sight.UNRESPONSIVE]
    # In a replay, files that end are no evidence of anything.
    if scene.signal is None or (not silent and not mute):
        return None
    ranks, rules = scene.ranks, scene.rules
    visible = scene.seen[Sight.ALIVE] or scene.seen[Sight.BEHIND]
    if (visible and not silent) or (not visible and any(scene.seen[sight] for sight in GONE)):
        return None
    ages = [scene.now_ns - ranks[number].heard_ns for number in silent]
    ages += [ranks[number].window.now_ns - ranks[number].window.last_ns for number in mute]
    age_ns = min(ages[: len(silent)] if visible else ages)
    long = age_ns >= to_ns(rules.critical_after_s)
    hosts = name_hosts(ranks[number].node for number in silent or mute)
    severity: Severity
    if not all(scene.is_really_silent(ranks[number]) for number in silent):
        if not long:
            return None
        cause, severity = "pipeline", "warning"
        summary = f"rankwatch's own pipeline has been down or behind for {duration(age_ns)}."
        advice = "The job may be fine. Check Kafka and the workers."
    elif visible:
        cause, severity = "partial", "warning" if long else "info"
        summary = f"Nothing has come from {hosts} for {duration(age_ns)}; the rest is still judged."
        advice = _CHECK_PRODUCERS
    elif age_ns < to_ns(rules.silence_s):
        return None
    else:
        cause, severity = "vanished", "critical" if long else "warning"
        summary = f"The whole job fell silent {duration(age_ns)} ago, with no exit and no goodbye."
        advice = "Check whether the job's nodes and processes are up."
    evidence = [f"No producer reports on {name_ranks(silent)}."] if silent else []
    if mute:
        evidence.append(f"The heartbeats of {name_ranks(mute)} have stopped.")
    return Finding(
        slot=SIGNAL,
        kind="no_signal",
        cause=cause,
        severity=severity,
        age_ns=age_ns,
        summary=summary,
        evidence=evidence,
        advice=advice,
    )
