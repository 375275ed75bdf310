"""Makes the batches that live producers would have sent."""

from collections import Counter
from dataclasses import dataclass, field

from rankwatch.batches import UNKNOWN_HOST, Batch, Chunk, Skips
from rankwatch.events import Event, Exit, Off
from rankwatch.producers.replay.cursor import Cursor, Part, Run
from rankwatch.producers.replay.files import Reading
from rankwatch.units import SECOND

_SLICE_EVENTS = 500_000
_TAIL_EVENTS = 8  # Times are only roughly in order, so the newest is among the last few.
_ENDINGS = frozenset({Exit, Off})

SourceKey = tuple[str, str]
"""A job and a trace format."""


@dataclass(slots=True)
class _Playhead:
    """How far one process has been replayed."""

    run: Run
    last_ns: int
    """Its newest event, on the replay's clock."""
    chunks: list[Chunk] = field(default_factory=list)
    """Its chunks in the current slice."""
    ended: bool = False


@dataclass(slots=True)
class _Source:
    last_ns: int
    processes: dict[str, _Playhead] = field(default_factory=dict)


class Batcher:
    """Gathers the events of one slice into batches, with heartbeats for idle processes."""

    def __init__(self) -> None:
        self._sources: dict[SourceKey, _Source] = {}
        self._sent: Counter[tuple[str, str]] = Counter()
        """Events by file and process."""
        self._skipped: Counter[str] = Counter()
        self._skips: dict[str, tuple[Run, Skips]] = {}

    @property
    def watching(self) -> bool:
        """Some source has begun, and has more to come."""
        return bool(self._sources)

    def note_skips(self, run: Run, reading: Reading) -> None:
        decoder = reading.decoder
        if decoder.skipped > self._skipped[run.file]:
            self._skipped[run.file] = decoder.skipped
            self._skips[run.file] = run, Skips(run.file, decoder.skipped, decoder.problems)

    def collect(self, cursors: list[Cursor], end_ns: int) -> bool:
        """Takes what is due by `end_ns`, and tells whether there was anything."""
        most = _SLICE_EVENTS // (len(cursors) + 1) + 1
        due = [cursor for cursor in cursors if cursor.due_ns <= end_ns]
        for cursor in due:
            newest = None
            for run, events in cursor.take(end_ns, most):
                newest = self._add(run, events, end_ns)
            if newest and cursor.due_ns <= end_ns:
                newest.behind = True
        return bool(due)

    def _add(self, run: Run, events: list[Event], end_ns: int) -> Chunk:
        key = run.job, run.meta.source
        began_ns = min(run.meta.ts - run.offset_ns, end_ns)
        source = self._sources.get(key) or self._sources.setdefault(key, _Source(began_ns))
        process = source.processes.get(run.process)
        if process is None:
            process = source.processes[run.process] = _Playhead(run, began_ns)
        first = self._sent[run.file, run.process]
        self._sent[run.file, run.process] = first + len(events)
        if process.chunks and process.run == run and not process.chunks[-1].columns:
            process.chunks[-1].events += events
        else:  # Columns are made now, while the events are in the CPU's cache.
            process.chunks.append(Chunk(run.meta, run.file, first, events).in_columns())
        process.run = run
        tail = events[-_TAIL_EVENTS:]
        for ts in sorted([event.ts for event in tail], reverse=True):
            if ts - run.offset_ns <= end_ns + SECOND:
                process.last_ns = max(process.last_ns, ts - run.offset_ns)
                break
        process.ended |= not _ENDINGS.isdisjoint(map(type, tail))
        source.last_ns = max(source.last_ns, min(process.last_ns, end_ns))
        return process.chunks[-1]

    def follows(self, runs: list[Run]) -> bool:
        """Whether these are the runs of the last slice: none has begun, ended or been rotated."""
        playing = [p.run for source in self._sources.values() for p in source.processes.values()]
        return sorted(map(_place, runs)) == sorted(map(_place, playing))

    def preview(self, parts: list[Part], end_ns: int) -> list[Batch]:
        """The batches of a slice that holds a part for each process. Nothing counts as sent."""
        batches: dict[tuple[str, str], Batch] = {}
        for run, events in parts:
            newest_ns = max(event.ts for event in events[-_TAIL_EVENTS:]) - run.offset_ns
            chunk = Chunk(run.meta, run.file, self._sent[run.file, run.process], events)
            chunk.idle_ns = max(end_ns - newest_ns, 0)
            _batch_for(run, batches).chunks.append(chunk.in_columns())
        return list(batches.values())

    def skip(self, run: Run, count: int, last_ns: int) -> None:
        """Counts a part of a preview as sent. Its last event had the time `last_ns`."""
        self._sent[run.file, run.process] += count
        source = self._sources[run.job, run.meta.source]
        process = source.processes[run.process]
        process.last_ns = max(process.last_ns, last_ns - run.offset_ns)
        source.last_ns = max(source.last_ns, process.last_ns)

    def close_slice(self, end_ns: int, going: set[SourceKey]) -> tuple[int, list[Batch]]:
        """The batches and the time that they reach. A source not `going` ends at its last event."""
        batches: dict[tuple[str, str], Batch] = {}
        reached = []
        for key, source in list(self._sources.items()):
            reached.append(end_ns if key in going else source.last_ns)
            for name, process in list(source.processes.items()):
                _batch_for(process.run, batches).chunks += self._chunks(process, reached[-1])
                if process.ended:
                    del source.processes[name]
            if key not in going:
                del self._sources[key]
        for run, skips in self._skips.values():
            _batch_for(run, batches).skips.append(skips)
        self._skips.clear()
        return max(reached, default=end_ns), list(batches.values())

    def _chunks(self, process: _Playhead, end_ns: int) -> list[Chunk]:
        run = process.run
        chunks = process.chunks or [Chunk(run.meta, run.file, self._sent[run.file, run.process])]
        process.chunks = []
        if not chunks[-1].behind:
            chunks[-1].idle_ns = max(end_ns - process.last_ns, 0)
        return chunks


def _place(run: Run) -> tuple[str, str]:
    return run.file, run.process


def _batch_for(run: Run, batches: dict[tuple[str, str], Batch]) -> Batch:
    key = run.job, run.meta.host or UNKNOWN_HOST
    return batches.get(key) or batches.setdefault(key, Batch(*key))
