"""Hangs: ranks wait far longer than the job ever does. The roots of the waits are to blame."""

from collections.abc import Callable

from rankwatch.lifecycle import Cause, Kind
from rankwatch.streams.detect.attempt.view import GONE, UNOBSERVED, Condition, View
from rankwatch.streams.detect.base.finding import (
    NOT_MINE,
    TOO_EARLY,
    Answer,
    Finding,
    first_answer,
    name_hosts,
)
from rankwatch.streams.detect.stuck import hang_text
from rankwatch.streams.detect.stuck.no_signal import blind_stall
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.streams.detect.stuck.suspects import Suspects
from rankwatch.streams.detect.stuck.wait_graph import Call


def find_hang(view: View, stall: Stall | None) -> Answer:
    """The verdict on a stall. It is `no_signal` where the waits end at ranks we cannot see."""
    if stall is None or view.in_stop_grace():
        return NOT_MINE
    threshold_ns = view.pause_ns()
    if stall.wait_ns < threshold_ns:
        return NOT_MINE
    suspects = Suspects(stall, threshold_ns)
    answer = first_answer(rule(suspects) for rule in _RULES)
    if not isinstance(answer, Finding):
        return answer
    # In start-up, ranks that have yet to appear have the whole budget.
    premature = not answer.may_be_a_pause and stall.wait_ns < view.stall_ns()
    return TOO_EARLY if premature or suspects.may_be_over(answer.culprits) else answer


def _frozen_root(suspects: Suspects) -> Answer:
    if frozen := suspects.frozen():
        return _finding(suspects, Cause.UNRESPONSIVE, {**suspects.stuck(), **frozen})
    return NOT_MINE


def _root_in_a_declared_phase(suspects: Suspects) -> Answer:
    """The other roots may be helping with the phase, undeclared. Waiting for data is no help."""
    if not any(map(suspects.is_excused, suspects.roots[Condition.ALIVE])):
        return NOT_MINE
    starved = {n: call for n, call in suspects.stuck().items() if suspects.ranks[n].is_in_data}
    return _finding(suspects, Cause.NEVER_ENTERED, starved) if starved else TOO_EARLY


def _stuck_root(suspects: Suspects) -> Answer:
    if not (stuck := suspects.stuck()):
        return NOT_MINE
    overrun = all(suspects.ranks[number].excuse for number in stuck)
    return _finding(suspects, Cause.PHASE_OVERRUN if overrun else Cause.NEVER_ENTERED, stuck)


def _root_has_ended(suspects: Suspects) -> Answer:
    """That is for the rules of a crash to judge, unless only its producer has left."""
    gone = [number for condition in GONE for number in suspects.roots[condition]]
    if not gone:
        return NOT_MINE
    if any(suspects.ranks[number].window.exit for number in gone):
        return TOO_EARLY
    return blind_stall(suspects.stall, gone)


def _root_still_moves(suspects: Suspects) -> Answer:
    return TOO_EARLY if suspects.someone_is_working() else NOT_MINE


def _node_lost(suspects: Suspects) -> Answer:
    lost = suspects.lost()
    return _finding(suspects, Cause.NODE_LOST, lost) if lost else NOT_MINE


def _never_started(suspects: Suspects) -> Answer:
    view, absent = suspects.view, suspects.roots[Condition.ABSENT]
    if absent and view.ranks_are_still_appearing():
        return TOO_EARLY
    if not absent or view.proof_ns is not None or any(r.calls_done for r in view.ranks.values()):
        return NOT_MINE
    return _finding(suspects, Cause.NEVER_STARTED, absent)


def _silent_after_a_timeout(suspects: Suspects) -> Answer:
    """Ranks that time out are victims. Suspect those that say nothing, if they are few."""
    if suspects.view.proof_ns is None:
        return NOT_MINE
    silent: dict[int, Call] = {}
    for call in dict.fromkeys(suspects.roots[Condition.ABSENT].values()):
        unheard = [number for number in call.missing if number not in suspects.ranks]
        if 2 * len(unheard) <= len(call.members) and min(unheard) >= 0:
            silent.update(dict.fromkeys(unheard, call))
    return _finding(suspects, Cause.NEVER_ENTERED, silent) if silent else NOT_MINE


