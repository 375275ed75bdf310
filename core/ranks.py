"""Sets of ranks, as ranges and as text."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

RankItem = int | tuple[int, int, int]
"""A rank, or a `(start, stop, step)` range of ranks."""

_FEW_RANKS = 4096


def expand(items: Iterable[RankItem]) -> list[int]:
    """The distinct ranks of `items`, in order."""
    ranks: set[int] = set()
    for item in items:
        if isinstance(item, int):
            ranks.add(item)
        else:
            ranks.update(range(*item))
    return sorted(ranks)


def count(items: Iterable[RankItem]) -> int:
    """How many ranks `items` lists, repeats included, without expanding it."""
    return sum(1 if isinstance(item, int) else len(range(*item)) for item in items)


def compress(ranks: Sequence[int]) -> list[RankItem]:
    """Sorted, distinct ranks as ranges. Equal sets give equal results."""
    items: list[RankItem] = []
    first = 0
    while first < len(ranks):
        last = min(first + 1, len(ranks) - 1)
        step = ranks[last] - ranks[first]
        while last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == step:
            last += 1
        if last - first >= 2:
            items.append((ranks[first], ranks[last] + 1, step))
            first = last + 1
        else:
            items.append(ranks[first])
            first += 1
    return items


def canonical(items: Sequence[RankItem]) -> list[RankItem]:
    """`compress(expand(items))`, at a cost that grows with the items and not with the ranks.

    Large ranges that interleave could take an item for every few ranks, and stay as they are.
    """
    if count(items) <= _FEW_RANKS + 4 * len(items):
        return compress(expand(items))
    ranges = [range(item, item + 1) if isinstance(item, int) else range(*item) for item in items]
    ranges = sorted(filter(None, ranges), key=lambda ranks: ranks.start)
    if any(before[-1] >= after.start for before, after in pairwise(ranges)):
        return list(items)
    runs = [ranges[0][:1]]
    for ranks in [ranges[0][1:], *ranges[1:]]:
        for rank in ranks[:3]:
            _append(runs, rank)
        if len(ranks) > 3:  # Three ranks have given the last run this range's step.
            runs[-1] = range(runs[-1].start, ranks[-1] + 1, ranks.step)
    return [
        item
        for run in runs
        for item in ([(run.start, run.stop, run.step)] if len(run) > 2 else run)
    ]


def _append(runs: list[range], rank: int) -> None:
    run = runs[-1]
    if len(run) == 1 or rank - run[-1] == run.step:
        runs[-1] = range(run.start, rank + 1, rank - run[-1])
    elif len(run) == 2:
        runs[-1:] = run[:1], range(run[1], rank + 1, rank - run[1])
    else:
        runs.append(range(rank, rank + 1))


def format_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """`0-2, 4, 6-7`, cut after `most` ranges."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs[:most])
    hidden = sum(high - low + 1 for low, high in runs[most:])
    return f"{text} and {hidden:,} more" if hidden else text


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2, 4`."""
    distinct = set(ranks)
    return f"rank{'' if len(distinct) == 1 else 's'} {format_ranks(distinct)}"
