"""The native trace format: one JSON object per line. docs/trace-format.md defines it."""

import codecs
from collections.abc import Iterator, Sequence
from operator import length_hint

import msgspec
import orjson

from rankwatch.errors import InputError
from rankwatch.events import TRACE_VERSION, Begin, End, Event, Group, Meta
from rankwatch.producers.formats.base.format import Output, Reader

_DECODER: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)
_KINDS = ("meta", "group", "B", "E", "hb", "exit", "off", "cancel", "timeout", "note", "gauge")
_DIRECTIONS = ("send", "recv")


class NativeReader(Reader):
    name = "native"

    def __init__(self, out: Output, standing: Sequence[Event] = ()) -> None:
        super().__init__(out)
        self._meta = next((event for event in standing if isinstance(event, Meta)), None)
        self._inherited: list[Event] = [event for event in standing if isinstance(event, Group)]
        self._dirty = False

    @staticmethod
    def recognises(line: bytes) -> bool:
        if b'"ev"' not in line:
            return False
        record = _parse(line)
        return record.get("ev") in _KINDS and ("ts" in record or "v" in record)

    def read(self, block: bytes, line: int, count: int) -> None:
        # After a block with a bad line the next is likely to have one, and a failed try is waste.
        if not self._dirty:
            try:
                events = _DECODER.decode_lines(block)
            except _UNDECODABLE:
                events = []
            # decode_lines takes any white space as a separator, so lines may not match records.
            if len(events) == count:
                self._accept(events, line)
                return
        self._read_singly(block, line)

    def _read_singly(self, block: bytes, first: int) -> None:
        lines = block.split(b"\n")[:-1]
        unread = iter(lines)
        at = 0
        self._dirty = False
        while at < len(lines):
            events: list[Event] = []
            try:
                # The loop runs in C, and keeps what it decoded before the bad line.
                events.extend(map(_DECODER.decode, unread))
            except _UNDECODABLE:
                self._dirty = True
            self._accept(events, first + at)
            at += len(events)
            if at < len(lines):
                self._salvage(lines[at].removeprefix(codecs.BOM_UTF8), first + at)
                at += 1

    def _salvage(self, text: bytes, line: int) -> None:
        """Deals with a line that is not exactly one known record."""
        try:
            events = _DECODER.decode_lines(text)
        except _UNDECODABLE as error:
            self._refuse(_parse(text), line, error)
            return
        for event in events:
            self._accept([event], line)

    def _refuse(self, record: dict[str, object], line: int, error: Exception) -> None:
        kind = record.get("ev")
        if isinstance(kind, str) and kind not in _KINDS:
            return
        if kind == "meta":
            _check_version(record.get("v"))
            self._meta = None  # What follows is another process's.
        if record:
            self._out.skip(line, f"bad record: {error}".replace("$[0].", ""))
        else:
            self._out.skip(line, "not a complete JSON record")

    def _accept(self, events: list[Event], first: int) -> None:
        """Emits the valid ones among the records of consecutive lines."""
        unseen = iter(events)
        start = 0
        while event := _next_unusual(unseen) if self._meta else next(unseen, None):
            at = len(events) - length_hint(unseen) - 1
            self._emit(events[start:at])
            start = at + 1
            if isinstance(event, Meta):
                self._start_process(event, first + at)
            elif self._meta is None:
                self._out.skip(first + at, "no valid meta record comes before this one")
            elif isinstance(event, Begin):
                self._out.skip(first + at, _lack(event))
        self._emit(events[start:] if start else events)

    def _emit(self, events: list[Event]) -> None:
        if events and self._meta:
            if self._inherited:
                events, self._inherited = self._inherited + events, []
            self._out.emit(self._meta, events)

    def _start_process(self, meta: Meta, line: int) -> None:
        _check_version(meta.v)
        self._meta = None
        self._inherited = []
        if meta.rank is None:
            self._out.skip(line, "meta needs `rank`")
        elif meta.world is not None and meta.rank >= meta.world:
            self._out.skip(line, f"rank {meta.rank} is outside a world of {meta.world}")
        else:
            meta.source = self.name
            self._meta = meta
            self._out.emit(meta, [])


def _next_unusual(events: Iterator[Event]) -> Event | None:
    """The next Meta or incomplete Begin. It sees every event, so it makes no calls."""
    for event in events:
        if type(event) is End:
            continue
        if type(event) is Begin:
            if event.cat == "coll":
                if event.group is None or event.seq is None:
                    return event
            elif event.cat == "p2p" and (
                event.peer is None or event.seq is None or event.name not in _DIRECTIONS
            ):
                return event
        elif type(event) is Meta:
            return event
    return None


def _lack(begin: Begin) -> str:
    if begin.cat == "coll":
        return "a `coll` span needs `group` and `seq`"
    return "a `p2p` span needs `peer`, `seq`, and the name `send` or `recv`"


def _parse(text: bytes) -> dict[str, object]:
    """The JSON object on a line; empty if there is none."""
    try:
        record = orjson.loads(text.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError:
        return {}
    return record if isinstance(record, dict) else {}


def _check_version(version: object) -> None:
    if isinstance(version, int) and version > TRACE_VERSION:
        raise InputError(
            f"the trace has version {version}, and this release reads up to {TRACE_VERSION}: "
            "upgrade rankwatch"
        )
