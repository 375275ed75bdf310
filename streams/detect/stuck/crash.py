"""Crashes: a rank died, or left while others need it.

The first to exit need not be the cause. The culprit is the one that never entered the call in which
its peers failed or wait, or that died before a launcher ended the rest.
"""

from collections.abc import Callable

from rankwatch.incidents import Severity
from rankwatch.lifecycle import Cause, Ending, Kind
from rankwatch.streams.detect.attempt.view import GONE, Condition, View
from rankwatch.streams.detect.base.finding import NOT_MINE, TOO_EARLY, Answer, Finding, first_answer
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.stuck import crash_text
from rankwatch.streams.detect.stuck.deaths import FATAL_SIGNALS, Deaths
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.units import SECOND, to_ns


def find_crash(view: View, stall: Stall | None) -> Answer:
    if view.proof_ns is None and "history" in view.attempt.gaps:
        return NOT_MINE  # A log of failures is not a list of ranks: nothing shows who needed whom.
    deaths = Deaths(view)
    if not (deaths.victims or view.any_in(*GONE) or view.final):
        return NOT_MINE
    return first_answer(rule(deaths) for rule in _RULES)


def find_unexplained_ending(view: View, stall: Stall | None) -> Answer:
    """The last resort, so that no job ends badly without an incident."""
    if view.attempt.stalled or view.seen[Condition.LEAVING]:
        return NOT_MINE
    failed = view.seen[Condition.FAILED]
    if view.ending is not Ending.FAILED and not failed:
        return NOT_MINE
    deaths = Deaths(view)
    concerned = [*failed, *view.without_exit_record()]
    age_ns = max(map(deaths.dead_for_ns, concerned), default=deaths.hold_ns)
    # While some ranks seem to live, they may yet prove dead or unobserved, and explain it.
    more_ns = 0 if view.ending or view.final else to_ns(view.rules.silence_s)
    if age_ns < deaths.hold_ns + more_ns:
        return TOO_EARLY
    return Finding(
        kind=Kind.CRASH,
        cause=Cause.UNEXPLAINED,
        severity="critical" if failed else "warning",
        age_ns=age_ns,
        gpu_seconds_lost=view.attempt.size * age_ns / SECOND,
        summary=crash_text.unexplained(view),
        evidence=crash_text.evidence([], deaths),
        advice=crash_text.ADVICE[Cause.UNEXPLAINED],
    )


def _out_of_memory(deaths: Deaths) -> Answer:
    """The kernel killed ranks for lack of memory, whatever else has happened."""
    killed = [number for number in deaths.failed if deaths.ranks[number].note("oom")]
    return _blame_unless_most(deaths, Cause.KILLED, killed) if killed else NOT_MINE


def _failed_outside_any_call(deaths: Deaths) -> Answer:
    """No peer dragged these down, so they are the cause."""
    view, ranks = deaths.view, deaths.ranks
    failed = [number for number in deaths.failed_first if deaths.fell_alone(number)]
    if not failed:
        return NOT_MINE
    needed = [number for number in failed if number in deaths.graph.roots]
    if _is_most(failed, deaths) and not needed:
        first = deaths.came_before_every_stop(failed)
        if deaths.leaving and (not first or deaths.was_stopped_from_elsewhere(first)):
            return NOT_MINE
        return _finding(deaths, Cause.ALL_FAILED, [], failed)
    culprits = needed or failed
    cause = Cause.KILLED if all(ranks[number].signal for number in culprits) else Cause.FAILED
    others_died = len(deaths.failed) > len(failed) or view.without_exit_record()
    dragged = deaths.victims or deaths.terminated or others_died or view.proof_ns is not None
    if needed or dragged or len(failed) == len(ranks):
        return _finding(deaths, cause, culprits)
    # Nobody has missed it: the others have finished, or have yet to come to their next call.
    return NOT_MINE if deaths.leaving else _finding(deaths, cause, culprits, severity="warning")


