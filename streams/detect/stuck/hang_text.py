"""The words in which a hang explains itself."""

from rankwatch.lifecycle import Cause
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import Condition, View
from rankwatch.streams.detect.base.finding import agree, name_hosts, who
from rankwatch.streams.detect.base.stacks import line_of
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.streams.detect.stuck.wait_graph import Call
from rankwatch.units import counted, duration

_RANKS_DESCRIBED = 4

ADVICE = {
    Cause.NEVER_ENTERED: (
        "Take a stack of the culprit (py-spy dump) to see where it is, then restart the job. "
        "The process is alive, so nothing here points at its node."
    ),
    Cause.UNRESPONSIVE: (
        "See whether the process was stopped, killed or is swapping, and read the node's kernel "
        "log for GPU errors. Drain the node if it has any, then restart the job."
    ),
    Cause.NEVER_STARTED: (
        "See why the pods of these ranks are not running: scheduling, an image pull, or a failure "
        "before the first trace line. If they do run, check that a producer reads their traces."
    ),
    Cause.NEVER_FINISHED: (
        "Read the kernel log of the culprit's node for GPU and network errors. Drain the node if "
        "it has any, then restart the job."
    ),
    Cause.PHASE_OVERRUN: (
        "Check the storage or service that the phase uses. If it rightly takes this long, raise "
        "phase_budget_s."
    ),
    Cause.OPAQUE: (
        "The missing ranks are in device work that hides its calls, such as a CUDA graph, or have "
        "lost a record. They may be victims too: take their stacks before blaming them."
    ),
    Cause.NODE_LOST: (
        "Check whether the node is up. If not, drain it and restart the job without it."
    ),
    Cause.ALL_ENTERED: (
        "The traces cannot tell which member is at fault. Check the network between the members' "
        "nodes and their kernel logs before draining any, then restart the job."
    ),
}


def summary(
    cause: Cause, culprits: list[int], calls: list[Call], stall: Stall, waiting: int
) -> str:
    ranks = stall.view.ranks
    waited = (
        f"{counted(waiting, 'rank')} {agree(waiting, 'has', 'have')} waited "
        f"{duration(stall.wait_ns)}"
    )
    if not stall.view.wait_is_stated:
        waited = f"{counted(waiting, 'rank')} {agree(waiting, 'waits', 'wait')}"
    call = calls[0].label if calls else "the work that the others are in"
    if not culprits:
        if not calls:
            return f"The job has stalled, and the traces do not show on whom; {waited}."
        if cause == Cause.OPAQUE:
            return f"{call} lacks {name_ranks(calls[0].missing)}, out of our sight; {waited}."
        if calls[0].finished:
            return f"Some members are left inside {call}, which others completed; {waited}."
        return f"Every member has entered {call}, and it does not finish; {waited}."
    subject = who(culprits, ranks)
    if cause == Cause.NEVER_ENTERED and calls and not calls[0].collective:
        what = f"never answered {calls[0].op} #{calls[0].seq} of {name_ranks(calls[0].waiters)}"
    elif cause == Cause.PHASE_OVERRUN and (phase := ranks[culprits[0]].excuse):
        what = f"overran phase {phase.name}"
    else:
        what = {
            Cause.UNRESPONSIVE: "stopped responding",
            Cause.NEVER_STARTED: "never started",
            Cause.NEVER_FINISHED: f"never finished {call}",
            Cause.NODE_LOST: "vanished with the node",
        }.get(cause, f"never entered {call}")
    return f"{subject} {what}; {waited}."


