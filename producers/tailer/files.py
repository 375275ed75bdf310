"""The set of followed files: takes in new ones, lets go of old ones, and rations descriptors."""

import logging
import resource
from collections.abc import Callable, Iterator

from rankwatch.events import Event
from rankwatch.producers.tailer.discovery import Discovery, Inode
from rankwatch.producers.tailer.reader import Reader
from rankwatch.producers.tailer.rosters import Rosters
from rankwatch.producers.tailer.trace import Trace

log = logging.getLogger(__name__)

MAX_OPEN_FILES = 512
MOVED_GRACE_NS = 30_000_000_000
DELETED_GRACE_NS = 5_000_000_000
DELETED_DEADLINE_NS = 120_000_000_000
ROTATED_AWAY_BYTES = 4 << 20
"""Of one rank's files that a rotation has deleted, this much is held open to be read."""
_SMALL_TREE = 256
_SCAN_PAUSE_PER_ENTRY_NS = 500_000
_LONGEST_SCAN_PAUSE_NS = 2_000_000_000


class Files:
    def __init__(
        self,
        discovery: Discovery,
        rosters: Rosters,
        seeds: dict[str, list[Event]],
        clock: Callable[[], int],
    ) -> None:
        self.scanned_ns = clock()
        """When the last scan began."""
        self._discovery = discovery
        self._rosters = rosters
        self._seeds = seeds
        self._clock = clock
        self._traces: dict[Inode, Trace] = {}
        self._deleted_ns: dict[Inode, int] = {}
        self._scan_due_ns = self.scanned_ns
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_open = min(MAX_OPEN_FILES, limit // 2) if limit > 0 else MAX_OPEN_FILES
        self._open: dict[Trace, None] = {}  # Least recently used first.

    def __iter__(self) -> Iterator[Trace]:
        return iter(self._traces.values())

    def refresh(self) -> None:
        """Learns which files there are, and how long each is."""
        now_ns = self._clock()
        if now_ns >= self._scan_due_ns:
            self._scan(now_ns)
        # Newest first: once a new file is seen to have begun, the old one's size is final.
        for inode, trace in reversed(list(self._traces.items())):
            trace.look()
            if trace not in self._open:
                self.used(trace)
            if not trace.listed and self._expired(inode, trace, now_ns):
                self._drop(inode, trace)
        self._free_rotated()

    def used(self, trace: Trace) -> None:
        """To be called after anything that may have opened the file."""
        self._open.pop(trace, None)
        if trace.rejected:
            trace.reader.close()
        if trace.reader.is_open:
            self._open[trace] = None
        if len(self._open) > self._max_open:
            # A file that has lost its name could not be opened again.
            idlest = next((other for other in self._open if other.listed), trace)
            del self._open[idlest]
            idlest.reader.close()

    def seeds(self) -> dict[str, list[Event]]:
        return {trace.reader.path: seed for trace in self if trace.listed and (seed := trace.seed)}

    def close(self) -> None:
        for trace in self:
            trace.close()

    def _scan(self, now_ns: int) -> None:
        found = self._discovery.scan()
        entries = self._discovery.entries
        pause_ns = 0 if entries <= _SMALL_TREE else entries * _SCAN_PAUSE_PER_ENTRY_NS
        self.scanned_ns, self._scan_due_ns = now_ns, now_ns + min(pause_ns, _LONGEST_SCAN_PAUSE_NS)
        # A writer that only reopens its path after a rotation writes no new meta line.
        seeds = self._seeds
        if found.keys() - self._traces.keys():
            seeds = seeds | {trace.reader.path: trace.seed for trace in self}
        logs = {t.reader.path: inode for inode, t in self._traces.items() if t.container_log}
        for inode, path in found.items():
            if inode in self._traces:
                continue
            reader = Reader(path, inode)
            if path in logs:
                self._traces[inode] = self._traces.pop(logs[path])
                self._traces[inode].continue_in(reader)
            else:
                self._traces[inode] = Trace(
                    reader,
                    self._rosters.of(path),
                    seeds.get(path, []),
                    self._clock,
                    self._discovery.is_container_log(path),
                )
                self._seeds.pop(path, None)
        for inode, trace in self._traces.items():
            trace.listed = inode in found
            if trace.listed:
                trace.reader.path, trace.active_ns = found[inode], now_ns

    def _free_rotated(self) -> None:
        """A rank deletes its oldest file to stay within its cap, and an open descriptor keeps the
        space in use. On a memory volume, that is the trainer's memory.
        """
        deleted = [(inode, trace) for inode, trace in self._traces.items() if trace.reader.deleted]
        if not deleted:
            return
        room = {
            (trace.roster, trace.place.series): ROTATED_AWAY_BYTES
            for trace in self
            if trace.listed and not trace.reader.deleted
        }
        for inode, trace in sorted(deleted, key=lambda item: item[1].place.opened_ts):
            series = trace.roster, trace.place.series
            if series in room and trace.is_native:
                room[series] -= trace.reader.size
                if room[series] < 0:
                    self._drop(inode, trace)

    def _expired(self, inode: Inode, trace: Trace, now_ns: int) -> bool:
        deleted = trace.reader.deleted or trace.failed
        if deleted and trace.unread and not trace.reader.is_open:
            return now_ns - trace.active_ns > DELETED_GRACE_NS
        if deleted and trace.unread:
            # An open descriptor keeps the space from being freed, and the job may need it.
            waiting_ns = max(trace.served_ns, self._deleted_ns.setdefault(inode, now_ns))
            return now_ns - waiting_ns > DELETED_DEADLINE_NS
        grace_ns = DELETED_GRACE_NS if deleted else MOVED_GRACE_NS
        return not trace.has_work and now_ns - trace.active_ns > grace_ns

    def _drop(self, inode: Inode, trace: Trace) -> None:
        if trace.unread:
            log.warning(
                "%s was deleted before its last %d bytes could be read: they are lost",
                trace.reader.path,
                trace.unread,
            )
        trace.close()
        del self._traces[inode]
        self._deleted_ns.pop(inode, None)
        self._open.pop(trace, None)
