"""Finds PyTorch's messages about failed collectives, and the global rank that wrote each."""

import re
from typing import NamedTuple

from rankwatch.events import TRACE_VERSION, Exit, Meta, Note
from rankwatch.producers.formats.base.bounded import MAX_NOTE_CHARS, digest, keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.base.terminal import RAY_MARK, RAY_MERGED
from rankwatch.producers.formats.logs import torch_messages as messages
from rankwatch.producers.formats.logs import torchrun
from rankwatch.producers.formats.logs.prefixes import Stamps, latest_time, rank_in, time_in
from rankwatch.producers.formats.logs.torch_ranks import MAX_GROUPS, WORLD, Place, Reporter
from rankwatch.units import SECOND

SOURCE = "torch-log"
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
    return any(pattern.search(text) for pattern in _MESSAGES)


class _Author(NamedTuple):
    rank: int | None
    """Global. A line of a subgroup may tell only the index in it."""
    place: Place
    guessed: bool
    """The line names no group."""


class TorchLog:
    def __init__(self, out: Output) -> None:
        self.told = False
        self._out = out
        self._stamps = Stamps(out)
        self._summaries = torchrun.Summaries()
        self._reporters: dict[int | None, Reporter] = {}
        self._timeouts: dict[tuple[int, str], None] = {}
        self._dated_ns: int | None = None
        """The time of the last message that had one. Tracebacks and repeats have none."""
        self._timeout_ns: int | None = None
        self._waited_ns: int | None = None
        """The last wait that was stated. It stands in for ranks that state none."""

    def read(self, number: int, text: str) -> None:
        if "  : " in text and (field := torchrun.FIELD.search(text)):
            self._summary(number, field)
        elif "CollectiveFinger" in text and (marks := list(messages.FINGERPRINT.finditer(text))):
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
            if (reporter := self._reporters.get(author.rank)) and reporter.lacks_room(author.place):
                self._out.skip(number, f"a rank reports over {MAX_GROUPS} groups")

    def _timeout(self, author: _Author, prefix: str, timeout: re.Match[str]) -> None:
        key = author.place.member, f"{timeout['seq']} {timeout['op']}"
        is_repeat = "exception" in prefix or not messages.HEADER.search(prefix)
        if key in self._timeouts and (is_repeat or not timeout["ran"]):
            return
        ts = self._time(prefix)
        waited_ns = self._waited_ns = int(timeout["ran"] or timeout["limit"]) * _MILLISECOND
        if self._dated_ns is not None:
            if self._timeout_ns and ts - waited_ns > self._timeout_ns + _SHORTEST_ATTEMPT_NS:
                self._start_attempt()  # The wait began after a watchdog had ended the job.
            self._timeout_ns = ts
        reporter = self._reporter(author.rank, ts, timeout.string)
        keep(self._timeouts, key, None)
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

    def _summary(self, number: int, field: re.Match[str]) -> None:
        if (failure := self._summaries.read(field)) is None:
            if field["code"]:
                self._out.skip(number, "an entry of torchrun's summary without its rank")
            return
        ts = self._time(field.string[: field.start()], failure.date)
        reporter = self._reporters.get(failure.rank)
        if reporter and reporter.failure == failure:
            return
        reporter = self._reporter(failure.rank, ts, repr(failure), failure)
        reporter.failure = failure
        code = failure.code
        reporter.emit(Exit(ts, signal=-code) if code < 0 else Exit(ts, code=code))

    def _time(self, prefix: str, date: tuple[int, int, str] | None = None) -> int:
        """PyTorch's own dates have no year, so torchrun's is left out too: they must compare."""
        header = messages.HEADER.search(prefix)
        if header and header[3]:
            date = int(header[1]), int(header[2]), header[3]
        dated_ns = time_in(prefix, zoned_only=True)
        if dated_ns is None and date:
            dated_ns = latest_time(*date, self._out.read_ns)
        self._dated_ns = dated_ns or self._dated_ns
        return self._dated_ns or self._stamps.next()

    def _start_attempt(self) -> None:
        self._reporters.clear()
        self._timeouts.clear()

    def _reporter(
        self, rank: int | None, ts: int, identity: str, failure: torchrun.Failure | None = None
    ) -> Reporter:
        if reporter := self._reporters.get(rank):
            if reporter.failure is None:
                return reporter
            self._start_attempt()
        self.told = True
        meta = Meta(
            ts,
            TRACE_VERSION,
            rank=rank,
            proc=digest(identity),
            host=failure.host if failure else None,
            pid=failure.pid if failure else None,
            source=SOURCE,
            gaps=("history",),
            enqueues=True,
        )
        return keep(self._reporters, rank, Reporter(self._out, meta))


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
    group = tag["guid"] or f"{tag['id']} of rank {label}"
    return _Author(label, Place(f"PG {group}", member), guessed=False)
