"""Finds the errors in a log: Python's tracebacks, and the last words of native code."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.known_errors import Role, recognise
from rankwatch.limits import MAX_WORLD
from rankwatch.producers.formats.base.bounded import keep

_READ_CHARS = 4000
_SHOWN_CHARS = 280
_CONTINUATION_LINES = 6
_RANK = re.compile(r"\[rank(\d{1,7})\]: ?")
_LABEL = re.compile(
    r" {0,6}(?P<task>\d{1,7}): |\[\d{1,7},(?P<mpi>\d{1,7})\]<std(?:out|err)>:"
    r"|\[(?!rank)[a-z_]{1,20}\d{1,4}\]:|\(\w{1,100} pid=\d{1,10}[^)]{0,60}\) "
)
_WARNING = re.compile(r"\[?[VIW]\d{4} \d\d:\d\d:\d\d\.|\[[IW] \w{1,60}\.cpp:")
"""PyTorch's logger, at a level below that of errors. It quotes exceptions that it has caught."""
_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9})(?:, in (\S{1,200}))?')
_LIBRARY = re.compile(r"-packages/|/lib/python\d|^<|inductor_|/bin/\w{1,40}$")
_EXCEPTION = re.compile(
    r"(?<![\w.])(?:\w{1,60}\.){0,8}(?:[A-Z_]\w{0,80})?(?:Error|Exception|Interrupt)"
    r"(?:\(\w{1,80}\))?(?:: |:?$)"
)
_ANY_EXCEPTION = re.compile(r"(?:[a-z_]\w{0,60}\.){1,8}[A-Z]\w{0,80}(?:: |$)|StopIteration$")
_OWN_EXCEPTION = re.compile(r"[A-Z]\w{0,80}(?:: |$)")
"""A class of the main script is printed without its module, and looks like any other word."""
_OF_A_LAUNCHER = re.compile(
    r"ChildFailedError|Process(?:Raised|Exited)Exception|SignalException|^Exception: ?$"
    r"|Exception: process \d|--local_rank|RayTaskError"
)
_LAST_WORDS = re.compile(
    r"(?:terminated with exception: |what\(\): {1,2})(?=\S)"
    r"|(?=Memory access fault by GPU|HW Exception by GPU|Fatal Python error: (?!Aborted)"
    r"|Task /job:\w{1,40}/replica:0/task:\d{1,7} heartbeat timeout"
    r"|The following tasks are unhealthy|Ranks? \d[\d, ]{0,1500} failed to pass monitoredB"
    r"|Rank \d{1,7} successfully reached monitoredB|Unexpected bus error encountered in worker)"
)
_CHAINS = ("The above exception was the direct", "During handling of the above", "Original Trace")
_SOURCE_FILE = re.compile(r"\[[^\s\]]{0,300}\.(?:cc|cpp|h):\d{1,6}\] ")
_IN_THE_DEFAULT_GROUP = re.compile(r"\[(?:PG (?:ID )?0 [^\]]{0,40})?Rank (\d{1,6})\]")
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")


def recognises(text: str) -> bool:
    text = text[:_READ_CHARS]
    if "Traceback (most recent call last)" in text or _LAST_WORDS.search(text):
        return True
    if frame := _FRAME.search(text):
        return "/torch/" in frame[1] or "[rank" in text
    return bool(_EXCEPTION.search(text) and ("[rank" in text or recognise(text)))


class Error(NamedTuple):
    text: str
    line: int
    rank: int | None
    """Global, from PyTorch's own prefix."""
    task: int | None
    """The launcher's number for the process, which may be a whole node's."""
    frame: str
    fatal: bool
    """False where the program may have caught and printed it."""
    revises: "Error | None"
    """The error of the same traceback that this one follows from, or completes."""
    first_only: bool = False
    """mp.spawn has printed it, and would have kept quiet about the same error on other ranks."""


@dataclass(slots=True)
class _Writer:
    """What has been read of one process's traceback."""

    is_open: bool = False
    frame: str = ""
    frame_is_users: bool = False
    ignored: bool = False
    in_thread: bool = False
    chained: bool = False
    spawned: int | None = None
    last: Error | None = None
    message: str = ""
    lines_to_join: int = 0