def evidence(
    cause: Cause, culprits: list[int], calls: list[Call], stall: Stall, threshold_ns: int
) -> list[str]:
    view = stall.view
    if cause == Cause.NEVER_STARTED:
        lines = [f"No trace of {name_ranks(culprits)} has been seen."]
    elif cause == Cause.NODE_LOST:
        silent_ns = view.now_ns - max(view.ranks[number].heard_ns for number in culprits)
        hosts = name_hosts(view.ranks[number].node for number in culprits)
        lines = [f"Nothing has come from {hosts} for {duration(silent_ns)}; Kafka is healthy."]
    elif cause == Cause.NEVER_FINISHED:
        lines = [
            f"{name_ranks(call.finished).capitalize()} completed {call.label} and went on, "
            f"without {name_ranks(call.waiters)}."
            for call in list(dict.fromkeys(calls))[:_RANKS_DESCRIBED]
        ]
    elif culprits:
        described = culprits[:_RANKS_DESCRIBED]
        lines = [line for n in described for line in (_whereabouts(n, stall), *stack(n, view))]
    else:
        lines = [
            f"{name_ranks(call.waiters).capitalize()}: inside {call.label}."
            for call in calls[:_RANKS_DESCRIBED]
        ]
    if cause == Cause.OPAQUE:
        lines += _untraced_libraries(calls, view)
    idle = set(view.seen[Condition.ALIVE]).difference(culprits, stall.waiters)
    if culprits and (idle := {n for n in idle if view.ranks[n].window.quiet_ns >= threshold_ns}):
        lines.append(f"Also outside any call, with nobody waiting for them: {name_ranks(idle)}.")
    pace = view.attempt.pace
    if view.proof_ns is not None:
        lines.append("A timeout, or a dump of unfinished calls, proves the stall.")
    elif pace.started:
        lines.append(
            f"This job's longest normal wait is {duration(pace.normal_gap_ns)}; "
            f"{duration(threshold_ns)} counts as a stall."
        )
    else:
        lines.append("The job has not finished starting.")
    return lines


def _untraced_libraries(calls: list[Call], view: View) -> list[str]:
    missing = {number for call in calls for number in call.missing if number in view.ranks}
    held = sorted(number for number in missing if view.ranks[number].may_wait_unseen)
    if not held:
        return []
    libraries = view.ranks[held[0]].note("communicators")
    return [
        f"On {name_ranks(held)} the device has not reached the call. It may be stuck, or wait for "
        f"another rank inside {libraries}, whose communication is not traced."
    ]


def advice(cause: Cause, culprits: list[int], stall: Stall) -> str:
    ranks = [stall.view.ranks[number] for number in culprits if number in stall.view.ranks]
    if cause == Cause.NEVER_ENTERED and ranks and all(rank.device_is_stuck for rank in ranks):
        return ADVICE[Cause.NEVER_FINISHED]
    if cause == Cause.NEVER_ENTERED and ranks and ranks[0].is_in_data:
        return (
            "Check the culprit's data loader: its storage, its workers, and whether its shard is "
            "shorter than the others'. Nothing here points at its node."
        )
    if cause == Cause.NEVER_ENTERED and culprits and stack(culprits[0], stall.view):
        return (
            "See what the culprit's line of code waits for, then restart the job. The process is "
            "alive, so nothing here points at its node."
        )
    if cause == Cause.NEVER_ENTERED and stall.view.proof_ns is not None:
        return "Read the culprit's own log from before the timeout. The other ranks only waited."
    return ADVICE[cause]


def stack(number: int, view: View) -> list[str]:
    """Where in its code a rank is, if it has said so since it last moved."""
    line = line_of(view.ranks[number]) if number in view.ranks else None
    return [f"Rank {number} is at {line}."] if line else []


def _whereabouts(number: int, stall: Stall) -> str:
    rank = stall.view.ranks.get(number)
    if rank is None:
        return f"Rank {number} is silent, while its peers report the call."
    window = rank.window
    if "history" in window.meta.gaps:
        return f"Rank {number} has no unfinished call."
    if stall.view.condition(number) is Condition.UNRESPONSIVE:
        where = f", inside {window.calls[0].begin.name}" if window.calls else ""
        ago = duration(window.now_ns - window.last_ns)
        return f"Rank {number}'s heartbeat stopped {ago} ago{where}."
    if rank.device_is_stuck:
        return (
            f"Rank {number} has enqueued the call, but its device has not reached it in "
            f"{duration(window.quiet_ns)}."
        )
    subject = f"Rank {number} {'is alive and ' if window.heartbeat_ns else ''}has been"
    if phase := rank.excuse or rank.phase:
        count, total_ns, _ = window.operations.get(phase.name, (0, 0, 0))
        usually = f"; it usually takes {duration(total_ns / count)}" if count else ""
        return f"{subject} in phase {phase.name} for {duration(window.now_ns - phase.ts)}{usually}."
    step = "" if window.step is None else f", in step {window.step}"
    if "ends" in window.meta.gaps:
        quiet = duration(window.quiet_ns)
        return f"Rank {number} has enqueued less than its peers, and nothing for {quiet}."
    return f"{subject} outside any call for {duration(window.quiet_ns)}{step}."
