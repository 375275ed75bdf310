"""Kernel logs, as dmesg, journalctl and syslog write them."""

import re

from rankwatch.errors import InputError
from rankwatch.events import TRACE_VERSION, Meta
from rankwatch.hardware import KERNEL_LOG
from rankwatch.producers.formats.base.bounded import digest, keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.node import stamps
from rankwatch.producers.formats.node.messages import WORDS, Messages
from rankwatch.producers.formats.telemetry.records import LineReader, plain
from rankwatch.units import SECOND

_ANCHOR = re.compile(r"(?:audit\(|setting system clock to .{19} UTC \()(\d{10})\b")
"""These give the date beside the time since boot."""
_ANCHOR_HOLDS_NS = 86_400 * SECOND
"""The two clocks drift apart."""
_HINT = re.compile(rf"kernel|audit\(|system clock to|{WORDS.pattern}")
_BYTES_HINT = re.compile(_HINT.pattern.encode())
_UNPLACED = "its time cannot be placed, so it blames nothing: save `journalctl -k -o short-iso`"


class KernelLogReader(LineReader):
    name = KERNEL_LOG
    markers = (b" kernel: ",)
    provisional = True

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._splitter = stamps.Splitter()
        self._messages: dict[str | None, Messages] = {}
        self._metas: dict[str | None, Meta] = {}
        self._anchors: dict[str | None, tuple[int, int]] = {}

    @staticmethod
    def recognises(line: bytes) -> bool:
        if not _BYTES_HINT.search(line):
            return False
        text = plain(line).strip()
        try:
            parts = stamps.split(text) or stamps.Line(text)
        except ValueError:
            return " kernel: " in text or "] NVRM: " in text
        if parts.tagged or parts.text.startswith("NVRM: "):
            return True
        anchors = parts.uptime_ns is not None and _ANCHOR.search(parts.text)
        return bool(anchors or Messages().fault_in(parts.text, 0))

    @staticmethod
    def owns(line: bytes) -> bool:
        of_a_job = any(marker in line for marker in LineReader.markers)
        return not of_a_job and stamps.is_syslog(plain(line).strip())

    def finish(self) -> None:
        if not (self._metas or self._out.skipped):
            raise InputError("a kernel log with no hardware error and no OOM kill")

    def _read_line(self, text: str) -> None:
        if not (WORDS.search(text) or _ANCHOR.search(text)):
            return
        line = self._splitter.split(text)
        ts = self._time(line)
        messages = self._recall(self._messages, line.host, Messages)
        fault = messages.fault_in(line.text, ts or 0)
        if fault is None:
            return
        if ts is None:
            if fault.effect != "none":
                raise ValueError(f"{fault.code}: {_UNPLACED}")
            return
        if line.host not in self._metas:
            proc = digest(line.host, str(self._out.path))  # Hosts may log alike.
            meta = Meta(ts, TRACE_VERSION, proc=proc, host=line.host, source=KERNEL_LOG)
            keep(self._metas, line.host, meta)
        self._out.emit(self._metas[line.host], [fault])

    def _time(self, line: stamps.Line) -> int | None:
        """Without a year and a time of reading, the replay adds the year of its traces."""
        if line.ts is not None:
            return stamps.with_year(line.ts, self._out.read_ns) if self._out.read_ns else line.ts
        if line.uptime_ns is None:
            return None
        if anchor := _ANCHOR.search(line.text):
            keep(self._anchors, line.host, (line.uptime_ns, int(anchor[1]) * SECOND))
        if known := self._anchors.get(line.host):
            if 0 <= (since_ns := line.uptime_ns - known[0]) <= _ANCHOR_HOLDS_NS:
                return known[1] + since_ns
            del self._anchors[line.host]  # Too old, or of an earlier boot.
        return None