def _timed_out_on_a_live_rank(deaths: Deaths) -> Answer:
    """Ranks gave up on one that was alive, within a budget that kept us from saying so."""
    view = deaths.view
    stall_ns = to_ns(view.rules.stall_min_s)
    failed = [deaths.ranks[number] for number in deaths.failed_first]
    if any(rank.signal in FATAL_SIGNALS for rank in failed):
        return NOT_MINE  # No timeout ends a rank so: it died, and the wait was its misfortune.
    windows = [rank.window for rank in failed if _may_have_timed_out(rank)]
    if not any(w.calls and w.last_ns - w.calls[0].begin.ts >= stall_ns for w in windows):
        return NOT_MINE
    if view.restarted:
        stall_ns = deaths.usual_stall_ns  # An old window may show only a stretch of compute.
    late = [
        number
        for number in deaths.graph.roots
        if view.condition(number) in (Condition.ALIVE, Condition.LEAVING)
        and (window := deaths.ranks[number].window).last_ns - window.progress_ns >= stall_ns
    ]
    return _finding(deaths, Cause.NEVER_ENTERED, late, kind=Kind.HANG) if late else NOT_MINE


def _vanished_before_the_rest_was_stopped(deaths: Deaths) -> Answer:
    """SIGKILL leaves no record where nothing outlives the rank. Its launcher stops the others."""
    vanished = deaths.vanished_before_the_stop
    conditions = set(map(deaths.view.condition, vanished))
    whole_hosts = conditions <= {Condition.VANISHED, Condition.SILENT}
    if not vanished or (_is_most(vanished, deaths) and not whole_hosts):
        return NOT_MINE  # A container that is being stopped takes the last records with it.
    return _finding(deaths, Cause.KILLED, vanished)


def _killed_with_its_container(deaths: Deaths) -> Answer:
    """Ranks left no exit record, their producer then said goodbye, and the others needed them."""
    view, ranks = deaths.view, deaths.ranks
    if deaths.terminated:
        return NOT_MINE
    gone = list(view.seen[Condition.VANISHED])
    failed_ns = [
        rank.exit_ns
        for rank in map(ranks.__getitem__, deaths.victims)
        if rank.exit_ns and (rank.goodbye_ns is None or rank.goodbye_ns > rank.exit_ns)
    ]
    if failed_ns and view.records_exits:
        # A goodbye can come too soon for a missed heartbeat. Then the peers' failure is the proof.
        since_ns = min(failed_ns) - to_ns(view.rules.stop_grace_s)
        gone += [
            number
            for number in deaths.leaving
            if ranks[number].window.heartbeat_ns and (ranks[number].goodbye_ns or 0) >= since_ns
        ]
    missed = (deaths.victims or deaths.waiters) and not set(gone).isdisjoint(deaths.needed)
    return _finding(deaths, Cause.KILLED, gone) if missed else NOT_MINE


def _failed_and_the_rest_was_stopped(deaths: Deaths) -> Answer:
    """Ranks failed with calls under way, and a launcher stopped the ranks that they waited for."""
    ranks, failed = deaths.ranks, deaths.failed_first
    if not failed or not _waits_for_a_stopped_rank(deaths):
        return NOT_MINE
    if len(failed) > len(deaths.leaving) or _is_most(failed, deaths):
        # Many failures follow a stop too. These count only if they came first, and unprovoked.
        unprovoked = [number for number in failed if not ranks[number].has_failed_call]
        first = deaths.came_before_every_stop(unprovoked)
        if not first or deaths.was_stopped_from_elsewhere(first):
            return NOT_MINE
        return _blame_unless_most(deaths, Cause.FAILED, unprovoked)
    if fatal := [number for number in failed if ranks[number].signal in FATAL_SIGNALS]:
        return _finding(deaths, Cause.KILLED, fatal)
    if deaths.was_stopped_from_elsewhere(failed):
        return NOT_MINE
    return _finding(deaths, Cause.FAILED, failed)


def _left_waiting_by_a_stop(deaths: Deaths) -> Answer:
    """Part of the job was cancelled. That is no fault, unless the rest goes on waiting."""
    view, ranks = deaths.view, deaths.ranks
    if not _is_cancelled(deaths) or view.in_stop_grace() or not deaths.waiters:
        return NOT_MINE
    # A producer that said goodbye long before the stall has only left its ranks unobserved.
    wait_ns = max(ranks[waiter].window.quiet_ns for waiter in deaths.waiters)
    since_ns = view.now_ns - wait_ns - to_ns(view.rules.stop_grace_s)
    stopped = [
        n for n in deaths.leaving if ranks[n].terminated or (ranks[n].leaving_ns or 0) >= since_ns
    ]
    return _finding(deaths, Cause.STOPPED, stopped, severity="warning") if stopped else NOT_MINE


