"""Runs the ranks' programs against each other. No wait is scripted: each follows from the others.

A rank has two clocks, its host's and its GPU's. What never ends, ends at NEVER, which spreads to
everything that depends on it.
"""

import random
from collections import Counter, deque
from typing import NamedTuple

from lab.sim.program import (
    NEVER,
    Collective,
    Compute,
    Drain,
    Exchange,
    Halt,
    Host,
    Join,
    Step,
)

_LAUNCH_S = 1e-5
_LAUNCH_SHARE = 0.05
"""The host's time to launch a piece of compute, as a share of the GPU's time to run it."""
_SPIKE_RATE = 0.003
_LONGEST_SPIKE = 0.5


class Meeting:
    """One collective, or one send with its receive."""

    __slots__ = ("end", "latest", "limit", "missing", "previous", "seconds", "waiting")

    def __init__(self, members, previous):
        self.missing = members
        self.previous = previous
        self.latest = self.seconds = 0.0
        self.limit = NEVER
        """When the first member halts."""
        self.end = None
        self.waiting = []

    @property
    def opens(self):
        """Calls of one group run in order, so none starts before the one before it has ended."""
        if self.previous is None:
            return 0.0
        return NEVER if self.previous.end is None else self.previous.end


class Stay(NamedTuple):
    """A stretch of work on the CPU that is long enough to show in a stack."""

    begin: float
    end: float
    op: Host


class Rank:
    def __init__(self, engine, rank, start, halt):
        self.rank = rank
        self.start = self.host = self.device = start
        self.halt = halt
        self.spans = []
        """`[begin, cat, name, end, step]` on the host, or `(begin, cat, name, meeting, ...)`."""
        self.stays = []
        self.step_starts = []
        self.step_ends = []
        """On the GPU."""
        self.finished = False
        self._engine = engine
        self._program = engine.program
        self._spec = engine.program.spec
        self._rng = random.Random(f"rank {rank} {engine.program.seed}")
        self._bias = 1 + self._rng.uniform(-0.005, 0.005)  # No two GPUs are quite alike.
        self._seqs = Counter()
        self._enqueued = deque(maxlen=self._spec.ahead)
        self._overlapped = []
        self._halt_in_call = False
        self._step_span = None

    def run(self, steps):
        """Yields each meeting whose end it needs to know in order to go on."""
        program = self._program
        yield from self._perform(program.start_up(), -1, 1.0, 1.0)
        for step in range(steps):
            if self._stopped():
                return
            self.step_starts.append(max(self.host, self.device))
            pace = program.slowness(self.rank, step) * self._bias
            ops = program.operations(self.rank, step)
            yield from self._perform(ops, step, pace, program.wire(step))
        self.host = max(self.host, self.device)
        self.finished = not self._stopped()

    def _stopped(self):
        return self.host >= self.halt

    def _perform(self, ops, step, pace, wire):
        blocking = not self._spec.ahead
        for op in ops:
            if self.host >= self.halt:
                return
            kind = type(op)
            if kind is Compute:
                seconds = op.seconds * pace * self._noise()
                self.device = max(self.device, self.host) + seconds
                self.host += min(op.seconds, self._spec.step_s) * _LAUNCH_SHARE
            elif kind is Collective or kind is Exchange:
                yield from self._call(op, wire)
            elif kind is Host:
                self._work_on_host(op)
            elif kind is Step:
                self._mark_step(op, step)
            elif kind is Join:
                yield from self._await(self._overlapped)
                self._overlapped = []
            elif kind is Drain:
                self.host = max(self.host, self.device)
            elif kind is Halt:
                self._halt_in_call = op.in_call
                if not op.in_call:
                    self.halt = self.host = max(self.host, self.device) + _LAUNCH_S
            if blocking and self.device > self.host:
                self.host = self.device

    def _noise(self):
        rng = self._rng
        factor = 1 + self._spec.noise * (rng.expovariate(1) - 1)
        if rng.random() < _SPIKE_RATE:
            factor += min(3 * self._spec.noise * rng.paretovariate(1.2), _LONGEST_SPIKE)
        return factor

    def _work_on_host(self, op):
        begin = self.host
        self.host += op.seconds * self._rng.uniform(0.8, 1.0)
        if op.seconds > 1:
            self.stays.append(Stay(begin, self.host, op))
        if op.phase:
            self.spans.append([begin, "phase", op.phase, self.host, None])

    def _mark_step(self, op, step):
        if op.begins:
            self._step_span = [self.host, "step", "step", NEVER, step]
            self.spans.append(self._step_span)
        else:
            self.step_ends.append(self.device)
            if len(self.step_ends) > self._spec.lead_steps:
                self.host = max(self.host, self.step_ends[-1 - self._spec.lead_steps])
            self._step_span[3] = self.host
        self.host += _LAUNCH_S

    def _call(self, op, wire):
        enqueued = self._enqueued
        if enqueued and len(enqueued) == enqueued.maxlen:
            if enqueued[0].end is None:
                yield enqueued[0]
            self.host = max(self.host, enqueued[0].end)
            if self._stopped():
                return
        self.host += _LAUNCH_S
        arrival = max(self.host, self.device)
        if self._halt_in_call:
            self.halt, self._halt_in_call = arrival + _LAUNCH_S, False
        seconds = op.seconds * wire * self._noise()
        if type(op) is Exchange:
            meetings = [self._exchange(name, peer, arrival, seconds) for name, peer in op.calls]
        else:
            meetings = [self._collective(op, arrival, seconds)]
        enqueued.extend(meetings)
        if type(op) is Collective and op.overlapped:
            self._overlapped += meetings
        else:
            yield from self._await(meetings)

    def _await(self, meetings):
        for meeting in meetings:
            if meeting.end is None:
                yield meeting
            if meeting.end > self.device:
                self.device = meeting.end

    def _collective(self, op, arrival, seconds):
        group, size = op.group.name, op.bytes
        if op.name == "all_to_all":
            size = int(size * self._rng.uniform(0.5, 1.5))
        seq, meeting = self._meet(group, len(op.group.ranks), arrival, seconds)
        self.spans.append(
            (self.host, "coll", op.name, meeting, arrival, group, seq, None, size, op.dtype)
        )
        return meeting

    def _exchange(self, name, peer, arrival, seconds):
        channel = (self.rank, peer) if name == "send" else (peer, self.rank)
        seq, meeting = self._meet(channel, 2, arrival, seconds)
        group = f"pp{self.rank % self._spec.stage_size}"
        self.spans.append((self.host, "p2p", name, meeting, arrival, group, seq, peer, 8192, None))
        return meeting

    def _meet(self, channel, members, arrival, seconds):
        seq = self._seqs[channel]
        self._seqs[channel] = seq + 1
        return seq, self._engine.arrive(channel, seq, members, arrival, seconds, self.halt)


