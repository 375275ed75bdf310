"""Reads each rank's last calls and last stack from the end of its trace."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from rankwatch.text import printable

CALLS = 32
_META_BYTES = 8192
_TAIL_BYTES = (1 << 16, 1 << 21)
"""The second is tried if heartbeats fill the first."""
_SHOWN = ("cat", "name", "group", "seq", "peer", "step", "bytes", "count", "dtype")

Record = dict[str, Any]


class _Meta(msgspec.Struct):
    rank: int
    ts: int
    host: str
    proc: str | None = None
    job: str | None = None
    launch: str | None = None


@dataclass
class RankTrace:
    meta: _Meta
    written: float
    paths: list[str]
    """Its segments, newest first."""

    @property
    def title(self) -> str:
        return printable(f"Rank {self.meta.rank} on {self.meta.host}")

    def last_records(self) -> list[Record]:
        """Oldest first, and without heartbeats."""
        records: list[Record] = []
        for path in self.paths[:2]:
            for size in _TAIL_BYTES:
                tail = list(_records(path, size))
                if sum(record.get("ev") == "B" for record in tail + records) >= CALLS:
                    return tail + records
            records = tail + records
        return records


def newest_traces(paths: Iterable[str], deadline: float) -> list[RankTrace]:
    """The trace of each rank's latest process."""
    segments = defaultdict(list)
    for path in paths:
        if time.monotonic() > deadline:
            break
        with (
            contextlib.suppress(OSError, ValueError, msgspec.DecodeError),
            open(path, "rb") as file,
        ):
            meta = msgspec.json.decode(file.readline(_META_BYTES), type=_Meta)
            segments[meta.rank].append((meta.ts, os.fstat(file.fileno()).st_mtime, path, meta))
    traces = []
    for _, found in sorted(segments.items()):
        found.sort(key=lambda segment: segment[:2], reverse=True)
        _, written, _, meta = found[0]
        traces.append(RankTrace(meta, written, [s[2] for s in found if s[3] == meta]))
    return traces


def call_lines(records: list[Record]) -> list[str]:
    ends = {r.get("id"): r for r in records if r.get("ev") in ("E", "cancel")}
    lines = []
    for begin in [record for record in records if record.get("ev") == "B"][-CALLS:]:
        end = ends.get(begin.get("id"))
        state = "OPEN" if end is None else "failed" if end.get("error") else "done"
        fields = " ".join(f"{key}={begin[key]}" for key in _SHOWN if key in begin)
        lines.append(printable(f"{begin.get('ts')} {state:6} {fields}"))
    return lines


def stack_lines(records: list[Record]) -> list[str]:
    """The stacks that were written since the rank last began or ended a call."""
    notes: dict[str, Record] = {}
    for record in records:
        if record.get("ev") in ("B", "E"):
            notes.clear()
        elif record.get("ev") == "note" and record.get("kind") in ("stack", "loader"):
            notes[record["kind"]] = record
    lines = []
    for kind, note in notes.items():
        lines += ["Its loader's worker:"] if kind == "loader" else []
        lines += [printable(str(frame)) for frame in note.get("detail") or [note.get("text")]]
    return lines


def _records(path: str, size: int) -> Iterator[Record]:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - size))
        for line in file.read(size).splitlines():
            if not line.startswith(b'{"ev":"hb"'):
                with contextlib.suppress(ValueError, msgspec.DecodeError):
                    yield msgspec.json.decode(line, type=Record)