def _left_early(deaths: Deaths) -> Answer:
    """Ranks exited with 0 while others need them.

    One that did so with calls open seems to wait, and is no root. It counts unless another root
    explains the waits.
    """
    view, ranks, graph = deaths.view, deaths.ranks, deaths.graph
    if _is_cancelled(deaths) and not deaths.terminated:
        return NOT_MINE
    left = {number for number in graph.roots if view.condition(number) is Condition.EXITED}
    exited = {
        number: ranks[number].exit_ns or 0
        for number in view.seen[Condition.EXITED]
        if not ranks[number].has_failed_call
    }
    victims = set(deaths.victims)
    for call in graph.calls if exited and len(left) == len(graph.roots) else ():
        if graph.roots or not victims.isdisjoint(call.waiters):
            left.update(exited.keys() & call.missing)
        # Without such proof the wait must outlast the exit: at a job's end, hosts report late.
        heard = [
            ranks[number].heard_ns
            for number in call.waiters
            if view.condition(number) is Condition.ALIVE
            and ranks[number].window.quiet_ns >= deaths.usual_stall_ns
        ]
        if heard:
            until_ns = max(heard) - deaths.hold_ns
            needed = exited.keys() & (call.missing or set(call.members) - set(call.finished))
            left.update(number for number in needed if exited[number] <= until_ns)
    first = deaths.came_before_every_stop(list(left))
    if not first or (deaths.terminated and deaths.was_stopped_from_elsewhere(first)):
        return NOT_MINE
    return _finding(deaths, Cause.LEFT, first)


def _vanished_and_its_peers_failed(deaths: Deaths) -> Answer:
    if not deaths.victims or _is_cancelled(deaths):
        return NOT_MINE
    vanished = [number for number in deaths.graph.roots if deaths.has_vanished(number)]
    return _finding(deaths, Cause.KILLED, vanished) if vanished else NOT_MINE


def _killed_while_it_waited(deaths: Deaths) -> Answer:
    """A fatal signal is no echo of a peer's fault, even inside a call."""
    dead = [n for n in deaths.failed_first if deaths.ranks[n].signal in FATAL_SIGNALS]
    few = dead and not _is_most(dead, deaths)
    return _finding(deaths, Cause.KILLED, dead) if few and deaths.graph.roots else NOT_MINE


def _died_inside_a_call(deaths: Deaths) -> Answer:
    """All had entered. Victims raise and exit; a rank that is killed leaves no such record."""
    view, ranks, failed = deaths.view, deaths.ranks, deaths.failed
    if not deaths.victims or _is_cancelled(deaths):
        return NOT_MINE
    if any(view.condition(number) is not Condition.FAILED for number in deaths.graph.roots):
        return NOT_MINE  # Its peers gave up on a rank that lives, or that we cannot see.
    members = {number for call in deaths.graph.full_calls for number in call.members}
    dead = [
        number
        for number in members.difference(deaths.victims)
        if deaths.has_vanished(number) and ranks[number].window.calls
    ]
    first = set(deaths.failed_first)
    dead += [n for n in deaths.victims if n in first and ranks[n].signal in FATAL_SIGNALS]
    if dead and 2 * len(dead) <= len(ranks):
        return _finding(deaths, Cause.KILLED, dead)
    alive = (ranks[number] for number in view.seen[Condition.ALIVE])
    overdue = any(0 < rank.window.heartbeat_ns < rank.mute_ns for rank in alive)
    patience_ns = deaths.hold_ns + to_ns(view.rules.silence_s)
    if overdue and not view.final and min(map(deaths.dead_for_ns, deaths.victims)) < patience_ns:
        return TOO_EARLY  # A rank whose heartbeat is overdue may prove to be dead.
    # Where victims record an error, a rank without one merely had calls under way.
    unhurt = [n for n in first if not (ranks[n].window.unseen_begin or ranks[n].has_failed_call)]
    if unhurt and 2 * len(unhurt) <= len(failed):
        return _finding(deaths, Cause.FAILED, unhurt)
    if failed and deaths.waiters and 2 * len(failed) <= len(ranks):
        return _finding(deaths, Cause.FAILED, failed)
    return _finding(deaths, Cause.ALL_FAILED, [], failed) if failed else NOT_MINE


