"""Mismatches: members of a group make different calls at one position."""

from rankwatch.events import UNKNOWN_CALL
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import Scene, Sight
from rankwatch.streams.detect.base.finding import STALL, Finding, who
from rankwatch.streams.detect.base.groups import Dispute, Group
from rankwatch.units import SECOND, counted
from rankwatch.windows import Signature

_AWAIT_VOTES_NS = 2 * SECOND
_OVER_AFTER_NS = 30 * SECOND


def find_mismatch(scene: Scene) -> Finding | None:
    groups = scene.attempt.groups
    for digest in list(groups.disputed):
        group = groups.by_digest[digest]
        dispute = group.dispute
        if dispute is None or _is_over(group, dispute, scene):
            group.dispute = None
            del groups.disputed[digest]
        elif finding := _judge(group, dispute, scene):
            return finding
    return None


def _is_over(group: Group, dispute: Dispute, scene: Scene) -> bool:
    """Whether the group has gone on, and has agreed for a while."""
    went_on = group.base + len(group.ledger) > dispute.seq + 1
    moving = scene.longest_quiet_ns < _OVER_AFTER_NS
    return went_on and moving and scene.now_ns - dispute.latest_ns > _OVER_AFTER_NS


def _judge(group: Group, dispute: Dispute, scene: Scene) -> Finding | None:
    sides = sorted(group.votes(dispute).items(), key=lambda side: (-len(side[1]), str(side[0])))
    if len(sides) < 2:
        return None
    voters = sum(len(ranks) for _, ranks in sides)
    usual, majority = sides[0]
    age_ns = scene.now_ns - dispute.since_ns
    size = group.size or len(group.members)
    settled = voters == size or 2 * len(majority) > size
    if not (settled or scene.final or age_ns >= _AWAIT_VOTES_NS):
        return None
    position = f"#{dispute.seq} of group {group.name}"
    culprits = []
    if 2 * len(majority) > voters:
        culprits = sorted(number for _, ranks in sides[1:] for number in ranks)
        odd = _spell(sides[1][0]) if len(sides) == 2 else "something else"
        summary = (
            f"{who(culprits, scene.ranks)} called {odd} at {position}, where "
            f"{len(majority):,} others called {_spell(usual)}."
        )
    elif left := _side_that_left(sides, scene):
        culprits = left[1]
        summary = (
            f"{who(culprits, scene.ranks)} called {_spell(left[0])} at {position}, unlike the "
            "others, and then shut down."
        )
    else:
        summary = f"Ranks disagree on call {position}, and no side has a majority."
    in_call = (number for number, rank in scene.ranks.items() if rank.window.calls)
    return Finding(
        slot=STALL,
        kind="mismatch",
        cause=_difference(usual, sides[1][0]),
        severity="critical",
        culprits=culprits,
        waiting=sorted(set(in_call).difference(culprits)),
        age_ns=age_ns,
        gpu_seconds_lost=scene.attempt.size * scene.longest_quiet_ns / SECOND,
        summary=summary,
        evidence=[
            f"{name_ranks(ranks).capitalize()}: {_spell(call)}." for call, ranks in sides[:6]
        ],
        advice=(
            "It is a bug in the program or its data, not a bad node: look for a branch or a tensor "
            "shape that depends on the rank. Distrust results from this call on."
        ),
    )


def _side_that_left(
    sides: list[tuple[Signature, list[int]]], scene: Scene
) -> tuple[Signature, list[int]] | None:
    """A side that then ended cleanly was on its way out, while the other was still training."""
    left = [side for side in sides if all(scene.sight(n) is Sight.EXITED for n in side[1])]
    return left[0] if len(left) == 1 and len(sides) == 2 else None


def _spell(call: Signature) -> str:
    op, size, dtype = call
    op = op or UNKNOWN_CALL
    details = [counted(size, "byte") if size else None, dtype]
    return f"{op} ({', '.join(filter(None, details))})" if any(details) else op


def _difference(one: Signature, other: Signature) -> str:
    if one[0] != other[0]:
        return "operation"
    return "type" if None not in (one[2], other[2]) and one[2] != other[2] else "size"
