"""Where in their code the ranks are."""

from collections import defaultdict
from collections.abc import Collection

from rankwatch.events import Note
from rankwatch.incidents import Stack
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.base.ranks import Ranks

_MAX_STACKS = 32


def current_note(rank: Rank, kind: str) -> Note | None:
    """Its latest note of that kind, if it was written since the rank last moved."""
    window = rank.window
    return next((n for n in window.notes if n.kind == kind and n.ts >= window.progress_ns), None)


def line_of(rank: Rank) -> str | None:
    """The user's most telling frame. For a rank that waits for its loader, that of the worker."""
    if worker := current_note(rank, "loader"):
        return f"{worker.text}, in a loader worker"
    stack = current_note(rank, "stack")
    return stack.text if stack else None


def group_stacks(ranks: Ranks, among: Collection[int], culprits: Collection[int]) -> list[Stack]:
    """The ranks with equal stacks: the culprits first, then the rarest.

    Past the first few, the remaining ranks share one group without frames.
    """
    blamed = set(culprits)
    alike: defaultdict[tuple[bool, int], list[int]] = defaultdict(list)
    if ranks:
        slots, known = ranks.slots(among)
        slots = slots[known & (ranks.rows["stack"][slots] != 0)]
        for number, key in ranks.rows[["rank", "stack"]][slots].tolist():
            alike[number not in blamed, key].append(number)
    groups: dict[tuple[bool, tuple[str, ...]], list[int]] = {}
    for (innocent, _), numbers in alike.items():
        if frames := _frames(ranks[numbers[0]]):
            groups.setdefault((innocent, frames), []).extend(numbers)
    ordered = sorted(groups.items(), key=lambda item: (item[0][0], len(item[1]), min(item[1])))
    stacks = [Stack(sorted(numbers), list(key[1])) for key, numbers in ordered[:_MAX_STACKS]]
    if rest := [number for _, numbers in ordered[_MAX_STACKS:] for number in numbers]:
        stacks.append(Stack(sorted(rest), []))
    return stacks


def _frames(rank: Rank) -> tuple[str, ...]:
    """Innermost first. For a rank that has raised, where it did."""
    raised = (note for note in rank.window.notes if note.kind == "error" and rank.window.exit)
    stack = next(raised, None) or current_note(rank, "stack")
    notes = (current_note(rank, "loader"), stack) if stack else ()
    frames = (frame for note in notes if note for frame in note.detail or [note.text])
    return tuple(frame for frame in frames if not frame.startswith("rankwatch:0 "))