def _root_unobserved(suspects: Suspects) -> Answer:
    hidden = [number for condition in UNOBSERVED for number in suspects.roots[condition]]
    if not hidden or suspects.view.proof_ns is not None:
        return NOT_MINE
    return blind_stall(suspects.stall, hidden)


def _waiters_in_a_declared_phase(suspects: Suspects) -> Answer:
    """From this rule on, every rank that is waited for is itself in a call."""
    calls = suspects.graph.full_calls
    involved = {number for call in calls for number in call.waiters} or suspects.stall.waiters
    excused = not suspects.past_all_patience() and any(map(suspects.is_excused, involved))
    return TOO_EARLY if excused else NOT_MINE


def _left_inside_a_call(suspects: Suspects) -> Answer:
    laggards = suspects.laggards(suspects.graph.full_calls)
    return _finding(suspects, Cause.NEVER_FINISHED, laggards) if laggards else NOT_MINE


def _root_hides_its_calls(suspects: Suspects) -> Answer:
    graph = suspects.graph
    if graph.full_calls or not graph.roots:
        return NOT_MINE
    return _finding(suspects, Cause.OPAQUE, {}, list(dict.fromkeys(graph.roots.values())))


def _only_seems_to_wait(suspects: Suspects) -> Answer:
    if suspects.graph.full_calls or not (strays := suspects.strays()):
        return NOT_MINE
    return _finding(suspects, Cause.NEVER_ENTERED, strays)


def _all_have_entered(suspects: Suspects) -> Answer:
    return _finding(suspects, Cause.ALL_ENTERED, {}, suspects.graph.full_calls)


_RULES: tuple[Callable[[Suspects], Answer], ...] = (
    _frozen_root,
    _root_in_a_declared_phase,
    _stuck_root,
    _root_has_ended,
    _root_still_moves,
    _node_lost,
    _never_started,
    _silent_after_a_timeout,
    _root_unobserved,
    _waiters_in_a_declared_phase,
    _left_inside_a_call,
    _root_hides_its_calls,
    _only_seems_to_wait,
    _all_have_entered,
)
"""The first whose case it is decides."""


def _finding(
    suspects: Suspects,
    cause: Cause,
    blamed: dict[int, Call] | dict[int, Call | None],
    calls: list[Call] | None = None,
) -> Finding:
    stall, culprits = suspects.stall, sorted(blamed)
    calls = calls or [call for number in culprits if (call := blamed[number])]
    waiting = stall.others_than(culprits)
    hosts = None
    if not culprits and calls:
        nodes = {suspects.ranks[n].node for c in calls for n in c.members if n in suspects.ranks}
        hosts = sorted(nodes) if len(nodes) == 1 and len(calls[0].members) < len(waiting) else []
    evidence = hang_text.evidence(cause, culprits, calls, stall, suspects.threshold_ns)
    if where := name_hosts(hosts or ()):
        evidence.insert(0, f"All of those ranks are on {where}.")
    return Finding(
        kind=Kind.HANG,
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
        chain=suspects.graph.chain(culprits or [n for call in calls for n in call.waiters]),
        place=_place(suspects, cause, culprits),
        may_be_a_pause=suspects.view.tells_pauses and cause is not Cause.NEVER_STARTED,
        narrow=lambda some: _finding(suspects, cause, {number: blamed[number] for number in some}),
    )


def _place(suspects: Suspects, cause: Cause, culprits: list[int]) -> str | None:
    if (
        cause not in (Cause.NEVER_ENTERED, Cause.ALL_ENTERED, Cause.OPAQUE)
        or not suspects.view.attempt.pace.started
    ):
        return None
    paused = [suspects.ranks[n] for n in culprits or suspects.stall.waiters if n in suspects.ranks]
    if not paused or suspects.view.proof_ns is not None:
        return None
    if any(rank.excuse or rank.is_in_data for rank in paused):
        return None
    return f"{cause}/{min(rank.window.place for rank in paused)}"
