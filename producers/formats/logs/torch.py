"""Finds PyTorch's messages about failed collectives, and the global rank that wrote each."""

import re
from typing import NamedTuple

from rankwatch.events import Note
from rankwatch.log_notes import MERGED
from rankwatch.producers.formats.base.bounded import MAX_NOTE_CHARS, keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.base.terminal import RAY_MARK, RAY_MERGED
from rankwatch.producers.formats.logs import torch_messages as messages
from rankwatch.producers.formats.logs import torchrun
from rankwatch.producers.formats.logs.prefixes import rank_in
from rankwatch.producers.formats.logs.runs import Runs
from rankwatch.producers.formats.logs.torch_ranks import MAX_GROUPS, WORLD, Place
from rankwatch.units import SECOND

_MAX_JOINS = 16
_MAX_PART_CHARS = 1000
_MILLISECOND = SECOND // 1000
_SHORTEST_ATTEMPT_NS = 10 * SECOND
_MESSAGES = (
    messages.TIMEOUT,
    messages.STATUS,
    messages.AWAITS_ID,
    messages.FINGERPRINT,
    messages.MONITOR,
    messages.DAMAGED,
    torchrun.FIELD,
)


def recognises(text: str) -> bool:
    return "GroupNCCL.cpp" in text or any(pattern.search(text) for pattern in _MESSAGES)


def _is_whole(text: str) -> bool:
    return any(p.search(text) for p in (messages.TIMEOUT, messages.STATUS, messages.MONITOR))


class _Author(NamedTuple):
    rank: int | None
    """Global. A line of a subgroup may tell only the index in it."""
    place: Place
    guessed: bool
    """The line names no group."""


