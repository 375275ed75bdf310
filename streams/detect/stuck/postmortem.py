"""Why a job died, going by the errors and exits in its own log.

The first to exit is not the cause. An error that only reports a lost or late peer is a symptom, and
where most ranks fail alike, the program is at fault and no rank is.
"""

import re
from collections.abc import Callable

from rankwatch.known_errors import KnownError, Role, recognise
from rankwatch.lifecycle import Cause, Domain, Kind
from rankwatch.limits import MAX_WORLD
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.base.finding import (
    NOT_MINE,
    TOO_EARLY,
    Answer,
    Finding,
    first_answer,
    name_hosts,
    who,
)
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.stuck.crash_text import how_it_ended
from rankwatch.streams.detect.stuck.deaths import FATAL_SIGNALS
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.streams.detect.stuck.testimony import Failure, Testimony, is_a_log, ranks_are_hidden
from rankwatch.units import to_ns

_FAILURES_SHOWN = 6
_SUMMARY_CHARS = 160
_ACCUSED = re.compile(r"(?<!replica:)\b\d{1,7}\b")
_ONLY_THE_FIRST = (
    "mp.spawn prints only the first exception, so the log cannot tell one rank from all. Under "
    "torchrun every rank prints its own."
)
_UNKNOWN_EXCEPTION = KnownError(
    "", "", Role.CAUSE, Domain.WORKLOAD, None,
    "Start at the line of code that raised it. If only some ranks run that line or see that data, "
    "the other ranks' errors only echo it. Nothing here points at a node.",
)  # fmt: skip
_SHARED_EXCEPTION = _UNKNOWN_EXCEPTION._replace(
    restart_helps=False,
    advice="Fix the program, its configuration or its data: a restart will fail in the same way. "
    "No rank or node is at fault.",
)
_WORDLESS_EXIT = KnownError(
    "", "", Role.CAUSE, Domain.UNKNOWN, None,
    "The log holds no error for it. Read that process's own stderr, which the launcher may have "
    "sent to another file, and look for a call of sys.exit.",
)  # fmt: skip


def find_postmortem(view: View, stall: Stall | None) -> Answer:
    if not is_a_log(view):
        return NOT_MINE
    testimony = Testimony(view)
    answer = first_answer(rule(testimony) for rule in _RULES)
    if not isinstance(answer, Finding) or view.final:
        return answer
    # The ranks' tracebacks come a moment apart, and the first must not look like the only one.
    recent = view.now_ns - view.attempt.joined_ns < to_ns(view.rules.crash_hold_s)
    return TOO_EARLY if view.health is None or recent else answer


def _an_error_of_its_own(testimony: Testimony) -> Answer:
    causes = testimony.having(Role.CAUSE)
    if testimony.timed_out or any(rank.signal in ("SIGKILL", "SIGSEGV") for rank in testimony.died):
        causes = [failure for failure in causes if failure.ranks or failure.known]
    if any(rank.signal in FATAL_SIGNALS for rank in testimony.died):
        causes = [failure for failure in causes if not failure.may_be_an_echo]
    if not causes:
        return NOT_MINE
    failure = min(causes, key=_weakness)
    ranks, error = sorted(failure.ranks), failure.known.error if failure.known else None
    wordless = sorted(n for rank in testimony.died if (n := rank.window.meta.rank) is not None)
    if not ranks and len(wordless) == 1 == failure.unranked:
        ranks = wordless  # One error without a prefix, and one rank that failed.
    elif not ranks and error and error.domain is Domain.WORKLOAD and not failure.frame:
        killed = [n for n in wordless if testimony.ranks[n].signal == "SIGKILL"]
        ranks = [] if testimony.is_most(len(killed)) else killed  # The scheduler has said why.
    what = _say(failure)
    hardware = error is not None and error.domain is Domain.INFRASTRUCTURE
    count = len(failure.ranks) or failure.unranked
    if testimony.is_most(count) and (failure.frame or failure.ranks):
        of_all = f" of {testimony.size:,}" if testimony.size >= count else ""
        summary = f"{count:,}{of_all} ranks failed alike, with {what}"
        finding = _finding(testimony, Cause.ALL_FAILED, [], summary, error or _SHARED_EXCEPTION)
        finding.hosts = sorted(failure.hosts) if hardware and len(failure.hosts) == 1 else []
        return finding
    if failure.hides_others and len(testimony.failures) == 1 == len(ranks) and not hardware:
        summary = f"Process {ranks[0]}, and perhaps others, failed with {what}"
        finding = _finding(testimony, Cause.FAILED, [], summary, error or _UNKNOWN_EXCEPTION)
        finding.evidence.append(_ONLY_THE_FIRST)
        return finding
    hosts = f" on {name_hosts(failure.hosts)}" if failure.hosts else ""
    subject = who(ranks, testimony.ranks) if ranks else f"The job{hosts}"
    summary = f"{subject} failed with {what}"
    finding = _finding(testimony, Cause.FAILED, ranks, summary, error or _UNKNOWN_EXCEPTION)
    if not ranks:
        finding.hosts = sorted(failure.hosts)
        finding.evidence.append("The log does not say which rank this was.")
    return finding


