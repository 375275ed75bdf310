"""Stalls in sources that are asked now and then, such as NCCL's RAS. See `core/standing.py`."""

from typing import NamedTuple

from rankwatch.events import Note
from rankwatch.incidents import Severity, Wait
from rankwatch.lifecycle import Cause, Kind
from rankwatch.ranks import name_ranks
from rankwatch.standing import Fault, Standing, from_note
from rankwatch.streams.detect.attempt.view import Condition, View
from rankwatch.streams.detect.base.finding import (
    NOT_MINE,
    TOO_EARLY,
    Answer,
    Finding,
    agree,
    name_hosts,
)
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.base.stacks import line_of
from rankwatch.streams.detect.stuck.hang_text import ADVICE
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.units import SECOND, counted, duration, to_ns

_LINKS = 8
_ONE_ANSWER = (
    "One answer cannot tell a hang from healthy ranks that run ahead of each other. "
    "Two equal answers can."
)
_ASK_AGAIN = "Save a second answer to the same file, ten seconds later, or run `rankwatch attach`."
_GONE = (
    "See whether the process has ended, and read its last output and its node's kernel log, for "
    "the OOM killer and GPU errors. Then restart the job."
)
_PROGRAM = "The ranks make different calls, or make them in different orders. Fix the program."


class _Case(NamedTuple):
    kind: Kind
    cause: Cause | None
    blamed: str
    """The summary, after the culprits' names."""
    nobody: str
    """The summary where none is named."""
    advice: str


_CASES: dict[Fault, _Case] = {
    "behind": _Case(
        Kind.HANG,
        Cause.NEVER_ENTERED,
        "never entered {call}",
        "Ranks that RAS does not list never entered {call}",
        "Run `rankwatch attach` on the culprit's host to see its stack, then restart the job. "
        "The process is alive, so nothing here points at its node.",
    ),
    "working": _Case(
        Kind.PAUSE, Cause.WORKING, "{is} at work", "Ranks are at work", "Look again later."
    ),
    "silent": _Case(
        Kind.HANG,
        Cause.UNRESPONSIVE,
        "{does} not respond",
        "Some ranks do not respond",
        ADVICE[Cause.UNRESPONSIVE],
    ),
    "dead": _Case(
        Kind.CRASH,
        Cause.KILLED,
        "{has} been unreachable for a minute or more, and RAS has given up",
        "Some ranks have been unreachable for a minute or more",
        _GONE,
    ),
    "most_gone": _Case(
        Kind.HANG,
        Cause.UNRESPONSIVE,
        "{does} not respond",
        "Most ranks do not respond: they have ended, or the node that was asked is cut off",
        "Ask RAS on another node. If the other ranks have ended, see what keeps these alive.",
    ),
    "error": _Case(
        Kind.CRASH,
        Cause.FAILED,
        "{has} an NCCL error",
        "Ranks have NCCL errors",
        "Read the culprit's NCCL WARN lines and its node's kernel log, then restart the job.",
    ),
    "errors": _Case(
        Kind.CRASH,
        Cause.UNEXPLAINED,
        "{has} an NCCL error",
        "NCCL reports errors, and they point at no single rank",
        "Read the earliest NCCL WARN line of the job: it names the peer or the adapter.",
    ),
    "mismatch": _Case(
        Kind.MISMATCH,
        Cause.OPERATION,
        "launched another operation than the rest of {call}",
        "The members of {call} launched different operations, and there is no majority",
        _PROGRAM,
    ),
    "circle": _Case(
        Kind.DEADLOCK, None, "wait for each other", "Ranks wait for each other", _PROGRAM
    ),
    "all_wait": _Case(
        Kind.HANG,
        None,
        "{is} in {call}",
        "No rank that was seen moves, and their stacks do not single one out",
        "Run `rankwatch attach` on the job's other hosts. If all ranks wait there too, compare "
        "their calls, and check the network and the kernel logs.",
    ),
}


class _Said(NamedTuple):
    rank: Rank
    note: Note
    standing: Standing


def find_standing(view: View, stall: Stall | None) -> Answer:
    if not view.attempt.gaps:
        return NOT_MINE
    said = [
        _Said(rank, note, standing)
        for rank in view.attempt.processes()
        for note in rank.window.notes
        if note.detail and note.detail[0] != "{}" and (standing := from_note(note))
    ]
    faulty = [each for each in said if each.standing.fault]
    if not faulty:
        return NOT_MINE
    newest = max(faulty, key=lambda each: each.note.ts)
    if view.condition_of(newest.rank) is not Condition.ALIVE:
        return TOO_EARLY  # No more answers come, which changes nothing that is known.
    kind = _kind(newest, view)
    if kind is None:
        return TOO_EARLY
    fault = newest.standing.fault
    blamed = [each for each in faulty if each.standing.blamed and each.standing.fault == fault]
    return _finding(kind, newest, blamed, said, view)


