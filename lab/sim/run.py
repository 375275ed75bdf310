"""A simulated job as its tracer records it: as files, or as the batches of a replay."""

import random
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from operator import itemgetter

import msgspec

from lab.sim.notes import notes
from lab.sim.program import NEVER
from lab.sim.spec import JobSpec
from rankwatch.batches import Batch, Chunk
from rankwatch.events import Begin, End, Exit, Group, Heartbeat, Meta, Note
from rankwatch.ranks import compress

EPOCH_NS = 1_800_000_000 * 10**9
_TIME = itemgetter(0)


def true_ns(seconds):
    """A simulated time on a clock without skew."""
    return EPOCH_NS + int(seconds * 1e9)


@dataclass(frozen=True)
class Truth:
    kinds: tuple[str, ...] = ()
    """The verdicts that are right. None where the job has no fault."""
    culprits: tuple[int, ...] = ()
    onset_ns: int = 0


@dataclass(frozen=True)
class Ending:
    """How a process ends. With neither `code` nor `signal`, it just falls silent."""

    at: float
    code: int | None = None
    signal: int | None = None
    error: str | None = None
    """What its oldest unfinished call fails with first."""


def numbering(spec, seed):
    """The number that each rank has in the trace."""
    numbers = list(range(spec.world))
    if spec.renumber:
        random.Random(f"numbers {seed}").shuffle(numbers)
    return numbers


class Trace:
    """What one process writes. Heartbeats are added on reading, at the times asked for.

    It states no attempt number, as launchers give no reliable one: only a new `proc` tells.
    """

    def __init__(self, program, rank, ending, numbers, first_host, seed):
        spec = self._spec = program.spec
        host, device = divmod(rank.rank, spec.ranks_per_host)
        host += first_host
        skew = random.Random(f"skew {host} {seed}").uniform(-1, 1) * spec.skew_s
        self._zero_ns = true_ns(skew)
        rng = random.Random(f"trace {spec.job} {rank.rank} {program.seed}")
        self.start, self.stop = rank.start, ending.at
        self.beat_lag = rng.random()
        self.meta = Meta(
            self._ts(rank.start),
            1,
            rank=numbers[rank.rank],
            proc=f"{rng.getrandbits(48):012x}",
            job=spec.job,
            world=spec.world,
            host=f"node-{host}",
            pid=100 + device,
            device=device,
        )
        self._begun, self._reached = [], []
        lines = [
            (rank.start, Group(self.meta.ts, name, compress(sorted(numbers[r] for r in members))))
            for name, members in program.groups(rank.rank).values()
        ]
        lines += self._spans(rank, ending, numbers)
        if ending.code is not None or ending.signal is not None:
            lines.append((ending.at, Exit(self._ts(ending.at), ending.code, ending.signal)))
        lines.sort(key=_TIME)
        if spec.stacks:
            said = notes(rank, [at for at, _ in lines], ending.at)
            lines += [(at, Note(self._ts(at), *note)) for at, *note in said]
            lines.sort(key=_TIME)
        if spec.lost or spec.repeated:
            lines = self._damage(lines, rng)
        self.times = [at for at, _ in lines]
        self.events = [event for _, event in lines]
        self.exits = bool(lines) and type(self.events[-1]) is Exit

    def heartbeat(self, at):
        """The heartbeat of that moment, or None."""
        if not (self._spec.heartbeats and self.start < at < self.stop):
            return None
        beat = Heartbeat(self._ts(at))
        if self._spec.heartbeat_marks and (begun := bisect_right(self._begun, at)):
            beat.id = begun - 1
            if self._spec.ahead:
                started = bisect_right(self._reached, at, key=_TIME)
                beat.reached = self._reached[started - 1][1] if started else -1
        return beat

    def lines(self, end):
        """`(time, event)` for the whole file, with a heartbeat every second."""
        moments = (second + self.beat_lag for second in range(int(min(end, self.stop)) + 1))
        beats = [(at, beat) for at in moments if at <= end and (beat := self.heartbeat(at))]
        lines = sorted([*zip(self.times, self.events, strict=True), *beats], key=_TIME)
        return [(self.start, self.meta), *(line for line in lines if line[0] <= end)]

    def _ts(self, at):
        return self._zero_ns + int(at * 1e9)

    def _spans(self, rank, ending, numbers):
        spec, zero, stop, error = self._spec, self._zero_ns, ending.at, ending.error
        lines, started = [], []
        for span in rank.spans:
            begin, cat, name = span[:3]
            if begin >= stop or (cat == "step" and not spec.step_spans):
                continue
            span_id, ts, dur_ns = len(self._begun), zero + int(begin * 1e9), None
            self._begun.append(begin)
            if len(span) == 5:
                end = span[3]
                lines.append((begin, Begin(ts, span_id, cat, name, step=span[4])))
            else:
                meeting, arrival, group, seq, peer, size, dtype = span[3:]
                peer = None if peer is None else numbers[peer]
                lines.append((begin, Begin(ts, span_id, cat, name, group, seq, peer, size, dtype)))
                end = NEVER if meeting.end is None else meeting.end
                if spec.ahead and (start := max(arrival, meeting.opens)) < stop:
                    started.append((start, span_id))
                    dur_ns = int((end - start) * 1e9) if end < stop else None
                if error and end >= stop:
                    failed = max(begin, stop - 1e-3)
                    lines.append((failed, End(self._ts(failed), span_id, error)))
                    error = None
            if end < stop:
                lines.append((end, End(zero + int(end * 1e9), span_id, None, dur_ns)))
        self._reached = list(accumulate(sorted(started), lambda a, b: (b[0], max(a[1], b[1]))))
        return lines

    def _damage(self, lines, rng):
        """Loses lines, and repeats others, at once or a few lines later."""
        if self._spec.lost:
            lines = [line for line in lines if rng.random() >= self._spec.lost]
        count = int(len(lines) * self._spec.repeated + rng.random())
        for index in sorted(rng.sample(range(len(lines)), min(count, len(lines))), reverse=True):
            after = min(index + rng.choice((0, 0, 1, 3)), max(index, len(lines) - 2))
            lines.insert(after + 1, (lines[after][0], lines[index][1]))
        return lines


