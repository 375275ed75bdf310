"""rocprofv3's CSV output. The files of one process lie side by side, and are read together."""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rankwatch.errors import InputError
from rankwatch.producers.formats.base.format import Output, Reader
from rankwatch.producers.formats.base.gunzip import GZIP_MAGIC, Gunzip
from rankwatch.producers.formats.base.lines import Block, Lines, Transcoder
from rankwatch.producers.formats.base.terminal import COLOUR
from rankwatch.producers.formats.profiles.rocprofv3 import SOURCE, Record, Run, emit, matters
from rankwatch.producers.formats.profiles.spans import rank_in

_TIMES = ("start_timestamp", "end_timestamp")
_API_COLUMNS = ("domain", "function", "process_id", *_TIMES)
_KERNEL_COLUMNS = ("kernel_name", "agent_id", "correlation_id", *_TIMES)
_DELIMITERS = ",;\t|"
# Spreadsheets group digits and add zero decimals. An exponent has lost digits, and is refused.
_INTEGER = re.compile(r"(\d{1,3}(?:[,.' \xa0\u202f]\d{3})+|\d+)(?:[.,]0{1,2})?", re.ASCII)
_KINDS = ("rccl_api", "regions", "kernel", "hip_api")
"""The first of these that a process has written speaks for the others."""
_NAME = re.compile(rf"(.*?)({'|'.join(_KINDS)})_trace\.csv(?:\.gz)?")
_PID = re.compile(r"(\d{1,9})_")
_PIECE_BYTES = 128 << 10


class _Layout(NamedTuple):
    delimiter: str
    names: list[str]
    least: int
    """How many fields a row needs."""


class RocprofCsvReader(Reader):
    name = SOURCE
    whole = True  # Rows come in order of completion, children before their parent.
    preamble = True
    markers = ()

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._runs = _Runs()
        self._table = _Table(self._runs, out)

    @staticmethod
    def recognises(line: bytes) -> bool:
        return b"timestamp" in line.lower() and _header(line.decode(errors="replace")) is not None

    def read(self, block: bytes, line: int, count: int) -> None:
        self._table.read(block, line)

    def companions(self) -> list[Path]:
        return [path for path in _family(self._out.path) if path != self._out.path]

    def finish(self) -> None:
        path = self._out.path
        family = _family(path)
        if family and family[0] != path:
            raise InputError(f"part of a rocprofv3 trace that is read through {family[0].name}")
        for companion in family[1:]:
            self._read_companion(companion)
        runs = self._runs.take()
        named = _PID.match(path.name)
        for run in runs:
            if named and run.pid in (None, int(named[1])):
                run.pid, run.host = int(named[1]), _host_in(path)
        emit(runs, self._out)

    def _read_companion(self, path: Path) -> None:
        out = Output(path)
        table = _Table(self._runs, out)
        try:
            for text, line, _ in _blocks(path):
                if text is None:
                    out.skip(line, "the line is too long")
                else:
                    table.read(text, line)
            if table.layout is None:
                out.skip(1, "not a rocprofv3 trace: it has no header")
        except (OSError, InputError) as error:
            out.skip(1, f"read only in part: {error}")
        self._out.adopt(out)


class _Runs:
    """Sorts rows to their processes. Only converted files have a Guid, and kernel rows no pid."""

    def __init__(self) -> None:
        self._runs: dict[object, Run] = {}
        self._by_thread: dict[int | None, Run] = {}

    def find(self, guid: str, pid: int | None, thread: int | None) -> Run:
        if not guid and pid is None and self._runs:
            if len(self._runs) == 1:
                return next(iter(self._runs.values()))
            if thread in self._by_thread:
                return self._by_thread[thread]
        key = guid or pid
        run = self._runs.get(key) or self._runs.setdefault(key, Run())
        if pid is not None:
            run.pid = pid
            self._by_thread[thread] = run
        return run

    def take(self) -> list[Run]:
        runs, self._runs, self._by_thread = list(self._runs.values()), {}, {}
        return runs


