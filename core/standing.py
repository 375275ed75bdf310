"""Where a rank stands, in a source that is asked now and then and does not show each call.

Such a source, as NCCL's RAS, describes the whole job in one answer. Its producer compares the
answers and follows the waits, because the windows of several hosts never arrive together. Each rank
gets the result in a note, and the detect stage decides when that is an incident.
"""

from typing import Literal

import msgspec

from rankwatch.events import Note

NOTE_KIND = "standing"

Fault = Literal[
    "behind",  # Others wait in a call that it has not made.
    "working",  # The same, and its stack shows work.
    "silent",  # It does not answer, or is stopped.
    "dead",  # It has not answered for a minute.
    "most_gone",  # Most ranks do not answer, as when a job is ending.
    "error",  # NCCL reports an error of its own on it.
    "errors",  # NCCL reports errors that point at no rank.
    "mismatch",  # It has launched another operation than its peers.
    "circle",  # The waits form a circle.
    "all_wait",  # Every rank that can be seen waits in a call.
]


class Standing(msgspec.Struct, omit_defaults=True):
    fault: Fault | None = None
    """Set on the ranks at fault. Where none is, it is set on one rank, without `blamed`."""
    blamed: bool = False
    call: str = ""
    """The call that the rank waits in or, with `fault`, that the job waits in."""
    waits_for: list[int] | None = None
    """The first few ranks that it waits for. None if it does not wait."""
    host: str | None = None
    """An answer may name a rank's host only once the rank stands out."""
    still_ns: int | None = None
    """For how long the fault has been seen unchanged. None if the answers carry no times."""
    answers: int = 1
    """In how many answers in a row."""
    saved: bool = False
    """The answers come from a file, so no further one may follow."""


def to_note(ts: int, standing: Standing, process: str = "", evidence: tuple[str, ...] = ()) -> Note:
    """`process` tells people which process it is, as in `process 5005, GPU 1`."""
    return Note(ts, NOTE_KIND, process, [msgspec.json.encode(standing).decode(), *evidence])


def from_note(note: Note) -> Standing | None:
    """None for any other note, and for one that this release cannot read."""
    if note.kind != NOTE_KIND or not note.detail:
        return None
    try:
        return msgspec.json.decode(note.detail[0], type=Standing)
    except msgspec.DecodeError:
        return None
