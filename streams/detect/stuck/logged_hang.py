"""Hangs in a job's log, which lists no group's members and may not show every rank."""

from dataclasses import replace

from rankwatch import log_notes
from rankwatch.lifecycle import Cause
from rankwatch.limits import MAX_WORLD
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.base.finding import NOT_MINE, Answer, Finding, who
from rankwatch.streams.detect.stuck.hang import find_hang
from rankwatch.streams.detect.stuck.postmortem import evidence
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.streams.detect.stuck.testimony import (
    Testimony,
    is_a_log,
    note_of,
    number_in,
    ranks_are_hidden,
)
from rankwatch.units import counted, duration

_COPY_OF_THE_WORLD = "PG 1"
"""DeepSpeed makes its first group of all ranks, and calls in that one."""
_READ_THE_SILENT = "Read the silent ranks' logs from before the timeout. The others only waited."


def find_logged_hang(view: View, stall: Stall | None) -> Answer:
    if stall is None or not is_a_log(view):
        return NOT_MINE
    finding = find_hang(view, stall)
    if not isinstance(finding, Finding):
        return finding
    call = next((call.label for call in stall.graph.calls), None)
    if call and ranks_are_hidden(view) and not view.ranks.keys() & finding.culprits:
        why = "Ray has merged the lines of other ranks, so the log cannot show who is missing"
        finding = _cannot_tell(finding, stall, call, why, "Run with RAY_DEDUP_LOGS=0.")
    elif call and finding.cause is Cause.ALL_ENTERED:
        finding = _count_the_members(finding, stall, call)
    if (testimony := Testimony(view)).failures:
        finding.evidence += evidence(testimony)
    finding.is_postmortem = True
    return finding


def _count_the_members(finding: Finding, stall: Stall, call: str) -> Finding:
    view = stall.view
    seats = {n: s for n, rank in view.ranks.items() if (s := note_of(rank, log_notes.SEAT))}
    groups = {seat.text for seat in seats.values()}
    if len(groups) != 1:
        why = "the log does not list the members of their groups"
        return _cannot_tell(finding, stall, call, why, _READ_THE_SILENT) if groups else finding
    group = groups.pop()
    places = {n: [*map(number_in, seat.detail), 0, 0] for n, seat in seats.items()}
    stated = min(max(place[1] for place in places.values()), MAX_WORLD)
    # Members are numbered in the order of their ranks, so rank 5 at index 5 has all below it.
    by_rank = all(place[0] == n for n, place in places.items()) and max(places) > 0
    spans_the_job = group == "world" or (by_rank and group == _COPY_OF_THE_WORLD)
    size = stated or (view.attempt.size if spans_the_job else 0)
    waiters = set(stall.waiters).union(seats)
    absent = sorted(set(range(size)) - waiters) if by_rank or group == "world" else []
    if absent and (2 * len(absent) < size or size == 2):
        return replace(
            finding,
            cause=Cause.NEVER_ENTERED,
            culprits=absent,
            hosts=None,
            summary=f"{who(absent, view.ranks)} never entered {call}; {_waited(stall)}.",
            evidence=[
                f"{len(seats):,} of the group's {size:,} ranks report it.",
                *finding.evidence,
            ],
            advice=_READ_THE_SILENT,
        )
    if absent or len(seats) < stated:
        missing = name_ranks(absent) if absent else counted(stated - len(seats), "member")
        why = f"the log shows nothing of {missing}"
        return _cannot_tell(finding, stall, call, why, "Give the logs of all the job's hosts.")
    told = any(rank.window.meta.world for rank in view.ranks.values())
    if stated or (spans_the_job and told):
        if not stall.graph.full_calls:
            finding.summary = f"Every member has entered {call}; {_waited(stall)}."
        return finding
    why = "the log does not say how many members it has, so one may be missing"
    advice = "Give --world-size and all hosts' logs. If no rank is missing, check the network."
    return _cannot_tell(finding, stall, call, why, advice)


def _cannot_tell(finding: Finding, stall: Stall, call: str, why: str, advice: str) -> Finding:
    return replace(
        finding,
        cause=Cause.TIMED_OUT,
        culprits=[],
        hosts=[],
        chain=[],
        summary=f"The job stalled in {call}, and {why}; {_waited(stall)}.",
        evidence=[
            f"{name_ranks(one.waiters).capitalize()}: inside {one.label}."
            for one in list(stall.graph.calls)[:4]
        ],
        advice=advice,
    )


def _waited(stall: Stall) -> str:
    long = f" {duration(stall.wait_ns)}" if stall.view.wait_is_stated else ""
    return f"{counted(len(stall.waiters), 'rank')} waited{long}"