class _Table:
    """Reads the rows of one file."""

    def __init__(self, runs: _Runs, out: Output) -> None:
        self.layout: _Layout | None = None
        self._runs = runs
        self._out = out

    def read(self, block: bytes, line: int) -> None:
        # Line by line: rocprofv3 does not escape quotes, and one must not swallow the next rows.
        for number, text in enumerate(block.decode(errors="replace").split("\n"), line):
            if "timestamp" in text.lower() and (layout := _header(text)):
                self.layout = layout
            elif self.layout and text.strip(_DELIMITERS + ' "'):
                try:
                    self._read_row(text, self.layout)
                except (ValueError, csv.Error) as error:
                    self._out.skip(number, str(error))

    def _read_row(self, text: str, layout: _Layout) -> None:
        cells = _cells(text, layout.delimiter)
        row = dict(zip(layout.names, cells, strict=False))
        domain = "KERNEL" if "kernel_name" in layout.names else row.get("domain", "").upper()
        if domain.startswith("MARKER"):
            return  # Its message may hold anything.
        if len(cells) < layout.least or any(cells[len(layout.names) :]):
            raise ValueError(f"the row has {len(cells)} fields, and the header {len(layout.names)}")
        name = row["kernel_name" if domain == "KERNEL" else "function"]
        if not domain or not name:
            raise ValueError("the row lacks its Domain or its name")
        if not matters(domain, name):
            return
        pid, thread, correlation = (
            _integer(row[column], column.title()) if row.get(column) else None
            for column in ("process_id", "thread_id", "correlation_id")
        )
        start, end = (_integer(row[column], column.title()) for column in _TIMES)
        stream = (row["agent_id"], row.get("stream_id")) if domain == "KERNEL" else None
        record = Record(start, end, name, thread, correlation, stream)
        self._runs.find(row.get("guid", ""), pid, thread).add(domain, record)


def _cells(text: str, delimiter: str) -> list[str]:
    plain = COLOUR.sub("", text).lstrip("\ufeff")
    row = next(csv.reader([plain], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _header(text: str) -> _Layout | None:
    for delimiter in _DELIMITERS:
        try:
            names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(text, delimiter)]
        except csv.Error:
            continue
        for columns in (_API_COLUMNS, _KERNEL_COLUMNS):
            missing = [column for column in columns if column not in names]
            if len(missing) == 1:
                raise InputError(f"a rocprofv3 trace without the column {missing[0].title()}")
            if not missing:
                return _Layout(delimiter, names, max(map(names.index, columns)) + 1)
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


def _host_in(path: Path) -> str | None:
    """The host, where the path has rocprofv3's default form `HOST/PID_KIND.csv`."""
    folder = path.parent.name
    named = folder.strip(".") and folder.isprintable() and rank_in(Path(folder)) is None
    return folder if named else None


def _family(path: Path) -> list[Path]:
    """The files of the process that wrote `path`, in the order of _KINDS."""
    match = _NAME.fullmatch(path.name)
    if match is None:
        return []
    family = []
    for kind in _KINDS:
        forms = (path.with_name(f"{match[1]}{kind}_trace.csv{end}") for end in ("", ".gz"))
        if found := path if kind == match[2] else next(filter(os.path.isfile, forms), None):
            family.append(found)
    return family


def _blocks(path: Path) -> Iterator[Block]:
    lines = Lines()
    transcoder = None
    with path.open("rb") as file:
        gunzip = Gunzip() if file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC) else None
        while data := file.read(_PIECE_BYTES):
            for unpacked in gunzip.feed(data) if gunzip else (data,):
                for at in range(0, len(unpacked), _PIECE_BYTES):
                    transcoder = transcoder or Transcoder(unpacked)
                    yield from lines.feed(transcoder.feed(unpacked[at : at + _PIECE_BYTES]))
    yield from lines.flush()
    if gunzip and gunzip.problem:
        raise InputError(gunzip.problem)
