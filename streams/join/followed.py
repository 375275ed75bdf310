"""Brings a process the events of each chunk that it has not had, on a clock without steps."""

import msgspec

from rankwatch.batches import Chunk, Origin
from rankwatch.limits import MAX_FILES
from rankwatch.streams.join.calls import Calls
from rankwatch.streams.join.clock_steps import ClockSteps
from rankwatch.streams.join.state import ProcessState
from rankwatch.streams.join.stretch import join_calls, join_events


class Followed(msgspec.Struct, gc=False):
    """A process, and how far its producers have read."""

    process: ProcessState
    files: dict[str, int] = {}
    """How many events of each file have been applied."""
    now_ns: int = 0
    behind: bool = False
    age_ns: int = 0
    heard_ns: int = 0
    origin: Origin | None = None
    goodbye: bool = False
    shared: bool = False
    """Producers with different nodes or pods sent its events, so none of those is trusted."""
    groups_sent: int = 0
    groups_sent_ns: int = 0
    missed_the_start: bool = False
    """We took it up in mid-run, as after a loss of state, and have yet to learn what is open."""
    clock: ClockSteps = msgspec.field(default_factory=ClockSteps)

    def apply(self, chunk: Chunk, now_ns: int) -> None:
        process = self.process
        applied = self.files.get(chunk.file, 0)
        if chunk.standing:
            process.restore(chunk.standing)
        if (end := chunk.end) < applied:
            return  # A second tailer, or a restarted one, is catching up.
        if chunk.first > applied:
            process.lost += chunk.first - applied
        if end > max(applied, chunk.first):
            watched = not (self.behind or chunk.first > applied)
            gap_ns = self.now_ns - process.last_ns + now_ns - self.heard_ns if watched else None
            self._join(chunk, max(applied - chunk.first, 0), gap_ns)
        self.missed_the_start |= not self.files and chunk.first > 0
        if self.missed_the_start and chunk.standing and (beat := process.facts.heartbeat):
            # The producer has listed all that is open, so the begins that we missed have ended.
            process.last_id = max(process.last_id, beat.id or 0)
            self.missed_the_start = False
        self.files.pop(chunk.file, None)
        self.files[chunk.file] = end
        if len(self.files) > MAX_FILES:
            del self.files[next(iter(self.files))]
        self.now_ns = max(self.now_ns, process.last_ns + chunk.idle_ns)
        self.behind, self.age_ns = chunk.behind, chunk.age_ns

    def _join(self, chunk: Chunk, repeated: int, gap_ns: int | None) -> None:
        process, events = self.process, chunk.events
        usual_ns = process.facts.heartbeat_ns
        calls = Calls(chunk.columns, events) if chunk.columns else None
        if calls and not (
            repeated
            or (usual_ns and self.clock.may_correct(calls.newest_ns, process.last_ns, gap_ns))
        ):
            join_calls(process, calls)
        else:
            events = calls.events(repeated, len(calls)) if calls else events[repeated:]
            if usual_ns:
                self.clock.correct(events, process.last_ns, usual_ns, gap_ns)
            join_events(process, events)
        process.marker.trim()
