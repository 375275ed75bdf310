"""What has been read of one traced process, over all its files, and the chunks that tell of it."""

import hashlib
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import msgspec

from rankwatch.batches import Chunk
from rankwatch.events import Begin, Event, Exit, Group, Heartbeat, Meta, Off
from rankwatch.limits import MAX_FILES, MAX_GROUPS
from rankwatch.pairing import pair
from rankwatch.producers.formats.native import NativeReader

STANDING_EVERY_NS = 15_000_000_000
_IDS_IN_A_ROW = 8
"""After this many consecutive span ids, a process is taken to leave none out."""


def digest(*parts: object) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode(parts), digest_size=12).hexdigest()


@dataclass(slots=True)
class Part:
    """The events of one process in one file, and in any copy of that file."""

    name: str
    opened_ts: int
    sent: int
    """How many have been put into chunks, in this run or an earlier one."""
    seen: int = 0
    """How many have been read in this run."""


@dataclass(slots=True)
class Sight:
    """How far the files of a process had been read at the last poll."""

    behind: bool
    age_ns: int
    looked_ns: int
    """A time at or before the look that showed where they end."""


class Writer:
    """A traced process, as the tailer knows it from the files that it writes."""

    def __init__(self, meta: Meta, job: str, host: str, now_ns: int, next_id: int = 0) -> None:
        self.meta = meta
        self.job = job
        self.host = host
        self.parts: dict[str, Part] = {}
        self.groups: dict[str, Group] = {}
        self.ending: Exit | Off | None = None
        self.dismissed = False
        """Its pod has gone, and the workers have been told."""
        self.active_ns = now_ns
        """When its last event had been read."""
        self.sight = Sight(behind=True, age_ns=0, looked_ns=now_ns)
        self.seen_ns = now_ns
        """When it last had a file."""
        self.next_id = next_id
        """The id of its next span, or 0 unless its ids are known to be consecutive."""
        self._last_ids: deque[int] = deque(maxlen=_IDS_IN_A_ROW)
        self._may_have_gap = True
        self._open: dict[int, Begin] = {}
        self._newest = Part(digest(meta.process), opened_ts=-1, sent=0)
        self._chunks: list[Chunk] = []
        self._idle_ns = 0
        self._standing_due_ns = now_ns
        self._is_urgent = False

    @property
    def has_news(self) -> bool:
        return bool(self._chunks)

    @property
    def has_urgent_news(self) -> bool:
        """Anything but spans and heartbeats; or a backlog, which must not pile up here."""
        return self.has_news and (self._is_urgent or self.sight.behind)

    def sent(self) -> dict[str, int]:
        """How many events of each part have left in chunks."""
        waiting = {chunk.file: chunk.first for chunk in reversed(self._chunks)}
        return {name: waiting.get(name, part.sent) for name, part in self.parts.items()}

    def part(self, name: str, opened_ts: int, sent: int) -> Part:
        part = self.parts.setdefault(name, Part(name, opened_ts, sent))
        if part.opened_ts >= self._newest.opened_ts:
            self._newest = part
        return part

    def forget_parts(self, in_use: Iterable[str]) -> None:
        """Keeps the newest parts even if their files are gone, since a copy may yet turn up."""
        if len(self.parts) > MAX_FILES:
            for name in set(list(self.parts)[:-MAX_FILES]).difference(in_use):
                del self.parts[name]

    def announce(self, groups: list[Event], now_ns: int) -> None:
        """Groups that cannot be numbered yet go out as standing events."""
        self.remember(groups)
        self._standing_due_ns = self.active_ns = now_ns
        self._idle_ns = 0

    def lose_sight(self, reason: str, now_ns: int) -> None:
        """Reports tracing as off. That is a standing event, since its position is not known."""
        if self.ending is None:
            self.announce([Off(self.meta.ts, reason)], now_ns)

    def take(self, part: Part, first: int, events: list[Event], now_ns: int) -> None:
        """Accepts events from position `first` of a part. Those already sent are not sent again."""
        end = first + len(events)
        if end <= part.seen:
            return
        self.remember(events[part.seen - first : part.sent - first])
        if end > part.sent:
            fresh = events[part.sent - first :]
            self._may_have_gap |= part.sent == 0
            if self.meta.source == NativeReader.name and part is self._newest:
                self._count_lost_spans(fresh)
            if self._chunks and self._chunks[-1].file == part.name:
                self._chunks[-1].events += fresh
            else:
                standing = self._standing(now_ns)
                self._chunks.append(Chunk(self.meta, part.name, part.sent, fresh, standing))
            self.remember(fresh)
            part.sent = end
        part.seen = end
        self.active_ns, self._idle_ns = now_ns, 0

    def _count_lost_spans(self, fresh: list[Event]) -> None:
        """Reports the spans between two files, which were deleted or truncated before being read.

        The report is an empty chunk of a file that does not exist. The workers count the records
        before its position as lost, and only once.
        """
        ids = (event.id for event in reversed(fresh) if type(event) is Begin)
        last_ids = list(islice(ids, _IDS_IN_A_ROW))
        if not last_ids:
            return
        first_id = next(event.id for event in fresh if type(event) is Begin)
        if self._may_have_gap and 0 < self.next_id < first_id:
            records = min(2 * (first_id - self.next_id), 2**53)
            self._chunks.append(Chunk(self.meta, digest(self.meta.process, first_id), records))
            self._last_ids.clear()
        self._may_have_gap = False
        self._last_ids.extend(reversed(last_ids))
        oldest, newest = self._last_ids[0], self._last_ids[-1]
        in_a_row = newest - oldest + 1 == len(self._last_ids) == _IDS_IN_A_ROW
        self.next_id = newest + 1 if in_a_row else 0

    def chunks(self, now_ns: int) -> list[Chunk]:
        """The news since the last call, or else a heartbeat."""
        chunks, self._chunks, self._is_urgent = self._chunks, [], False
        behind = self.sight.behind
        if not behind:
            self._idle_ns = max(0, self.sight.looked_ns - self.active_ns)
        if not chunks:
            # While a file is read again, begins look open here that the workers saw end.
            standing = [] if behind else self._standing(now_ns)
            chunks = [Chunk(self.meta, self._newest.name, self._newest.sent, [], standing)]
        for chunk in chunks:
            chunk.behind, chunk.age_ns = True, self.sight.age_ns
        chunks[-1].behind, chunks[-1].idle_ns = behind, self._idle_ns
        return chunks

    def _standing(self, now_ns: int) -> list[Event]:
        if now_ns < self._standing_due_ns:
            return []
        self._standing_due_ns = now_ns + STANDING_EVERY_NS
        ending = [self.ending] if self.ending else []
        return [*self.groups.values(), *self._open.values(), *ending]

    def remember(self, events: list[Event]) -> None:
        """Updates the groups, open begins and ending, which are resent as standing events."""
        for event in pair(self._open, events):
            self._is_urgent |= type(event) is not Heartbeat
            if type(event) is Group:
                if len(self.groups) < MAX_GROUPS or event.group in self.groups:
                    self.groups[event.group] = event
            elif isinstance(event, Exit | Off):
                self.ending = event
