"""Replays finished trace files in trace time, as live producers would have sent them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankwatch.batches import Batch
from rankwatch.errors import InputError
from rankwatch.events import Event, Meta
from rankwatch.hardware import NODE_SOURCES
from rankwatch.producers.identity import DEFAULT_JOB
from rankwatch.producers.replay.batcher import Batcher, SourceKey
from rankwatch.producers.replay.clocks import Clock, Sample, estimate_offsets
from rankwatch.producers.replay.cursor import Cursor, Run
from rankwatch.producers.replay.files import Reading, TraceFile, find_files, read_head
from rankwatch.producers.replay.node_facts import NodeFacts, holds_node_facts
from rankwatch.producers.replay.strides import Follower, Strides
from rankwatch.text import printable
from rankwatch.units import SECOND

_READ_AHEAD_BYTES = 8 << 20  # Over all files.
_READ_BYTES = (2 << 10, 128 << 10)
_KEPT_EVENTS = 2_000_000  # Of files that are read whole. The rest are read a second time.


class _Track(NamedTuple):
    """A file, with those that rotation made of the same process, oldest first."""

    start_ns: int
    source: SourceKey
    files: list[TraceFile]


class Replay:
    """Iterating yields `(now_ns, batches)`, about once a second of trace time.

    Raises InputError for a missing path, or if no file holds a trace.
    """

    def __init__(
        self, paths: Sequence[Path], job: str | None = None, world_size: int | None = None
    ) -> None:
        self.ignored: list[str] = []
        """`path: reason` for each file that is no trace, or could not be read to its end."""
        self.read_bytes = 0
        self._job = job
        self._world_size = world_size
        files = self._read_heads(paths)
        of_nodes = list(filter(holds_node_facts, files))
        files = [file for file in map(_without_node_facts, files) if file.samples]
        self.total_bytes = sum(file.size for file in files)
        named = {sample.meta.job for file in files for sample in file.samples if sample.meta.job}
        self._default_job = named.pop() if len(named) == 1 else DEFAULT_JOB
        self._offsets: dict[str, dict[Clock, int]] = {}
        self._dumped_ns: dict[str, int] = {}
        """By job, when its dumps are played: all at once, since they show one moment."""
        self._tracks = self._plan(files)
        samples = [sample for file in files for sample in file.samples] if of_nodes else []
        ahead = {clock.host: ns for job in self._offsets.values() for clock, ns in job.items()}
        self._facts = NodeFacts(of_nodes, samples, ahead, self._ignore)
        if not files:
            ignored = "".join(f" Ignored {reason}." for reason in self.ignored[:3])
            raise InputError(
                f"there is no job to judge: give its traces or its log too. The node facts show: "
                f"{self._facts.describe()}.{ignored}"
            )
        smallest, largest = _READ_BYTES
        self._share_bytes = max(smallest, min(largest, _READ_AHEAD_BYTES // len(self._tracks)))

    def __iter__(self) -> Iterator[tuple[int, list[Batch]]]:
        return self.slices()

    def slices(self, follower: Follower | None = None) -> Iterator[tuple[int, list[Batch]]]:
        """A `follower` is fed longer slices directly where it can be. Those come here empty."""
        self.read_bytes = 0
        self._facts.rewind()
        waiting = self._tracks[::-1]
        unopened = Counter(track.source for track in waiting)
        cursors: list[Cursor] = []
        batcher = Batcher()
        strides = Strides(follower, batcher) if follower else None
        now_ns = heard_ns = waiting[-1].start_ns
        end_ns = now_ns + SECOND
        while waiting or cursors:
            while waiting and waiting[-1].start_ns <= end_ns:
                track = waiting.pop()
                unopened[track.source] -= 1
                cursors.append(Cursor(self._parts(track.files, batcher)))
            if batcher.collect(cursors, end_ns):
                heard_ns = end_ns
            cursors = [cursor for cursor in cursors if cursor.run]
            going = {(c.run.job, c.run.meta.source) for c in cursors if c.run} | set(+unopened)
            reached_ns, batches = batcher.close_slice(end_ns, going)
            now_ns = max(now_ns, reached_ns)
            if batches:
                yield now_ns, self._facts.take(end_ns) + batches
            opens = (waiting[-1].start_ns if waiting else None, self._facts.due_ns)
            opens_ns = min((ns for ns in opens if ns is not None), default=None)
            while strides and (stride_ns := strides.take(cursors, end_ns, opens_ns)):
                now_ns = heard_ns = end_ns = stride_ns
                yield now_ns, []
            due = [cursor.due_ns for cursor in cursors] + [t.start_ns for t in waiting[-1:]]
            end_ns = _next_end(end_ns, min(due, default=end_ns), heard_ns, batcher.watching)
        if late := self._facts.take_late(now_ns):
            yield now_ns, late

    def _ignore(self, path: Path, reason: str) -> None:
        self.ignored.append(printable(f"{path}: {reason}"))

    def _read_heads(self, paths: Sequence[Path]) -> list[TraceFile]:
        files: dict[str, TraceFile] = {}
        kept = 0
        for path, size in find_files(paths, self._ignore).items():
            try:
                file = read_head(path, size)
            except InputError as error:
                self._ignore(path, str(error))
                continue
            kept += file.whole.events if file.whole else 0
            if kept > _KEPT_EVENTS:
                file = file._replace(whole=None)
            if twin := files.get(file.id):
                # Beside a gzipped copy the plain one is larger, and it may have grown since.
                copy, file = sorted((file, twin), key=lambda one: one.size)
                self._ignore(copy.path, f"a copy of {file.path}")
            files[file.id] = file
        if files:
            return list(files.values())
        if not self.ignored:
            where = printable(", ".join(map(str, paths[:3])))
            raise InputError(f"no files in {where}: give trace files, or folders that hold them")
        more = f" (and {len(self.ignored) - 3:,} more)" if len(self.ignored) > 3 else ""
        raise InputError(f"no readable trace: {'; '.join(self.ignored[:3])}{more}")

    def _plan(self, files: list[TraceFile]) -> list[_Track]:
        """Estimates the clock offsets, and returns the tracks in the order of their starts."""
        chains: defaultdict[tuple[str, str], list[TraceFile]] = defaultdict(list)
        samples: defaultdict[str, dict[str, Sample]] = defaultdict(dict)
        for file in sorted(files, key=lambda file: file.order_ns):
            chains[self._job_of(file.meta), file.meta.process].append(file)
            if file.dumped_ns is not None:
                job = self._job_of(file.meta)
                self._dumped_ns[job] = max(self._dumped_ns.get(job, 0), file.dumped_ns)
                continue
            for sample in file.samples:
                samples[self._job_of(sample.meta)].setdefault(sample.meta.process, sample)
        for job, by_process in samples.items():
            self._offsets[job] = estimate_offsets(list(by_process.values()))
        tracks = []
        for chain in chains.values():
            run = self._run(chain[0].meta, chain[0])
            start_ns = chain[0].samples[0].start_ns - run.offset_ns
            if chain[0].dumped_ns is not None:
                start_ns = self._dumped_ns[run.job]
            tracks.append(_Track(start_ns, (run.job, run.meta.source), chain))
        return sorted(tracks, key=lambda track: track.start_ns)

    def _job_of(self, meta: Meta) -> str:
        return self._job or meta.job or self._default_job

    def _run(self, meta: Meta, file: TraceFile) -> Run:
        if meta.world is None and self._world_size is not None:
            if meta.rank is not None and meta.rank >= self._world_size:
                raise InputError(
                    f"{printable(str(file.path))} holds rank {meta.rank}, which is outside a world "
                    f"of {self._world_size}: raise --world-size"
                )
            meta = msgspec.structs.replace(meta, world=self._world_size)
        job = self._job_of(meta)
        if file.dumped_ns == 0:  # A dump without calls has no time of its own.
            meta = msgspec.structs.replace(meta, ts=self._dumped_ns[job])
        offset_ns = self._offsets.get(job, {}).get(Clock.of(meta), 0)
        return Run(job, meta, meta.process, file.id, offset_ns)

    def _parts(self, files: list[TraceFile], batcher: Batcher) -> Iterator[tuple[Run, list[Event]]]:
        """Reads `files` in turn, and reports progress and skipped lines on the way."""
        for file in files:
            reading = file.whole.reading if file.whole else Reading(file.path, file.size)
            segments = file.whole.segments if file.whole else reading.segments(self._share_bytes)
            meta, run = file.meta, self._run(file.meta, file)
            counted = 0
            for segment in segments:
                if segment.meta.source in NODE_SOURCES:
                    continue
                if segment.meta is not meta:
                    meta, run = segment.meta, self._run(segment.meta, file)
                self.read_bytes += reading.position - counted
                counted = reading.position
                batcher.note_skips(run, reading)
                yield run, segment.events
            self.read_bytes += file.size - counted
            batcher.note_skips(run, reading)
            if reading.failure:
                self._ignore(file.path, f"read only in part: {reading.failure}")


def _without_node_facts(file: TraceFile) -> TraceFile:
    return file._replace(samples=[s for s in file.samples if s.meta.source not in NODE_SOURCES])


def _next_end(end_ns: int, due_ns: int, heard_ns: int, watching: bool) -> int:
    """The end of the next slice, given when the next event is due and when one last came."""
    if due_ns <= end_ns:
        return end_ns  # The slice was too full for one round.
    if not watching:
        return due_ns + SECOND
    stretched_ns = min(end_ns + (end_ns - heard_ns) // 10, due_ns)
    return max(end_ns + SECOND, stretched_ns)