def _kind(said: _Said, view: View) -> Kind | None:
    """What a standing amounts to by now."""
    standing, rules = said.standing, view.rules
    assert standing.fault is not None
    kind = _CASES[standing.fault].kind
    needs_two = standing.fault in ("behind", "mismatch", "circle")
    patience_s = rules.stall_min_s
    if standing.fault == "behind":  # A rank that saves or evaluates looks the same.
        patience_s += rules.pause_grace_s
    elif standing.fault == "most_gone":  # So does the last rank of a job, which saves the model.
        patience_s = rules.phase_budget_s
    # A file that is followed may never get another answer.
    is_followed = standing.saved and view.health is not None
    idle_ns = to_ns(rules.stall_min_s + rules.pause_grace_s)
    is_last = view.final or (is_followed and said.rank.mute_ns >= idle_ns)
    if standing.answers < 2:
        if not is_last:
            return None
        return Kind.PAUSE if needs_two else kind
    if standing.still_ns is None:
        return kind
    if standing.still_ns >= to_ns(patience_s):
        return kind
    if standing.still_ns >= to_ns(rules.stall_min_s):
        return kind if is_last else Kind.PAUSE
    return (Kind.PAUSE if needs_two else kind) if is_last else None


def _finding(
    kind: Kind, newest: _Said, blamed: list[_Said], said: list[_Said], view: View
) -> Finding:
    standing = newest.standing
    assert standing.fault is not None
    case = _CASES[standing.fault]
    culprits = sorted(n for each in blamed if (n := each.rank.window.meta.rank) is not None)
    waiters = [e for e in said if e.standing.waits_for is not None and not e.standing.blamed]
    hosts = sorted({each.standing.host for each in blamed if each.standing.host})
    still_ns = standing.still_ns or 0
    severity: Severity = "warning" if kind is Kind.HANG else "critical"
    finding = Finding(
        kind=kind,
        cause=case.cause,
        severity=severity,
        culprits=culprits,
        hosts=None if hosts == sorted({e.rank.node for e in blamed}) and culprits else hosts,
        waiting=sorted(n for each in waiters if (n := each.rank.window.meta.rank) is not None),
        age_ns=still_ns,
        gpu_seconds_lost=view.attempt.size * still_ns / SECOND,
        summary=_summary(kind, case, standing, blamed, culprits, hosts),
        evidence=newest.note.detail[1:],
        advice=case.advice,
        chain=_chain(said),
    )
    if line := blamed and line_of(blamed[0].rank):
        finding.summary += f" {agree(len(blamed), 'It is', 'The first is')} at {line}."
        if standing.fault == "behind":
            finding.advice = "See what that line waits for, then restart the job."
    if standing.fault == "behind" and not standing.saved:
        finding.place = f"behind/{culprits[:_LINKS]}"
    if kind is Kind.PAUSE:
        finding.severity = "info"
        finding.cause = case.cause if case.kind is Kind.PAUSE else Cause.UNKNOWN
        if case.kind is not Kind.PAUSE:
            finding.advice = _ASK_AGAIN if standing.saved else "Nothing yet: it may go on."
        if standing.answers < 2:
            finding.evidence.append(_ONE_ANSWER)
    return finding


def _summary(
    kind: Kind,
    case: _Case,
    standing: Standing,
    blamed: list[_Said],
    culprits: list[int],
    hosts: list[str],
) -> str:
    count = len(blamed)
    words = {
        "call": standing.call,
        "is": agree(count, "is", "are"),
        "has": agree(count, "has", "have"),
        "does": agree(count, "does", "do"),
    }
    phrase = case.blamed if blamed else case.nobody
    if kind is Kind.PAUSE:
        phrase = phrase.replace("never entered", "{has} yet to enter")
    summary = phrase.format_map(words)
    if blamed:
        process = blamed[0].note.text if count == 1 else ""
        if len(culprits) == count:
            who = name_ranks(culprits).capitalize() + (f" ({process})" if process else "")
        else:
            who = f"A rank ({process})" if process else counted(count, "rank")
        summary = f"{who}{f' on {name_hosts(hosts)}' if hosts else ''} {summary}"
    if standing.answers < 2:
        return f"{summary}{', in a single answer' if kind is Kind.PAUSE else ''}."
    if standing.still_ns is None:
        return f"{summary}; nothing moved in {standing.answers:,} answers."
    return f"{summary}; the job has waited at least {duration(standing.still_ns)}."


def _chain(said: list[_Said]) -> list[Wait]:
    """Those that wait for the culprits themselves come last."""
    links: dict[tuple[str, tuple[int, ...]], list[int]] = {}
    roots = {each.rank.window.meta.rank for each in said if each.standing.blamed}
    for rank, _, standing in said:
        if standing.waits_for and (number := rank.window.meta.rank) is not None:
            links.setdefault((standing.call, tuple(standing.waits_for)), []).append(number)
    chain = [Wait(sorted(ranks), call, list(others)) for (call, others), ranks in links.items()]
    return sorted(chain, key=lambda wait: not roots.isdisjoint(wait.waits_for))[-_LINKS:]
