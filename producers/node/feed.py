"""Gathers node facts from any thread, and hands them out as batches."""

import threading
import uuid
from dataclasses import dataclass, field

from rankwatch.batches import Batch, Chunk, Origin
from rankwatch.events import TRACE_VERSION, Event, Meta
from rankwatch.hardware import NO_JOB
from rankwatch.producers.formats.base.bounded import keep

_MOST_UNSENT = 4096


@dataclass(slots=True)
class _Stream:
    meta: Meta
    origin: Origin
    sent: int = 0
    unsent: list[Event] = field(default_factory=list)


class Feed:
    """It sends nothing while there is no news."""

    def __init__(self) -> None:
        self._run = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._streams: dict[tuple[str, str], _Stream] = {}

    def add(self, source: str, host: str, origin: Origin, event: Event) -> None:
        """Past a limit the oldest give way, and the workers count them as lost."""
        with self._lock:
            stream = self._streams.get((source, host))
            if stream is None:
                meta = Meta(event.ts, TRACE_VERSION, proc=self._run, host=host, source=source)
                stream = keep(self._streams, (source, host), _Stream(meta, origin))
            stream.unsent.append(event)
            if len(stream.unsent) > _MOST_UNSENT:
                del stream.unsent[0]
                stream.sent += 1

    def take(self) -> list[Batch]:
        batches = []
        with self._lock:
            for (_, host), stream in self._streams.items():
                if stream.unsent:
                    chunk = Chunk(stream.meta, self._run, stream.sent, stream.unsent)
                    batches.append(Batch(NO_JOB, host, [chunk], origin=stream.origin))
                    stream.sent, stream.unsent = chunk.end, []
        return batches
