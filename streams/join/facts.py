"""What a process says of itself besides its spans."""

from dataclasses import dataclass, field

from rankwatch.events import Event, Exit, Gauge, Heartbeat, Note, Off, Timeout

MAX_TEXT_CHARS = 300
_MAX_NOTES = 8
_MAX_DETAILS = 48
_MAX_GAUGES = 256


@dataclass(slots=True)
class Facts:
    heartbeat: Heartbeat | None = None
    heartbeat_ns: int = 0
    exit: Exit | None = None
    off: str | None = None
    timeout: tuple[Timeout, int] | None = None
    """With the newest call completed at the time: it is void once another completes."""
    notes: dict[str, Note] = field(default_factory=dict)
    gauges: dict[tuple[str, str], Gauge] = field(default_factory=dict)

    def note(self, event: Event, last_done_id: int) -> bool:
        """Take in any record but a heartbeat. Returns False if there is no room for it."""
        if isinstance(event, Exit):
            self.exit = event
        elif isinstance(event, Off):
            self.off = event.reason[:MAX_TEXT_CHARS]
        elif isinstance(event, Timeout):
            self.timeout = (event, last_done_id)
        elif isinstance(event, Note):
            if event.kind not in self.notes and len(self.notes) >= _MAX_NOTES:
                return False
            detail = [line[:MAX_TEXT_CHARS] for line in event.detail[:_MAX_DETAILS]]
            self.notes[event.kind] = Note(event.ts, event.kind, event.text[:MAX_TEXT_CHARS], detail)
        elif isinstance(event, Gauge):
            if (event.name, event.device) not in self.gauges and len(self.gauges) >= _MAX_GAUGES:
                return False
            self.gauges[event.name, event.device] = event
        return True

    def beat(self, event: Heartbeat) -> None:
        if self.heartbeat is not None:
            interval = event.ts - self.heartbeat.ts
            if interval <= 0:
                return
            usual = self.heartbeat_ns or interval
            self.heartbeat_ns = (3 * usual + (interval if interval < 2 * usual else 2 * usual)) // 4
        self.heartbeat = event