def _weakness(failure: Failure) -> tuple[bool, bool, bool]:
    """Hardware faults go first, since they cause others. Then the order of the log counts."""
    hardware = failure.known is not None and failure.known.error.domain is Domain.INFRASTRUCTURE
    return (
        not hardware or failure.may_be_an_echo,
        not hardware and failure.may_be_an_echo,
        not (failure.ranks or failure.known),
    )


def _died_without_a_word(testimony: Testimony) -> Answer:
    if testimony.timed_out:
        return NOT_MINE  # The waits show who needed whom, and the rules of a crash follow them.
    # An abort or an exit code may belong to an error without a rank, or follow from a timeout.
    died = [rank for rank in testimony.died if rank.signal not in (None, "SIGABRT")]
    if not died and all(f.role is Role.LOST_PEER and not f.unranked for f in testimony.failures):
        died = [
            r for r in testimony.died if r.window.meta.rank is not None or not testimony.failures
        ]
    if not died:
        return NOT_MINE
    alike = [rank for rank in died if how_it_ended(rank) == how_it_ended(died[0])]
    ranks = sorted(n for rank in alike if (n := rank.window.meta.rank) is not None)
    known = recognise(died[0].signal)
    what = how_it_ended(died[0]) + (f": {known.error.meaning}." if known else ".")
    error = known.error if known else _WORDLESS_EXIT
    if testimony.is_most(len(ranks)):
        summary = f"{len(ranks):,} of {testimony.size:,} ranks {what}"
        return _finding(testimony, Cause.ALL_FAILED, [], summary, error)
    subject = who(ranks, testimony.ranks) if ranks else _name_unranked(died[0])
    finding = _finding(
        testimony, Cause.KILLED if known else Cause.FAILED, ranks, f"{subject} {what}", error
    )
    finding.hosts = None if ranks else [rank.node for rank in alike]
    return finding


def _accused_by_name(testimony: Testimony) -> Answer:
    for failure in testimony.failures:
        if failure.known and (listed := failure.known.field("ranks")):
            ranks = sorted({n for n in map(int, _ACCUSED.findall(listed)) if n < MAX_WORLD})
            late = failure.role is Role.TIMEOUT
            summary = f"{who(ranks, testimony.ranks)} {'held up the job' if late else 'went away'}"
            cause = Cause.NEVER_ENTERED if late else Cause.KILLED
            error = failure.known.error
            return _finding(testimony, cause, ranks, f"{summary}: {_quote(failure)}", error)
    return NOT_MINE


def _gave_up_waiting(testimony: Testimony) -> Answer:
    """The ranks that time out are victims. Suspect those that say nothing, if they are few."""
    timeouts = testimony.having(Role.TIMEOUT)
    if testimony.timed_out or not timeouts or timeouts[0].known is None:
        return NOT_MINE
    victims = {number for failure in testimony.failures for number in failure.ranks}
    victims.update(number for number, rank in testimony.ranks.items() if rank.failed)
    unheard = ranks_are_hidden(testimony.view) or any(f.unranked for f in testimony.failures)
    few = 2 * (testimony.size - len(victims)) <= testimony.size and not unheard
    silent = sorted(set(range(testimony.size)) - victims) if few else []
    error, quote = timeouts[0].known.error, _quote(timeouts[0])
    if silent:
        summary = f"{who(silent, testimony.ranks)} kept the others waiting until they gave up: "
        return _finding(testimony, Cause.NEVER_ENTERED, silent, summary + quote, error)
    summary = f"The job ended in {error.meaning}, and the log does not show who was late: {quote}"
    return _finding(testimony, Cause.TIMED_OUT, [], summary, error)


