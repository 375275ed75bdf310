"""rocprofv3's RCCL API trace as CSV.

A row is one finished API call. It names no communicator, peer or sequence number, so it becomes a
span that is only timed.
"""

import csv
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rankwatch.errors import InputError
from rankwatch.events import TRACE_VERSION, Begin, End, Event, Meta
from rankwatch.limits import MAX_NAME_CHARS, MAX_WORLD
from rankwatch.producers.formats.base import Output, Reader

_COLUMNS = ("domain", "function", "process_id", "start_timestamp", "end_timestamp")
_DELIMITERS = ",;\t|"
# Spreadsheets group digits and add zero decimals. An exponent has lost digits, and is refused.
_INTEGER = re.compile(r"(\d{1,3}(?:[,.' \xa0\u202f]\d{3})+|\d+)(?:[.,]0{1,2})?", re.ASCII)
_RANK = re.compile(r"(?<![a-z])(?<!local.)(?<!node.)rank[-_=.]?(\d{1,7})(?!\d)", re.IGNORECASE)


class _Call(NamedTuple):
    start: int
    end: int
    name: str


class _Layout(NamedTuple):
    delimiter: str
    columns: list[int]
    """The position of each of _COLUMNS."""
    width: int


class RocprofCsvReader(Reader):
    name = "rocprofv3"
    whole = True  # Rows come in order of completion, children before their parent.
    preamble = True

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._layout: _Layout | None = None
        self._calls: defaultdict[int, list[_Call]] = defaultdict(list)

    @staticmethod
    def recognises(line: bytes) -> bool:
        return b"timestamp" in line.lower() and _header(line.decode(errors="replace")) is not None

    def read(self, block: bytes, line: int, count: int) -> None:
        # Line by line: rocprofv3 does not escape quotes, and one must not swallow the next rows.
        for number, text in enumerate(block.decode(errors="replace").split("\n"), line):
            if "timestamp" in text.lower() and (layout := _header(text)):
                self._layout = layout
            elif self._layout and text.strip(_DELIMITERS + ' "'):
                try:
                    self._read_row(text, self._layout)
                except (ValueError, csv.Error) as error:
                    self._out.skip(number, str(error))

    def _read_row(self, text: str, layout: _Layout) -> None:
        cells = _cells(text, layout.delimiter)
        if len(cells) <= max(layout.columns) or any(cells[layout.width :]):
            raise ValueError(f"the row has {len(cells)} fields, and the header {layout.width}")
        domain, name, pid, start, end = (cells[column] for column in layout.columns)
        if domain and not domain.upper().startswith("RCCL_API"):
            return
        if not domain or not 0 < len(name) <= MAX_NAME_CHARS:
            raise ValueError(f"a row needs a Domain, and a Function of 1 to {MAX_NAME_CHARS} chars")
        call = _Call(
            _integer(start, "Start_Timestamp"), _integer(end, "End_Timestamp"), sys.intern(name)
        )
        if call.end < call.start:
            raise ValueError("End_Timestamp is before Start_Timestamp")
        process = _integer(pid, "Process_Id")
        self._calls[process].append(call)

    def finish(self) -> None:
        if not self._calls and not self._out.skipped:
            raise InputError("a rocprofv3 trace without RCCL calls: record with --rccl-trace")
        path = self._out.path
        rank = _rank_in(path) if len(self._calls) == 1 else None
        for pid, calls in sorted(self._calls.items(), key=lambda item: min(item[1])):
            events = _spans(calls)
            meta = Meta(
                events[0].ts,
                TRACE_VERSION,
                rank=rank,
                host=_host_in(path, pid),
                pid=pid,
                source=self.name,
            )
            self._out.emit(meta, events)
        self._calls.clear()


def _cells(text: str, delimiter: str) -> list[str]:
    row = next(csv.reader([text.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _header(text: str) -> _Layout | None:
    for delimiter in _DELIMITERS:
        try:
            names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(text, delimiter)]
        except csv.Error:
            continue
        missing = [column for column in _COLUMNS if column not in names]
        if len(missing) == 1:
            raise InputError(f"a rocprofv3 trace without the column {missing[0].title()}")
        if not missing:
            return _Layout(delimiter, [names.index(column) for column in _COLUMNS], len(names))
    return None


def _integer(text: str, column: str) -> int:
    if len(text) < 19 and text.isdecimal():
        return int(text)
    match = _INTEGER.fullmatch(text) if len(text) < 32 else None
    if match and (value := int(re.sub(r"\D", "", match[1]))) <= 2**62:
        return value
    raise ValueError(
        f"{column} {text[:32]!r} is not a whole number: use the file as it was written"
    )


def _spans(calls: list[_Call]) -> list[Event]:
    """Begins and ends in time order, with ids that increase."""
    calls.sort(key=lambda call: (call.start, -call.end))
    events: list[Event] = []
    for number, call in enumerate(calls):
        events += Begin(call.start, number, "call", call.name), End(call.end, number)
    events.sort(key=lambda event: event.ts)  # Stable, so an end never passes its begin.
    return events


def _rank_in(path: Path) -> int | None:
    """The rank in a name such as `rank3/node-1/41_rccl_api_trace.csv`."""
    for part in reversed(path.parts[-3:]):
        if (match := _RANK.search(part)) and int(match[1]) < MAX_WORLD:
            return int(match[1])
    return None


def _host_in(path: Path, pid: int) -> str | None:
    """The host, where the path has rocprofv3's default form `HOST/PID_KIND.csv`."""
    folder = path.parent.name
    if path.name.startswith(f"{pid}_") and folder.strip(".") and not _RANK.search(folder):
        return folder if folder.isprintable() else None
    return None
