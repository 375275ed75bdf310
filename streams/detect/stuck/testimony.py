"""What a job's log says about how each process ended. The rules of a post-mortem read this."""

import re
from dataclasses import dataclass, field

from rankwatch import log_notes
from rankwatch.events import Note
from rankwatch.known_errors import Recognised, Role, recognise
from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.base.rank import Rank

_VARIABLE = re.compile(r"0x[0-9a-f]+|\d+(?:\.\d+)?")
_COMPARED_CHARS = 100


@dataclass(slots=True)
class Failure:
    """One error, with all the processes that reported it."""

    text: str
    known: Recognised | None
    frame: str = ""
    place: str = ""
    """The file and line of the log."""
    hides_others: bool = False
    """Its launcher prints the first error only."""
    ranks: list[int] = field(default_factory=list)
    unranked: int = 0
    hosts: set[str] = field(default_factory=set)

    @property
    def role(self) -> Role:
        return self.known.error.role if self.known else Role.CAUSE

    @property
    def may_be_an_echo(self) -> bool:
        return self.known is not None and self.known.error.may_be_an_echo


class Testimony:
    def __init__(self, view: View) -> None:
        self.view, self.ranks = view, view.attempt.ranks
        processes = list(view.attempt.processes())
        self.failures = _fold(processes)
        """In the order of the log."""
        self.timed_out = any(rank.window.timeout for rank in processes)
        """NCCL's watchdog has fired."""
        self.size = max(view.attempt.world or 0, max(self.ranks, default=-1) + 1)
        self.stop = stop_reason(view)
        self.died = [
            rank
            for rank in processes
            if rank.failed and not rank.window.timeout and not rank.note(log_notes.RAISED)
        ]
        """The processes that failed without a word."""
        if any(rank.failed for rank in self.ranks.values()):
            # A launcher's report without a rank repeats one that has it.
            self.died = [rank for rank in self.died if rank.window.meta.rank is not None]

    def having(self, *roles: Role) -> list[Failure]:
        return [failure for failure in self.failures if failure.role in roles]

    def is_most(self, count: int) -> bool:
        return count > 1 and 2 * count > self.size


def is_a_log(view: View) -> bool:
    first = next(view.attempt.processes(), None)
    return first is not None and first.window.meta.source == log_notes.LOG_SOURCE


def stop_reason(view: View) -> str | None:
    """Why the job was stopped from outside, if its log says that it was."""
    reasons = (rank.note(log_notes.STOP) for rank in view.attempt.unranked.values())
    return next(filter(None, reasons), None)


def ranks_are_hidden(view: View) -> bool:
    return any(rank.note(log_notes.MERGED) for rank in view.attempt.unranked.values())


def note_of(rank: Rank, kind: str) -> Note | None:
    return next((note for note in rank.window.notes if note.kind == kind), None)


def number_in(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 19 else 0


def _fold(processes: list[Rank]) -> list[Failure]:
    """Errors are equal if they are the same known one, or differ only in their numbers."""
    said = []
    for rank in processes:
        if note := note_of(rank, log_notes.RAISED):
            detail = [*note.detail, "", "", "", ""][:4]
            said.append((number_in(detail[1].rpartition(":")[2]), note.text, detail, rank))
    failures: dict[str, Failure] = {}
    for _, text, (frame, place, count, first_only), rank in sorted(said, key=lambda one: one[:2]):
        known = recognise(text)
        key = known.error.meaning if known else _VARIABLE.sub("", text)[:_COMPARED_CHARS]
        failure = failures.setdefault(key, Failure(text, known, frame, place, bool(first_only)))
        if rank.window.meta.rank is None:
            failure.unranked += number_in(count) or 1
        else:
            failure.ranks.append(rank.window.meta.rank)
        if host := rank.note(log_notes.HOST):
            if known and not failure.hosts and rank.window.meta.rank is None:
                failure.text, failure.known, failure.place = text, known, place
            failure.hosts.add(host)
    return list(failures.values())
