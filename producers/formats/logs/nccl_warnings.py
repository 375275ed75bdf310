"""The WARN lines of NCCL and RCCL. They speak for a host, since they do not tell a rank."""

import re

from rankwatch.events import TRACE_VERSION, Event, Meta, Note, Timeout
from rankwatch.log_notes import TRANSFER
from rankwatch.producers.formats.base.bounded import MAX_NOTE_CHARS, keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.logs.nccl_ranks import SOURCE, gaps
from rankwatch.producers.formats.logs.prefixes import Stamps
from rankwatch.producers.formats.logs.tracebacks import shorten

_OWN_HARDWARE = re.compile(
    r"NET/IB.{0,80}async.{0,80}(?:port error|local catastrophic error|device fatal)", re.IGNORECASE
)
# Status 5 only flushes the requests of a connection that has failed or is being closed.
_TRANSFER_FAILED = re.compile(
    r"NET/IB ?: Got completion.{0,200}?with (?:error |status=)(?!5\b|IBV_WC_WR_FLUSH)"
    r"|NET/OFI.{0,200}completed with error"
)


class Warnings:
    def __init__(self, out: Output, stamps: Stamps) -> None:
        self._out = out
        self._stamps = stamps
        self._hosts: dict[str, Meta] = {}
        self._last_ns = 0

    def read(self, host: str, pid: int, text: str, time_ns: int | None) -> None:
        meta = self._hosts.get(host)
        timed = "times" not in meta.gaps if meta else time_ns is not None
        self._last_ns = time_ns or self._last_ns
        ts = self._last_ns if timed else self._stamps.next()
        if meta is None:
            meta = Meta(ts, TRACE_VERSION, proc=host, host=host, source=SOURCE, gaps=gaps(timed))
            keep(self._hosts, host, meta)
        text = text.strip()
        kind = "network" if _OWN_HARDWARE.search(text) else "error"
        events: list[Event] = [Note(ts, kind, text[:MAX_NOTE_CHARS], [f"pid {pid}"])]
        if _TRANSFER_FAILED.search(text):
            events += Note(ts, TRANSFER, shorten(text)), Timeout(ts)
        self._out.emit(meta, events)
