"""The LTTng events of aws-ofi-nccl, as babeltrace2 prints them.

They are network transfers, and name neither rank nor collective. A request's address pairs its
start with its completion, and is reused at once.
"""

import re
from dataclasses import dataclass
from datetime import date

from rankwatch.events import TRACE_VERSION, Begin, Meta
from rankwatch.pairing import SpanIds
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.telemetry.records import LineReader, name, plain, time_ns
from rankwatch.units import SECOND

_PROVIDER = "nccl_ofi_plugin:"
_EVENT = re.compile(
    rf"\[(?P<time>[^\[\]]{{1,40}})\] +(?:\(\+[\d.?]+\) +)?(?:(?P<host>[^\s:]+)\S* +)?"
    rf"{_PROVIDER}(?P<name>\w+): *(?P<fields>\{{.*\}})$",
    re.IGNORECASE,
)
_CUT_EARLY = re.compile(r"\[\d[\d:. -]*(?:\](?: \([+\d.?]*\)?)?(?: \S+)?(?: n\w*)?)?")
_DISCARDED = re.compile(r"tracer (?:may have )?discarded (?:\d{1,20} )?(?:event|packet)s?", re.I)
_FIELD = re.compile(
    r"[{,] *(vpid|pid_ns|dev|size|request) = (0x[0-9a-f]{1,16}|\d{1,20})(?= *[,}])", re.IGNORECASE
)
_TIME = re.compile(r"(?:(?:(\d{4}-\d\d-\d\d) )?(\d\d):(\d\d):)?(\d{1,20})(?:\.(\d{1,9}))?")
_OPENERS = frozenset({"send", "recv", "flush", "read", "write"})
_CLOSER = "processcompletions"
_DAY_NS = 86_400 * SECOND
_EPOCH = date(1970, 1, 1)


@dataclass(slots=True)
class _Endpoint:
    """One process that sends and receives, and its open requests."""

    meta: Meta
    requests: SpanIds[int]
    """By address."""


class LttngReader(LineReader):
    name = "ofi"

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._processes: dict[tuple[object, ...], _Endpoint] = {}
        self._now_ns = 0

    @staticmethod
    def recognises(line: bytes) -> bool:
        lower = line.lower()
        if b"nccl_ofi_plugin" in lower:
            return _EVENT.search(plain(line).strip()) is not None
        return b"discarded" in lower and _DISCARDED.search(plain(line)) is not None

    def _read_line(self, text: str) -> None:
        if event := _EVENT.search(text):
            self._read_event(event)
        elif _PROVIDER in text.lower() or _CUT_EARLY.fullmatch(text):
            raise ValueError("not a complete babeltrace2 line with a time")
        elif warning := _DISCARDED.search(text):
            self._cancel_all()
            raise ValueError(f"{warning[0]}: enlarge the channel's buffers (--subbuf-size)")

    def _read_event(self, event: re.Match[str]) -> None:
        kind = event["name"].lower()
        if kind not in _OPENERS and not kind.startswith(_CLOSER):
            return
        fields = {key.lower(): _number(value) for key, value in _FIELD.findall(event["fields"])}
        if "request" not in fields:
            raise ValueError(f"a {event['name']} event without `request`")
        ts = self._now_ns = self._time(event["time"])
        host, pid = event["host"], fields.get("vpid")
        key = host, fields.get("pid_ns"), pid
        process = self._recall(
            self._processes,
            key,
            lambda: _Endpoint(self._meta(ts, host, pid, key), SpanIds(self._skip)),
        )
        if kind in _OPENERS:
            # A retry frees its request without an event, so an open address may begin again.
            events = process.requests.begin(fields["request"], _transfer(ts, kind, fields))
        else:
            events = process.requests.end(fields["request"], ts)
        if events:
            self._out.emit(process.meta, events)

    def _meta(self, ts: int, host: str | None, pid: int | None, key: tuple[object, ...]) -> Meta:
        return Meta(
            ts,
            TRACE_VERSION,
            proc=name("/".join(map(str, (ts, *reversed(key))))),
            host=name(host) if host else None,
            pid=pid if pid is not None and pid <= 2**62 else None,
            source=self.name,
            gaps=("records",),
        )

    def _cancel_all(self) -> None:
        """Any open request may have completed among the events that were lost."""
        for process in self._processes.values():
            if events := process.requests.cancel_all(self._now_ns):
                self._out.emit(process.meta, events)

    def _time(self, text: str) -> int:
        match = _TIME.fullmatch(text)
        if not match:
            raise ValueError(f"cannot read the time {text!r}: use babeltrace2 --clock-seconds")
        day, hours, minutes, seconds, fraction = match.groups()
        if fraction is None and hours is None:
            return time_ns(int(seconds))  # --clock-cycles, and LTTng's clock counts nanoseconds.
        whole = int(hours or 0) * 3600 + int(minutes or 0) * 60 + int(seconds)
        ts = whole * SECOND + int((fraction or "").ljust(9, "0"))
        if day:
            ts += (date.fromisoformat(day) - _EPOCH).days * _DAY_NS
        elif hours:
            # Only the time of day is printed: take the day that is nearest to the last event.
            ts += max(0, (self._now_ns - ts + _DAY_NS // 2) // _DAY_NS) * _DAY_NS
        return time_ns(ts)


def _transfer(ts: int, kind: str, fields: dict[str, int]) -> Begin:
    label = f"{kind} dev {fields['dev']}" if "dev" in fields else kind
    size = min(fields["size"], 2**62) if "size" in fields else None
    return Begin(ts, 0, "net", label, bytes=size)


def _number(text: str) -> int:
    return int(text, 16 if text[1:2] in ("x", "X") else 10)