class Engine:
    def __init__(self, program):
        self.program = program
        self._channels = {}
        self._ready = []

    def run(self, steps, start=0.0, absent=(), halts=None):
        """The ranks, once none can go on. `halts` says when ranks are stopped from outside."""
        rng = random.Random(f"start {self.program.seed}")
        ranks = [
            Rank(self, rank, start + rng.uniform(0, 0.5), (halts or {}).get(rank, NEVER))
            for rank in range(self.program.spec.world)
            if rank not in absent
        ]
        self._ready = [rank.run(steps) for rank in ranks]
        blocked = {}
        while self._ready:
            while self._ready:
                runner = self._ready.pop()
                blocked[runner] = meeting = next(runner, None)
                if meeting:
                    meeting.waiting.append(runner)
            # Whoever still waits, waits for good. Its host may yet run ahead.
            for meeting in blocked.values():
                if meeting and meeting.end is None:
                    self._settle(meeting, NEVER)
        return ranks

    def arrive(self, channel, seq, members, arrival, seconds, halt):
        meetings = self._channels.setdefault(channel, [])
        if seq == len(meetings):
            meetings.append(Meeting(members, meetings[-1] if meetings else None))
        meeting = meetings[seq]
        meeting.missing -= 1
        if arrival > meeting.latest:
            meeting.latest = arrival
        if seconds > meeting.seconds:
            meeting.seconds = seconds
        if halt < meeting.limit:
            meeting.limit = halt
        if not meeting.missing and meeting.end is None:
            end = max(meeting.latest, meeting.opens) + meeting.seconds
            self._settle(meeting, end if end < meeting.limit else NEVER)
        return meeting

    def _settle(self, meeting, end):
        meeting.end = end
        self._ready += meeting.waiting
        meeting.waiting = None