class _Reader:
    """A producer's place in one trace."""

    def __init__(self, trace):
        self.trace = trace
        self.done = False
        self._index = self._sent = 0
        self._last = trace.start

    def chunk(self, since, now):
        trace, first = self.trace, self._index
        self._index = last = bisect_right(trace.times, now, first)
        events = trace.events[first:last]
        if events:
            self._last = trace.times[last - 1]
        # The newest of its heartbeats, which come once a second.
        beat_at = min(now, trace.stop) - 1e-6
        beat_at -= (beat_at - trace.beat_lag) % 1
        if beat_at > since - 1e-6 and (beat := trace.heartbeat(beat_at)):
            events.insert(bisect_right(trace.times, beat_at, first, last) - first, beat)
            self._last = max(self._last, beat_at)
        idle_ns = int((now - self._last) * 1e9)
        chunk = Chunk(trace.meta, trace.meta.proc, self._sent, events, idle_ns=idle_ns)
        self._sent += len(events)
        self.done = trace.exits and last == len(trace.times)
        return chunk


@dataclass
class Run:
    spec: JobSpec
    truth: Truth
    end: float
    """When the recording ends, in simulated seconds."""
    still: float
    """When the last span began or ended."""
    traces: list[Trace] = field(repr=False)
    step_ends_ns: list[int] = field(repr=False)
    """When the job completed each step, on a clock without skew."""
    rank_steps: int
    rank_seconds: float

    def write(self, folder):
        """Writes one native file per process."""
        folder.mkdir(parents=True, exist_ok=True)
        encoder = msgspec.json.Encoder()
        for trace in self.traces:
            path = folder / f"rank{trace.meta.rank}-{trace.meta.proc}.jsonl"
            path.write_bytes(encoder.encode_lines([event for _, event in trace.lines(self.end)]))

    def slices(self, slice_s=None):
        """Yields `(now_ns, batches)` as a replay does, with one heartbeat per process and slice.

        A slice is a second, or half a step if that is longer. Once the job stands still, it grows
        to a tenth of the time since, so that budgets of many minutes are cheap to wait out.
        """
        slice_s = slice_s or max(1.0, self.spec.step_s / 2)
        readers = [_Reader(trace) for trace in self.traces]
        now = 0.0
        while now < self.end:
            since, now = now, min(self.end, now + max(slice_s, (now - self.still) / 10))
            batches = {}
            for reader in readers:
                if reader.trace.start <= now and not reader.done:
                    host = reader.trace.meta.host
                    batch = batches.get(host) or batches.setdefault(
                        host, Batch(self.spec.job, host)
                    )
                    batch.chunks.append(reader.chunk(since, now))
            if batches:
                yield true_ns(now), list(batches.values())