def _lost_a_peer(testimony: Testimony) -> Answer:
    lost = testimony.having(Role.LOST_PEER)
    if testimony.timed_out or not lost or (known := lost[0].known) is None:
        return NOT_MINE
    if testimony.stop and not any(rank.failed for rank in testimony.view.attempt.processes()):
        return NOT_MINE  # The first ranks to be stopped take the others' connections with them.
    peer = f" ({known.field('peer')})" if known.field("peer") else ""
    summary = f"The job lost a process{peer} whose own error is not in this log: {_quote(lost[0])}"
    return _finding(testimony, Cause.PEER_LOST, [], summary, known.error)


_RULES: tuple[Callable[[Testimony], Answer], ...] = (
    _an_error_of_its_own,
    _died_without_a_word,
    _accused_by_name,
    _gave_up_waiting,
    _lost_a_peer,
)
"""The first whose case it is decides."""


def _finding(
    testimony: Testimony, cause: Cause, culprits: list[int], summary: str, error: KnownError
) -> Finding:
    return Finding(
        kind=Kind.HANG if cause in (Cause.NEVER_ENTERED, Cause.TIMED_OUT) else Kind.CRASH,
        cause=cause,
        severity="critical",
        culprits=culprits,
        age_ns=0,
        summary=summary,
        evidence=evidence(testimony),
        advice=error.advice,
        error=error,
        is_postmortem=True,
    )


def evidence(testimony: Testimony) -> list[str]:
    """One line for each error and each way of ending, with the ranks that share it."""
    lines = []
    failures = sorted(testimony.failures, key=lambda failure: failure.role is not Role.CAUSE)
    for failure in failures[:_FAILURES_SHOWN]:
        subject = name_ranks(failure.ranks).capitalize() if failure.ranks else "Without a rank"
        times = f", {failure.unranked:,} times" if failure.unranked > 1 else ""
        symptom = "" if failure.role is Role.CAUSE else ", a symptom"
        lines.append(f"{subject}{times} ({failure.place}){symptom}: {failure.text}")
        if failure.frame and failure.role is Role.CAUSE:
            lines.append(f"It was raised at {failure.frame}.")
    if len(failures) > _FAILURES_SHOWN:
        lines.append(f"Other errors, not shown: {len(failures) - _FAILURES_SHOWN:,}.")
    endings: dict[str, list[int]] = {}
    for number, rank in testimony.ranks.items():
        if rank.window.exit:
            how = "ended on request" if rank.terminated else how_it_ended(rank)
            endings.setdefault(how, []).append(number)
    for how, numbers in sorted(endings.items())[:_FAILURES_SHOWN]:
        lines.append(f"{who(numbers, testimony.ranks)} {how}.")
    if not endings:
        failed = [rank for rank in testimony.view.attempt.unranked.values() if rank.failed]
        lines += [f"{_name_unranked(rank)} {how_it_ended(rank)}." for rank in failed[:2]]
    return lines


def _say(failure: Failure) -> str:
    where = f" (at {failure.frame})" if failure.frame else ""
    if failure.known:
        return f"{failure.known.error.meaning}{where}: {_quote(failure)}"
    return f"{_quote(failure)}{where}"


def _quote(failure: Failure) -> str:
    text = failure.text
    return text if len(text) <= _SUMMARY_CHARS else f"{text[:_SUMMARY_CHARS].rstrip()}…"


def _name_unranked(rank: Rank) -> str:
    """The reader names such a process as its launcher does, as in `local rank 7`."""
    name, host = (rank.window.meta.proc or "").partition("/")[0], name_hosts([rank.node])
    return name.capitalize() + (f" on {host}" if host else "")
