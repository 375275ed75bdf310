"""The life of one partition in one worker: claim, apply, save, commit, release."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass

from rankwatch.errors import FormatError, ServiceError, TooNewError
from rankwatch.ports import FencedError, Lease, StateStore
from rankwatch.streams.agents.bus import Bus, PartitionId
from rankwatch.streams.agents.health import Monitor, describe

log = logging.getLogger(__name__)

_FRESH_S = 2.5
"""A partition is caught up if it has applied all that it held this long ago."""
_RETRY_S = 1
_RELEASE_S = 5


@dataclass(frozen=True, slots=True)
class Context:
    """What all partitions of a worker share."""

    bus: Bus
    store: StateStore
    monitor: Monitor
    snapshot_s: float


class Partition(ABC):
    """A stage's state for one partition, with the offset that it stands at."""

    def __init__(self, partition_id: PartitionId, context: Context) -> None:
        self.id = partition_id
        self.moved_at = time.monotonic()
        """When it last applied a message, or was found to have none waiting."""
        self.store_failing = False
        self._context = context
        self._monitor = context.monitor
        self._lease: Lease | None = None
        self._position = 0
        self._committed = 0
        self._passed_over: int | None = None
        """The last message that was dropped while waiting for a rewind."""
        self._ends: deque[tuple[float, int]] = deque(maxlen=16)
        self._complete_at = float("-inf")
        self._save_at = 0.0
        self._decided = asyncio.Event()
        self._wake = asyncio.Event()
        self._committer: asyncio.Task[None] | None = None
        self._keeper = asyncio.create_task(self._keep())

    @abstractmethod
    def _restore(self, snapshot: bytes | None) -> None: ...

    @abstractmethod
    def _apply(self, frame: bytes) -> None: ...

    @abstractmethod
    async def _save(self, lease: Lease, offset: int) -> None:
        """Store the state, which stands at `offset` until the first await."""

    async def _publish(self, lease: Lease) -> None:  # noqa: B027
        """Store whatever need not wait for a snapshot."""

    @property
    def active(self) -> bool:
        return self._lease is not None

    @property
    def caught_up(self) -> bool:
        return self.active and time.monotonic() - self._complete_at < _FRESH_S

    def note_end(self, asked_at: float, end: int) -> None:
        """The partition ended at `end`, at some moment after `asked_at`."""
        self._ends.append((asked_at, end))
        self._pass_ends()

    async def receive(self, offset: int, frame: bytes | None) -> None:
        await self._decided.wait()
        if not self.active:
            return  # The next owner reads it again.
        if offset > self._position and await self._comes_again(offset):
            return
        self._passed_over = None
        self.moved_at = time.monotonic()
        if offset < self._position:
            self._monitor.health.replayed += 1
            return
        self._skip_to(offset)
        self._monitor.health.messages += 1
        try:
            self._apply(frame or b"")
        except Exception as error:
            reason = str(error) if isinstance(error, FormatError) else describe(error)
            self._monitor.trouble("set_aside", f"{self.id}, offset {offset}: {reason}")
        self._position = offset + 1
        self._pass_ends()

    async def release(self) -> None:
        """Stop, and leave the newest state for the next owner if the services answer in time."""
        lease, self._lease = self._lease, None
        self._decided.set()
        tasks = [task for task in (self._keeper, self._committer) if task]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if lease is None:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_S):
                if await self._attempt(self._checkpoint(lease)):
                    await self._attempt(self._publish(lease))
                    await self._commit(self._position)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault in one partition's stage must not stop the others."""
        try:
            yield
        except Exception as error:
            self._monitor.trouble("stage_errors", f"{self.id} failed: {describe(error)}")

    def _pass_ends(self) -> None:
        while self.active and self._ends and self._ends[0][1] <= self._position:
            self._complete_at = self._ends.popleft()[0]
            self.moved_at = time.monotonic()

    async def _comes_again(self, offset: int) -> bool:
        """Whether a message beyond a gap will be delivered again, after those in the gap.

        Faust discards what it has fetched during a rebalance, and does not fetch it again unless
        the partition has a commit. So a gap is believed only when a second delivery has it too.
        """
        if self._passed_over is None:
            try:
                if not await self._context.bus.rewind(self.id, self._position):
                    return False
            except ServiceError as error:
                self._monitor.trouble("kafka_errors", f"{error}; retrying")
                return True
            log.info("%s: reading again from offset %d", self.id, self._position)
        elif offset <= self._passed_over:
            return False
        self._passed_over = offset
        return True

    def _skip_to(self, offset: int) -> None:
        if offset > self._position:
            gap = f"offsets {self._position} to {offset - 1}"
            text = f"{self.id}: {gap} are in neither Kafka's backlog nor a snapshot"
            self._monitor.trouble("missed", text, offset - self._position)
            self._position = offset

    async def _keep(self) -> None:
        while not self._decided.is_set():
            if not await self._attempt(self._claim()):
                await asyncio.sleep(_RETRY_S)
        while self._lease is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._save_at - time.monotonic()):
                    await self._wake.wait()
            self._wake.clear()
            if not await self._attempt(self._store(self._lease)):
                await asyncio.sleep(_RETRY_S)

    async def _attempt(self, work: Awaitable[object]) -> bool:
        with self._guarded():
            try:
                await work
            except FencedError:
                self._lease = None
                self._monitor.trouble("fenced", f"another worker has taken over {self.id}")
            except TooNewError as error:
                self._monitor.give_up(TooNewError(f"cannot take over {self.id}: {error}"))
            except ServiceError as error:
                self.store_failing = True
                self._monitor.trouble("redis_errors", f"{error}; retrying")
            else:
                self.store_failing = False
                return True
        return False

    async def _claim(self) -> None:
        bus = self._context.bus
        lease = await self._context.store.claim(*self.id)
        while True:
            try:
                start = await bus.start_offset(self.id)
                end = (await bus.end_offsets([self.id])).get(self.id, start)
                break
            except ServiceError as error:
                self._monitor.trouble("kafka_errors", f"{error}; retrying")
                await asyncio.sleep(_RETRY_S)
        self._position = lease.next_offset or 0
        try:
            self._restore(lease.snapshot)
        except TooNewError:
            raise
        except FormatError as error:
            self._monitor.trouble("bad_snapshots", f"{self.id} starts empty: {error}")
            self._restore(None)
            self._position = start
        if self._position > end:  # The topic was created anew, and the old offset means nothing.
            self._position = start
        self._skip_to(start)
        self._committed = start
        self._save_at = time.monotonic() + self._context.snapshot_s
        self._lease = lease
        self._decided.set()

    async def _store(self, lease: Lease) -> None:
        if time.monotonic() >= self._save_at:
            offset = await self._checkpoint(lease)
            # A commit never passes the snapshot. It blocks in an outage, so nothing waits for it.
            if self._committer is None or self._committer.done():
                self._committer = asyncio.create_task(self._commit(offset))
        await self._publish(lease)

    async def _checkpoint(self, lease: Lease) -> int:
        offset = self._position
        self._save_at = time.monotonic() + self._context.snapshot_s
        try:
            await self._save(lease, offset)
        except ServiceError:
            self._save_at = 0.0
            raise
        self._monitor.health.snapshots += 1
        return offset

    async def _commit(self, offset: int) -> None:
        # A failed commit costs only a longer replay, and the next snapshot commits again.
        if offset != self._committed:
            with contextlib.suppress(ServiceError):
                await self._context.bus.commit(self.id, offset)
                self._committed = offset