class TorchLog:
    def __init__(self, out: Output, runs: Runs) -> None:
        self._out, self._runs = out, runs
        self._time, self._reporter = runs.time, runs.reporter
        self._timeouts: dict[tuple[int, int, str], None] = {}
        self._timeout_ns: int | None = None
        self._waited_ns: int | None = None
        """The last wait that was stated. It stands in for ranks that state none."""
        self._cut: tuple[int, list[str]] | None = None
        """The line of a message that a console may have wrapped, and the ways to join its parts."""

    def read(self, number: int, text: str) -> None:
        if self._cut and self._join(text):
            return
        if "GroupNCCL.cpp" in text and "[E" in text and not _is_whole(text):
            self._cut = number, [text]
        else:
            self._read(number, text)

    def finish(self) -> None:
        if self._cut:
            (number, texts), self._cut = self._cut, None
            self._read(number, texts[0])

    def _join(self, text: str) -> bool:
        """Returns whether the line completes a message. A wrap may have taken a space, or not."""
        number, texts = self._cut or (0, [])
        if "[rank" in text or ".cpp:" in text or len(texts) > _MAX_JOINS:
            self.finish()
            return False
        texts = [
            f"{start}{space}{text[:_MAX_PART_CHARS]}" for start in texts for space in ("", " ")
        ]
        whole = next(filter(_is_whole, texts), None)
        self._cut = None if whole else (number, texts)
        if whole:
            self._read(number, whole)
        return whole is not None

    def _read(self, number: int, text: str) -> None:
        if RAY_MARK in text and self._runs.has_spoken:
            self._runs.say("launcher", Note(0, MERGED, RAY_MERGED))
        if "CollectiveFinger" in text and (marks := list(messages.FINGERPRINT.finditer(text))):
            self._mismatch(marks[:2])
        elif "ncclUniqueId" in text and (awaits := messages.AWAITS_ID.search(text)):
            self._awaits_id(awaits)
        elif any(word in text for word in ("WorkNCCL", "ast enqueued", "atchdog", "Heartbeat m")):
            self._watchdog(number, text)
        elif "CollectiveFinger" in text and messages.DAMAGED.search(text):
            self._out.skip(number, "a damaged fingerprint of a collective")

    def _watchdog(self, number: int, text: str) -> None:
        found = [*messages.TIMEOUT.finditer(text), *messages.STATUS.finditer(text)]
        found = sorted(found or messages.MONITOR.finditer(text), key=lambda one: one.start())
        if not found and messages.DAMAGED.search(text):
            self._out.skip(number, "a damaged watchdog message")
        elif found and RAY_MARK in text:
            self._out.skip(number, RAY_MERGED)
            self._runs.say("launcher", Note(0, MERGED, RAY_MERGED))
        start = 0
        for message in found:  # Ranks that time out together may write into one line.
            prefix, start = text[start : message.start()], message.end()
            if (author := _author(prefix)) is None:
                if message.re is not messages.MONITOR:
                    self._out.skip(number, "a watchdog message without its rank")
                continue
            if message.re is messages.TIMEOUT:
                self._timeout(author, prefix, message)
            elif message.re is messages.STATUS:
                self._status(author, prefix, message)
            else:
                ts = self._time(prefix)
                note = Note(ts, "error", text[message.start() :][:MAX_NOTE_CHARS])
                self._reporter(author.rank, ts, text).emit(note)
            if (reporter := self._runs.reporters.get(author.rank)) and reporter.lacks_room(
                author.place
            ):
                self._out.skip(number, f"a rank reports over {MAX_GROUPS} groups")

    def _timeout(self, author: _Author, prefix: str, timeout: re.Match[str]) -> None:
        key = self._runs.number, author.place.member, f"{timeout['seq']} {timeout['op']}"
        is_repeat = "exception" in prefix or not messages.HEADER.search(prefix)
        if key in self._timeouts and (is_repeat or not timeout["ran"]):
            return
        ts = self._time(prefix)
        waited_ns = self._waited_ns = int(timeout["ran"] or timeout["limit"]) * _MILLISECOND
        if self._runs.dated_ns is not None:
            if (
                self._timeout_ns
                and self._runs.has_spoken
                and ts - waited_ns > self._timeout_ns + _SHORTEST_ATTEMPT_NS
            ):
                self._runs.start_next()  # The wait began after a watchdog had ended the job.
            self._timeout_ns = ts
        reporter = self._reporter(author.rank, ts, timeout.string)
        keep(self._timeouts, (self._runs.number, *key[1:]), None)
        if author.rank is None:
            reporter.emit(Note(ts, "error", timeout[0][:MAX_NOTE_CHARS]))
        elif timeout["op"] in messages.P2P:
            reporter.enter_p2p(ts, messages.P2P[timeout["op"]])
        else:
            seq, call = max(int(timeout["seq"]) - 1, 0), messages.timed_out_call(timeout)
            reporter.enter(ts, author.place, {seq: call})
            reporter.guess = (author.place, seq, call) if author.guessed else None
        reporter.time_out(ts, waited_ns)

    def _status(self, author: _Author, prefix: str, status: re.Match[str]) -> None:
        ts = self._time(prefix)
        reporter = self._reporter(author.rank, ts, status.string)
        if reporter.in_p2p:
            return  # Its counters may be those of sends and receives.
        enqueued = messages.count_of(status["enqueued"])
        done = messages.count_of(status["completed"])
        if status["seq"]:
            done = max(int(status["seq"]) - 1, 0)
            enqueued = max(enqueued, done + 1)
            reporter.settle(ts, author.place, done)
        if author.rank is not None and enqueued > done:
            reporter.enter_between(ts, author.place, done, enqueued - 1)
        elif author.rank is not None:
            reporter.complete(ts, author.place, done - 1)
        reporter.time_out(ts, self._waited_ns)

    def _awaits_id(self, awaits: re.Match[str]) -> None:
        text, prefix = awaits.string, awaits.string[: awaits.start()]
        member, peer, label = int(awaits[1]), int(awaits[2]), rank_in(prefix)
        ts = self._time(prefix)
        reporter = self._reporter(member if label is None else label, ts, text)
        reporter.emit(Note(ts, "error", text[awaits.start() :][:MAX_NOTE_CHARS]))
        if reporter.in_p2p:
            return
        # In a subgroup, and in the pair that a key like 2:3 names, [0] is not global rank 0.
        if label in (None, member) and ":" not in (awaits[3] or "") and member != peer:
            reporter.receive(ts, peer)
        else:
            reporter.enter_p2p(ts, "communicator set-up")
        reporter.time_out(ts, None)

    def _mismatch(self, marks: list[re.Match[str]]) -> None:
        """The check runs at one position on all ranks, even where their counters differ."""
        prefix = marks[0].string[: marks[0].start()]
        ts, label = self._time(prefix), rank_in(prefix)
        if label not in (None, int(marks[0]["member"])):
            # It names neither its subgroup nor the other rank, so there is nothing to join it to.
            text = marks[0].string[marks[0].start() :][:MAX_NOTE_CHARS]
            self._reporter(label, ts, text).emit(Note(ts, "error", text))
            return
        seqs = {int(mark["seq"] or 0) for mark in marks}
        for mark in marks:
            rank, call = int(mark["member"]), messages.fingerprinted_call(mark, len(seqs) > 1)
            reporter = self._reporter(rank, ts, repr((min(seqs), call)))
            reporter.enter(ts, Place(WORLD, rank), {min(seqs): call})


def _author(prefix: str) -> _Author | None:
    """`[rank3]:` is global, and `Rank 3` an index in the group that the tag may name."""
    tags = list(messages.TAG.finditer(prefix))
    if not tags:
        return None
    member, label = int(tags[-1]["member"]), rank_in(prefix)
    tag = next((tag for tag in reversed(tags) if tag["id"]), None)
    if tag is None:
        rank = member if label is None else label
        group = WORLD if rank == member else f"unnamed, of rank {rank}"
        return _Author(rank, Place(group, member), guessed=True)
    if tag["about"] == "default_pg" or (tag["guid"] or tag["id"]) == "0":
        return _Author(member, Place(WORLD, member), guessed=False)
    # Without a GUID the number counts per process, and other groups have the same one.
    # Only one of them, though, numbers its members as the job does.
    group = tag["guid"] or (tag["id"] if label == member else f"{tag['id']} of rank {label}")
    return _Author(label, Place(f"PG {group}", member), guessed=False)