class Tracebacks:
    def __init__(self) -> None:
        self.highest_rank = -1
        self.tasks_are_ranks = False
        """A line has had the same number, above 0, from the launcher and from PyTorch."""
        self.highest_task = -1
        self._writers: dict[object, _Writer] = {}

    def start_next_run(self) -> None:
        self.highest_rank = self.highest_task = -1
        for writer in self._writers.values():
            writer.spawned = None

    def read(self, number: int, text: str) -> Error | None:
        text = text[:_READ_CHARS]
        label, rank, task = _LABEL.match(text), None, None
        if label:
            text, digits = text[label.end() :], label["task"] or label["mpi"]
            task = int(digits) if digits and int(digits) < MAX_WORLD else None
            self.highest_task = max(self.highest_task, task or 0)
        if "[rank" in text and (marks := list(_RANK.finditer(text))):
            # Where ranks have written into one line, the text belongs to the last of them.
            text, rank = text[marks[-1].end() :], int(marks[-1][1])
            if rank >= MAX_WORLD:
                return None
            self.highest_rank = max(self.highest_rank, rank)
            self.tasks_are_ranks |= rank == task != 0
        if _WARNING.match(text) and not _LAST_WORDS.search(text):
            return None
        key = (label and label[0]) if rank is None else rank
        writer = self._writers.get(key) or keep(self._writers, key, _Writer())
        if self._follow(writer, text):
            return None
        return self._error(writer, number, text, rank, task)

    @staticmethod
    def _follow(writer: _Writer, text: str) -> bool:
        """Takes in a line of a traceback's body. Returns whether it was one."""
        if "Exception ignored" in text or "--- Logging error ---" in text:
            writer.ignored = True
        elif "Exception in thread" in text:
            writer.in_thread = True
        elif any(words in text for words in _CHAINS):
            writer.chained = writer.is_open = True
        elif "Traceback (most recent call last)" in text:
            writer.is_open, writer.frame_is_users = True, False
        elif "-- Process" in text and (spawned := _SPAWNED.search(text)):
            writer.spawned = int(spawned[1])
        elif 'File "' in text and (frame := _FRAME.search(text)) and not _EXCEPTION.match(text):
            writer.is_open, is_users = True, not _LIBRARY.search(frame[1])
            if is_users or not writer.frame_is_users:
                where = f"{frame[1]}:{frame[2]}"
                writer.frame = f"{where} in {frame[3]}" if frame[3] else where
                writer.frame_is_users = is_users
        else:
            return False
        writer.lines_to_join = 0
        return True

    def _error(
        self, writer: _Writer, number: int, text: str, rank: int | None, task: int | None
    ) -> Error | None:
        if not _EXCEPTION.match(text) and (words := _LAST_WORDS.search(text)):
            writer.message, frame, fatal, revises = text[words.end() :], "", True, None
            if rank is None and (tag := _IN_THE_DEFAULT_GROUP.search(text, 0, words.start())):
                rank = int(tag[1])
        elif found := _exception(text, writer.is_open, rank is not None):
            frame = writer.frame if writer.is_open else ""
            revises, ignored = writer.last if writer.chained else None, writer.ignored
            known = recognise(text)
            # An exception that nothing has caught comes right after PyTorch's prefix.
            fatal = (rank is not None and found.start() == 0) or writer.spawned is not None
            fatal |= known is not None and known.field("ranks") is not None
            fatal |= writer.in_thread and known is not None and known.error.role is Role.CAUSE
            was_open = writer.is_open
            writer.is_open = writer.chained = writer.ignored = writer.in_thread = False
            writer.lines_to_join = 0
            if ignored or _OF_A_LAUNCHER.search(text[found.start() :]):
                return None
            if not (was_open or known or found.start() == 0):
                return None
            writer.message = text[found.start() :]
        else:
            return self._continue(writer, text)
        first_only = rank is None and writer.spawned is not None
        rank = writer.spawned if rank is None else rank
        message = shorten(writer.message)
        writer.last = Error(message, number, rank, task, frame, fatal, revises, first_only)
        writer.lines_to_join = _CONTINUATION_LINES
        return writer.last

    @staticmethod
    def _continue(writer: _Writer, text: str) -> Error | None:
        """A message may go on in the next lines, by itself or because a console wrapped it."""
        last = writer.last
        if not writer.lines_to_join or last is None or not text.strip():
            return None
        writer.lines_to_join -= 1
        before, joined = recognise(writer.message), f"{writer.message.rstrip()} {text.strip()}"
        after = recognise(joined)
        is_empty = writer.message.rstrip().endswith(":")
        writer.message = joined[:_READ_CHARS]
        if not is_empty and (after is None or (before and before.match[0] == after.match[0])):
            return None
        if after and not before and not is_empty and after.error.role is not Role.CAUSE:
            return None  # More likely the next process's line than the rest of this one.
        writer.last = last._replace(text=shorten(joined), revises=last)
        return writer.last


def _exception(text: str, in_traceback: bool, has_rank: bool) -> re.Match[str] | None:
    if text.startswith("  "):
        return None  # A line of source code.
    found = _EXCEPTION.search(text) if "Error" in text or in_traceback else None
    if found and found.start() and found[0].startswith(("Error", "Exception")):
        found = None  # A word in a sentence.
    if found or not in_traceback:
        return found
    return _ANY_EXCEPTION.match(text) or (_OWN_EXCEPTION.match(text) if has_rank else None)


def shorten(message: str) -> str:
    """A message that fits a note, and still holds the words by which it is known."""
    message = _SOURCE_FILE.sub("", message).strip()
    if len(message) <= _SHOWN_CHARS:
        return message
    known = recognise(message)
    if known and known.match.end() > _SHOWN_CHARS:
        start, end = known.match.span()
        if end - start > _SHOWN_CHARS - 60:
            return f"{message[start : start + 160]} … {message[end - 110 : end]}"
        return f"{message[:50]} … {message[start:]}"[:_SHOWN_CHARS]
    return f"{message[:_SHOWN_CHARS]}…"