def _all_vanished(deaths: Deaths) -> Answer:
    """No rank recorded an exit, and none lives. A deletion that sends no SIGTERM looks the same."""
    view = deaths.view
    vanished = view.without_exit_record()
    certain = view.restarted or view.over_for_ns is not None or view.seen[Condition.VANISHED]
    if not certain or not vanished or len(vanished) < len(deaths.ranks):
        return NOT_MINE
    if not view.final and view.may_be_a_producer_restart():
        return TOO_EARLY
    return _finding(deaths, Cause.KILLED, [], vanished, severity="warning")


_RULES: tuple[Callable[[Deaths], Answer], ...] = (
    _out_of_memory,
    _failed_outside_any_call,
    _timed_out_on_a_live_rank,
    _vanished_before_the_rest_was_stopped,
    _killed_with_its_container,
    _failed_and_the_rest_was_stopped,
    _left_waiting_by_a_stop,
    _left_early,
    _vanished_and_its_peers_failed,
    _killed_while_it_waited,
    _died_inside_a_call,
    _all_vanished,
)
"""The first whose case it is decides."""


def _may_have_timed_out(rank: Rank) -> bool:
    errors = [call.error.lower() for call in rank.window.calls if call.error]
    return not errors or any("timeout" in error or "timed out" in error for error in errors)


def _is_most(numbers: list[int], deaths: Deaths) -> bool:
    return 2 * len(numbers) > len(deaths.ranks) > 1


def _waits_for_a_stopped_rank(deaths: Deaths) -> bool:
    # A launcher answers one death by stopping the other ranks, wherever they are.
    if any(map(deaths.has_vanished, deaths.needed)):
        return False
    return any(deaths.view.condition(number) is Condition.LEAVING for number in deaths.needed)


def _is_cancelled(deaths: Deaths) -> bool:
    """Whether a request to stop explains all that has failed or waits."""
    if not deaths.leaving:
        return False
    return bool(deaths.failed and not deaths.failed_first) or _waits_for_a_stopped_rank(deaths)


def _blame_unless_most(deaths: Deaths, cause: Cause, failed: list[int]) -> Answer:
    """Where most ranks fail alike, the program is at fault and no rank is."""
    if _is_most(failed, deaths):
        return _finding(deaths, Cause.ALL_FAILED, [], failed)
    return _finding(deaths, cause, failed)


def _finding(
    deaths: Deaths,
    cause: Cause,
    culprits: list[int],
    dead: list[int] | None = None,
    severity: Severity = "critical",
    kind: Kind = Kind.CRASH,
) -> Answer:
    """`dead` are the ranks to speak of where none is to blame."""
    view, culprits = deaths.view, sorted(culprits)
    subjects = culprits or sorted(dead or ())
    age_ns = max(map(deaths.dead_for_ns, (*subjects, *deaths.victims)))
    if age_ns < deaths.hold_ns:
        return TOO_EARLY  # A goodbye or a SIGTERM may still come, and show a cancelled job.
    in_call = (n for n in view.seen[Condition.ALIVE] if deaths.ranks[n].window.calls)
    waiting = sorted(set(in_call).difference(culprits))
    error = crash_text.known_error(subjects, view) if kind is Kind.CRASH else None
    return Finding(
        kind=kind,
        cause=cause,
        severity=severity,
        culprits=culprits,
        waiting=waiting,
        age_ns=age_ns,
        gpu_seconds_lost=view.attempt.size * age_ns / SECOND,
        summary=crash_text.summary(cause, subjects, bool(culprits), waiting, deaths),
        evidence=crash_text.evidence(culprits, deaths),
        advice=error.advice if error else crash_text.advice(cause, bool(culprits)),
        error=error or crash_text.unknown_exception(cause, subjects, view),
        chain=deaths.graph.chain(culprits),
    )
