"""Deadlocks: calls that wait for each other in a circle."""

from collections import deque

from rankwatch.incidents import Wait
from rankwatch.lifecycle import Kind
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.base.finding import (
    NOT_MINE,
    Answer,
    Finding,
    who,
)
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.streams.detect.stuck.wait_graph import Call
from rankwatch.units import duration, to_ns

_MAX_SEARCHES = 64

_Edges = dict[Call, dict[Call, list[int]]]
"""For each call, the calls in which its missing members are blocked, and those members."""


def find_deadlock(view: View, stall: Stall | None) -> Answer:
    """No budget excuses a deadlock, so it is looked for in start-up and in any phase."""
    # With a root anywhere, an apparent circle may be calls that overlap while all wait for it.
    if stall is None or stall.graph.roots or stall.graph.full_calls:
        return NOT_MINE
    edges = _edges(stall)
    circle = _tightest_circle(edges, stall)
    if not circle:
        return NOT_MINE
    following = circle[1:] + circle[:1]
    links = [(a, b, edges[a][b]) for a, b in zip(circle, following, strict=True)]
    culprits = sorted({number for _, _, held in links for number in held})
    waiting = stall.others_than(culprits)
    fewest = min((held for _, _, held in links), key=len)
    odd = f" Look first at {name_ranks(fewest)}." if 3 * len(fewest) < len(culprits) else ""
    return Finding(
        kind=Kind.DEADLOCK,
        severity="critical",
        culprits=culprits,
        waiting=waiting,
        age_ns=stall.wait_ns,
        gpu_seconds_lost=stall.gpu_seconds_lost,
        summary=(
            f"{who(culprits, stall.view.ranks)} wait for each other in different calls; "
            f"the job has stood still for {duration(stall.wait_ns)}.{odd}"
        ),
        evidence=[
            f"{name_ranks(call.waiters).capitalize()}: in {call.label}, which needs "
            f"{name_ranks(held)}, blocked in {other.label}."
            for call, other, held in links[:8]
        ],
        advice=(
            "These ranks make their calls in different orders. It is a bug in the program, not a "
            "bad node: look for a branch that depends on the rank or its data."
        ),
        chain=[
            Wait(sorted(call.waiters), call.label, sorted(held)) for call, _, held in links[:12]
        ],
    )


def _edges(stall: Stall) -> _Edges:
    view, graph = stall.view, stall.graph
    pace, rules = view.attempt.pace, view.rules
    usual_ns = pace.stall_ns(rules) if pace.started else to_ns(rules.stall_min_s)
    # A receive is often posted early, and in start-up the work before its send may take long.
    early_ns = usual_ns
    if not pace.started and view.proof_ns is None:
        early_ns = max(usual_ns, to_ns(rules.critical_after_s))
    edges: _Edges = {}
    for call in graph.calls:
        for number in call.missing:
            if graph.is_only_in_background(number):
                continue
            quiet_ns = view.ranks[number].window.quiet_ns
            for other in graph.blocked.get(number, ()):
                if other is not call and quiet_ns >= (usual_ns if other.collective else early_ns):
                    edges.setdefault(call, {}).setdefault(other, []).append(number)
    return edges


def _tightest_circle(edges: _Edges, stall: Stall) -> list[Call]:
    """The shortest circle, and among equals the one that closed first.

    Ranks that arrive later close further circles through the same fault, as its victims.
    """
    ranks = stall.view.ranks

    def waited_ns(call: Call) -> int:
        return max(ranks[number].window.quiet_ns for number in call.waiters)

    def closed_ago_ns(circle: list[Call]) -> int:
        return min(map(waited_ns, circle))

    awaited = {other for others in edges.values() for other in others}
    starts = sorted(filter(awaited.__contains__, edges), key=waited_ns, reverse=True)[
        :_MAX_SEARCHES
    ]
    circles = [circle for start in starts if (circle := _circle_through(start, edges))]
    return min(circles, key=lambda circle: (len(circle), -closed_ago_ns(circle)), default=[])


def _circle_through(start: Call, edges: _Edges) -> list[Call]:
    came_from: dict[Call, Call] = {}
    queue = deque([start])
    while queue:
        call = queue.popleft()
        if start in edges.get(call, ()):
            circle = [call]
            while circle[-1] is not start:
                circle.append(came_from[circle[-1]])
            return circle[::-1]
        for other in edges.get(call, ()):
            if other not in came_from:
                came_from[other] = call
                queue.append(other)
    return []
