"""The processes that a tailer knows, and the batches that tell of them."""

import logging
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from rankwatch.batches import Batch, Skips
from rankwatch.events import Meta
from rankwatch.hardware import NO_JOB, NODE_SOURCES
from rankwatch.limits import MAX_PROCESSES_PER_HOST
from rankwatch.producers.identity import Identity
from rankwatch.producers.tailer.locality import Locality
from rankwatch.producers.tailer.writer import Writer, digest

log = logging.getLogger(__name__)

HEARTBEAT_NS = 700_000_000  # Under a second by more than a poll.
ENDED_NS = 60_000_000_000  # Long enough for the goodbye that follows the end of a pod's ranks.
GONE_NS = 10_000_000_000

_Key = tuple[str, str]


class Roster:
    def __init__(self, identity: Identity, sent: dict[str, int]) -> None:
        self.processes: dict[str, Writer] = {}
        self.has_ranks = False
        self.gone = False
        """Its pod was deleted. Each process's remaining events are sent, with a goodbye."""
        self._locality = Locality(identity)
        self._identity = identity
        self._sent_before = sent
        self._named_jobs: set[str] = set()
        self._due_ns: dict[_Key, int] = {}
        self._latest: dict[_Key, Batch] = {}
        self._passed_on: list[Batch] = []
        self._overflowed = False

    def notice(self, meta: Meta) -> None:
        self._locality.notice(meta)
        self.has_ranks |= meta.rank is not None
        if meta.job and len(self._named_jobs) < 2:
            self._named_jobs.add(meta.job)

    def process(self, meta: Meta, now_ns: int) -> Writer | None:
        """The process that `meta` describes, or None if there is no room for another."""
        if known := self.processes.get(meta.process):
            return known
        if len(self.processes) >= MAX_PROCESSES_PER_HOST:
            if not self._overflowed:
                log.warning(
                    "over %d processes: further ones are left out; remove old traces, "
                    "or share the paths among several tailers",
                    MAX_PROCESSES_PER_HOST,
                )
            self._overflowed = True
            return None
        self.notice(meta)
        only = next(iter(self._named_jobs)) if len(self._named_jobs) == 1 else None
        job = self._identity.job(meta.job, only)
        if meta.source in NODE_SOURCES:  # What a pod writes speaks only for its own namespace.
            of_a_pod = self._identity.all_files_are_local
            job = f"{self._identity.origin.namespace}/{NO_JOB}" if of_a_pod else NO_JOB
        process = self.processes[meta.process] = Writer(
            meta,
            job,
            self._locality.host(meta),
            now_ns,
            self.sent_before(_next_id_key(meta)),
        )
        return process

    def sent_before(self, part: str) -> int:
        return self._sent_before.get(part, 0)

    def caught_up(self) -> None:
        """Every file has been read, so the old checkpoint's other entries are of deleted files."""
        if self.processes:
            self._sent_before = {}

    def sent(self) -> dict[str, int]:
        parts = {
            name: n for process in self.processes.values() for name, n in process.sent().items()
        }
        next_ids = {_next_id_key(p.meta): p.next_id for p in self.processes.values() if p.next_id}
        return self._sent_before | parts | next_ids

    def batches(
        self, now_ns: int, skips: Iterable[tuple[Writer, Skips]], goodbye: bool, gather: bool
    ) -> list[Batch]:
        """A batch for each job and host that has news, or is due a heartbeat.

        With `gather`, news that is not urgent waits for the heartbeat.
        """
        goodbye |= self.gone
        live: defaultdict[_Key, list[Writer]] = defaultdict(list)
        for name, process in list(self.processes.items()):
            if now_ns - process.seen_ns > GONE_NS and not process.has_news:
                del self.processes[name]
            elif process.has_news or _is_live(process, now_ns):
                live[self._key(process)].append(process)
        batches: dict[_Key, Batch] = {}
        for key, processes in live.items():
            has_news = any(p.has_urgent_news if gather else p.has_news for p in processes)
            if goodbye or has_news or now_ns >= self._due_ns.get(key, 0):
                chunks = [chunk for process in processes for chunk in process.chunks(now_ns)]
                origin = self._locality.origin(processes[0].meta, processes[0].host)
                batches[key] = Batch(*key, chunks, origin=origin, goodbye=goodbye)
                for process in processes:
                    process.dismissed = self.gone and not process.sight.behind
        for process, skipped in skips:
            if batch := batches.get(self._key(process)):
                batch.skips.append(skipped)
        self._due_ns = {
            key: now_ns + HEARTBEAT_NS if key in batches else self._due_ns[key] for key in live
        }
        self._latest = {
            key: _without_news(batches[key]) if key in batches else self._latest[key]
            for key in live
        }
        return list(batches.values())

    def settle(self) -> None:
        """The last batches have been passed on, so a heartbeat can no longer overtake them."""
        self._passed_on = list(self._latest.values())

    def standstill(self, goodbye: bool) -> list[Batch]:
        return [replace(batch, goodbye=goodbye) for batch in self._passed_on]

    def _key(self, process: Writer) -> _Key:
        return process.job, process.host


def _next_id_key(meta: Meta) -> str:
    return digest(meta.process, "next id")


def _is_live(process: Writer, now_ns: int) -> bool:
    if process.meta.source in NODE_SOURCES:
        return False  # Node facts need no heartbeat.
    return not process.dismissed and (not process.ending or now_ns - process.active_ns <= ENDED_NS)


def _without_news(batch: Batch) -> Batch:
    chunks = {
        chunk.meta.process: replace(
            chunk, first=chunk.first + len(chunk.events), events=[], standing=[], behind=True
        )
        for chunk in batch.chunks
    }
    return replace(batch, chunks=list(chunks.values()), skips=[])
