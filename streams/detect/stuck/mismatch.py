"""Mismatches: members of a group make different calls at one position."""

from collections.abc import Iterator

from rankwatch.events import UNKNOWN_CALL
from rankwatch.lifecycle import Cause, Kind
from rankwatch.limits import MAX_WORLD
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import Condition, View
from rankwatch.streams.detect.base.finding import (
    NOT_MINE,
    TOO_EARLY,
    Answer,
    Finding,
    first_answer,
    who,
)
from rankwatch.streams.detect.base.stacks import line_of
from rankwatch.streams.detect.stuck.stall import Stall
from rankwatch.streams.detect.stuck.testimony import is_a_log
from rankwatch.streams.tables.rows import IN_CALL
from rankwatch.units import SECOND, counted
from rankwatch.windows import Signature

_AWAIT_VOTES_NS = 2 * SECOND


def find_mismatch(view: View, stall: Stall | None) -> Answer:
    if is_a_log(view):
        return first_answer(_logged_disputes(view))
    groups = (view.attempt.groups.by_digest[digest] for digest in view.attempt.groups.disputed)
    return first_answer(
        _judge(
            group.votes(d),
            f"#{d.seq} of group {group.name}",
            group.size or len(group.members),
            d.since_ns,
            view,
        )
        for group in groups
        if (d := group.dispute)
    )


def _logged_disputes(view: View) -> Iterator[Answer]:
    """Compares the calls that are open now: a log tells a call's group only in a later line."""
    positions: dict[tuple[int, str], dict[Signature, list[int]]] = {}
    for number, rank in view.ranks.items():
        for begin in (call.begin for call in rank.window.calls):
            if begin.cat == "coll" and begin.name != UNKNOWN_CALL:
                votes = positions.setdefault((begin.seq or 0, begin.group or ""), {})
                votes.setdefault((begin.name, None, begin.dtype), []).append(number)
    for (seq, group), votes in sorted(positions.items()):
        sized = {name for name, _, shape in votes if shape}
        votes = {call: ranks for call, ranks in votes.items() if call[2] or call[0] not in sized}
        yield _judge(votes, f"#{seq} of group {group}", MAX_WORLD, view.attempt.joined_ns, view)


def _judge(
    votes: dict[Signature, list[int]], position: str, size: int, since_ns: int, view: View
) -> Answer:
    sides = sorted(votes.items(), key=lambda side: (-len(side[1]), str(side[0])))
    if len(sides) < 2:
        return NOT_MINE
    voters = sum(len(ranks) for _, ranks in sides)
    usual, majority = sides[0]
    age_ns = view.now_ns - since_ns
    settled = voters == size or 2 * len(majority) > size
    if not (settled or view.final or age_ns >= _AWAIT_VOTES_NS):
        return TOO_EARLY
    culprits = []
    if 2 * len(majority) > voters:
        culprits = sorted(number for _, ranks in sides[1:] for number in ranks)
        odd = _spell(sides[1][0]) if len(sides) == 2 else "something else"
        summary = (
            f"{who(culprits, view.ranks)} called {odd} at {position}, where "
            f"{len(majority):,} others called {_spell(usual)}."
        )
    elif left := _side_that_left(sides, view):
        culprits = left[1]
        summary = (
            f"{who(culprits, view.ranks)} called {_spell(left[0])} at {position}, unlike the "
            "others, and then shut down."
        )
    else:
        summary = f"Ranks disagree on call {position}, and no side has a majority."
    in_call = view.ranks.numbers(view.ranks.having(IN_CALL))
    return Finding(
        kind=Kind.MISMATCH,
        cause=_difference(usual, sides[1][0]),
        severity="critical",
        culprits=culprits,
        waiting=sorted(set(in_call).difference(culprits)),
        age_ns=age_ns,
        gpu_seconds_lost=view.attempt.size * view.longest_quiet_ns / SECOND,
        summary=summary,
        evidence=[_side(call, ranks, view) for call, ranks in sides[:6]],
        advice=(
            "It is a bug in the program or its data, not a bad node: look for a branch or a tensor "
            "shape that depends on the rank. Distrust results from this call on."
        ),
    )


def _side_that_left(
    sides: list[tuple[Signature, list[int]]], view: View
) -> tuple[Signature, list[int]] | None:
    """A side that then ended cleanly was on its way out, while the other was still training."""
    left = [side for side in sides if all(view.condition(n) is Condition.EXITED for n in side[1])]
    return left[0] if len(left) == 1 and len(sides) == 2 else None


def _side(call: Signature, numbers: list[int], view: View) -> str:
    ranks = (view.ranks[number] for number in numbers if number in view.ranks)
    line = next(filter(None, (line_of(rank) for rank in ranks if rank.window.calls)), None)
    return f"{name_ranks(numbers).capitalize()}: {_spell(call)}{f', at {line}' if line else ''}."


def _spell(call: Signature) -> str:
    op, size, dtype = call
    op = op or UNKNOWN_CALL
    details = [counted(size, "byte") if size else None, dtype]
    return f"{op} ({', '.join(filter(None, details))})" if any(details) else op


def _difference(one: Signature, other: Signature) -> Cause:
    if one[0] != other[0]:
        return Cause.OPERATION
    if one[2] is None or other[2] is None:
        return Cause.SIZE
    # A log gives a shape where traces give a type, as in `64 elements` or `Float[4]`.
    types = {"" if "element" in text else text.partition("[")[0] for text in (one[2], other[2])}
    return Cause.TYPE if len(types) > 1 else Cause.SIZE
