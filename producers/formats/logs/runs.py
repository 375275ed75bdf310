"""The runs of a job that one log holds: the processes of the current one, and its time."""

import re

from rankwatch.events import TRACE_VERSION, Exit, Meta, Note
from rankwatch.log_notes import LOG_SOURCE
from rankwatch.producers.formats.base.bounded import MAX_KEPT, digest, keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.logs.prefixes import Stamps, latest_time, time_in
from rankwatch.producers.formats.logs.torch_messages import HEADER
from rankwatch.producers.formats.logs.torch_ranks import Reporter
from rankwatch.producers.formats.logs.torchrun import Failure
from rankwatch.units import SECOND

Speaker = int | str | None
"""A rank, or a name for a process whose rank is not known."""

_LAUNCHER_DATE = re.compile(r"\b[IWE](\d\d)(\d\d) (\d\d:\d\d:\d\d)\.")
_BETWEEN_RUNS_NS = 3 * SECOND
"""A replay judges once a second, and must see each run by itself."""


class Runs:
    def __init__(self, out: Output) -> None:
        self.number = 0
        self.told = False
        self.reporters: dict[Speaker, Reporter] = {}
        self.dated_ns: int | None = None
        """The time of the last message that had one. Tracebacks and repeats have none."""
        self._out = out
        self._stamps = Stamps(out)
        self._earliest_ns = self._latest_ns = 0
        self._undated: list[tuple[Speaker, tuple[Note | Exit, ...]]] = []
        """In a finished file, what was said before the run's first date waits for that date."""
        self._is_dated = False

    @property
    def has_spoken(self) -> bool:
        return bool(self.reporters or self._undated)

    def time(self, prefix: str, date: tuple[int, int, str] | None = None) -> int:
        """PyTorch's own dates have no year, so torchrun's is left out too: they must compare."""
        header = HEADER.search(prefix)
        if header and header[3]:
            date = int(header[1]), int(header[2]), header[3]
        dated_ns = time_in(prefix, zoned_only=True)
        if dated_ns is None and date:
            dated_ns = latest_time(*date, self._out.read_ns)
        self.dated_ns = dated_ns or self.dated_ns
        self.flush()
        return self._now()

    def note_time(self, line: str) -> None:
        """Takes the time from a launcher's line, if the run has none yet."""
        if not self._is_dated and self.has_spoken and (date := _LAUNCHER_DATE.search(line)):
            self.time(line, (int(date[1]), int(date[2]), date[3]))

    def say(self, speaker: Speaker, *events: Note | Exit) -> None:
        """Emits events at the log's current time."""
        self.told = True
        if not self._is_dated and self._out.read_ns is None and len(self._undated) < MAX_KEPT:
            self._undated.append((speaker, events))
            return
        ts = self._now()
        reporter = self.reporters.get(speaker) or self.reporter(speaker, ts, repr(events))
        for event in events:
            event.ts = ts
        reporter.emit(*events)

    def flush(self) -> None:
        self._is_dated = True
        undated, self._undated = self._undated, []
        for speaker, events in undated:
            self.say(speaker, *events)

    def start_next(self) -> None:
        self.flush()
        self.reporters.clear()
        self.number += 1
        self._is_dated = False
        if self._out.read_ns is None:
            self._earliest_ns = self._latest_ns + _BETWEEN_RUNS_NS

    def reporter(
        self, speaker: Speaker, ts: int, identity: str, failure: Failure | None = None
    ) -> Reporter:
        """The process of a message. A rank that speaks after torchrun's summary is a new one."""
        if reporter := self.reporters.get(speaker):
            if reporter.failure is None:
                return reporter
            self.start_next()
            self.flush()
            ts = self._now()
        self.told = True
        proc = digest(identity, self.number) if self.number else digest(identity)
        meta = Meta(
            ts,
            TRACE_VERSION,
            rank=speaker if isinstance(speaker, int) else None,
            proc=f"{speaker[:40]}/{proc}" if isinstance(speaker, str) else proc,
            attempt=self.number or None,
            host=failure.host if failure else None,
            pid=failure.pid if failure else None,
            source=LOG_SOURCE,
            gaps=("history",),
            enqueues=True,
        )
        return keep(self.reporters, speaker, Reporter(self._out, meta))

    def _now(self) -> int:
        now_ns = max(self.dated_ns or self._stamps.next(), self._earliest_ns)
        self._latest_ns = max(self._latest_ns, now_ns)
        return now_ns
