"""The node facts of a replay. They are played beside the traces, and never lengthen it."""

import re
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import time_ns

from msgspec.structs import replace

from rankwatch.batches import Batch, Chunk
from rankwatch.events import Fault, Gauge, Meta
from rankwatch.hardware import NO_JOB, NODE_SOURCES, host_key, uuid_key
from rankwatch.producers.formats.node.stamps import with_year
from rankwatch.producers.replay.clocks import Sample
from rankwatch.producers.replay.files import Reading, TraceFile
from rankwatch.text import printable
from rankwatch.units import DATES_FROM_NS, SECOND, counted

_BEFORE_NS, _AFTER_NS = 600 * SECOND, 300 * SECOND
_MOST_FACTS = 2_000_000
_READ_BYTES = 128 << 10
_MOST_NAMED = 8

_Fact = tuple[int, Meta, Fault | Gauge]


def holds_node_facts(file: TraceFile) -> bool:
    return any(sample.meta.source in NODE_SOURCES for sample in file.samples)


class NodeFacts:
    """`samples` are the traced processes, and `offsets` how far each host's clock is ahead."""

    def __init__(
        self,
        files: Sequence[TraceFile],
        samples: Sequence[Sample],
        offsets: Mapping[str, int],
        note: Callable[[Path, str], None],
    ) -> None:
        self._found: Counter[str] = Counter()
        self._facts: list[_Fact] = []
        self._note = note
        dates = [sample.start_ns for sample in samples if sample.start_ns > DATES_FROM_NS]
        self._start_ns = min(dates, default=None)
        self._offsets: dict[str, int] = {}
        self._hosts: dict[str, str] = {}
        """By a short name, or by the UUID of one of its GPUs."""
        for meta in (sample.meta for sample in samples):
            if host := meta.host or meta.node:
                self._hosts[uuid_key(meta.gpu_uuid) or host_key(host)] = meta.node or host
                for key in map(host_key, filter(None, (meta.host, meta.node))):
                    self._hosts[key], self._offsets[key] = meta.node or host, offsets.get(host, 0)
        self._machines = set(self._hosts.values())
        for file in files:
            self._read(file)
        self._facts.sort(key=lambda fact: fact[0])
        self.rewind()

    def rewind(self) -> None:
        self._waiting = deque(self._facts)

    @property
    def due_ns(self) -> int | None:
        return self._waiting[0][0] if self._waiting else None

    def take(self, end_ns: int) -> list[Batch]:
        chunks: dict[tuple[str, str], Chunk] = {}
        while self._waiting and self._waiting[0][0] <= end_ns:
            due_ns, meta, fact = self._waiting.popleft()
            if due_ns >= end_ns - _BEFORE_NS:
                key = meta.process, meta.host or ""
                chunks.setdefault(key, Chunk(meta, NO_JOB, 0)).events.append(fact)
        return [Batch(NO_JOB, host, [chunk]) for (_, host), chunk in chunks.items()]

    def take_late(self, end_ns: int) -> list[Batch]:
        """A cause may be read off a counter well after the job's last record."""
        return self.take(end_ns + _AFTER_NS)

    def describe(self) -> str:
        named = [
            f"{text}{f' ({count:,} times)' if count > 1 else ''}"
            for text, count in list(self._found.items())[:_MOST_NAMED]
        ]
        if more := len(self._found) - len(named):
            named.append(f"and {more:,} more")
        return printable("; ".join(named)) or "no fault"

    def _read(self, file: TraceFile) -> None:
        reading, named = Reading(file.path, file.size), self._host_in(file.path)
        near_ns, left_out = self._start_ns or time_ns(), Counter[str]()
        for meta, events in reading.segments(_READ_BYTES):
            for event in events if meta.source in NODE_SOURCES else ():
                if not isinstance(event, Fault | Gauge):
                    continue
                event.ts = with_year(event.ts, near_ns)
                gpu = event.gpu_uuid if isinstance(event, Fault) else event.device
                host = meta.host or self._hosts.get(uuid_key(gpu) or "") or named
                if isinstance(event, Fault) and event.code != "xid-45":
                    self._found[_in_words(event, host)] += 1
                if self._start_ns is None or 0 < event.ts < self._start_ns - 2 * _BEFORE_NS:
                    continue
                if not event.ts:
                    left_out["they have no times"] += isinstance(event, Fault)
                elif host is None:
                    left_out["they name no host, so put the host's name in the file's"] += 1
                elif len(self._facts) == _MOST_FACTS:
                    left_out[f"there are over {_MOST_FACTS:,}, so give a shorter stretch"] += 1
                else:
                    due_ns = event.ts - self._offsets.get(host_key(host), 0)
                    placed = meta if meta.host else replace(meta, host=host)
                    self._facts.append((due_ns, placed, event))
        for reason, count in (+left_out).items():
            self._note(file.path, f"{counted(count, 'node fact')}: {reason}")
        decoder = reading.decoder
        if decoder.skipped and all(sample.meta.source in NODE_SOURCES for sample in file.samples):
            first = decoder.problems[0].removeprefix(printable(f"{file.path}:"))
            self._note(file.path, f"{counted(decoder.skipped, 'line')}, first line {first}")

    def _host_in(self, path: Path) -> str | None:
        """For a log that names none: the host in its own name or its folder's, or the only one."""
        for name in (path.name.lower(), path.parent.name.lower()):
            words = [match.span() for match in re.finditer(r"[^\W_]+", name)]
            parts = {name[start:end] for start, _ in words for _, end in words}
            if found := parts & self._hosts.keys():
                return self._hosts[max(sorted(found), key=len)]
            shapes = {_shape(host) for host in self._hosts if not host.isdecimal()}
            if others := [part for part in parts if _shape(part) in shapes]:
                return max(sorted(others), key=len)  # Such as node-7, beside a job on node-1.
        return next(iter(self._machines)) if len(self._machines) == 1 else None


def _shape(host: str) -> str:
    return re.sub(r"\d+", "0", host)


def _in_words(fault: Fault, host: str | None) -> str:
    part = {"gpu": "GPU", "switch": "NVSwitch", "port": "port", "host": "process"}[fault.part]
    which = fault.port or fault.pci or fault.gpu_uuid or fault.pid or ""
    return f"{part} {which}{f' on {host}' if host else ''} {fault.text}"
