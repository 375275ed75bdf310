"""The agents on in-memory channels, with one partition each and no broker."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import faust
from faust.app import base

from rankwatch.batches import Batch
from rankwatch.ports import StateStore
from rankwatch.rules import Rules
from rankwatch.settings import Settings
from rankwatch.streams.agents.bus import App, Incoming, Outgoing, PartitionId, Stage
from rankwatch.streams.agents.pipeline import Pipeline
from rankwatch.streams.agents.stages import Observers
from rankwatch.wire import BATCHES

_STAGES: tuple[Stage, ...] = ("join", "detect")
_FEED_LATE_S = 2


class _BrokerlessApp(App):
    class BootStrategy(base.BootStrategy):
        enable_kafka = False


class MemoryBus:
    """Channels have no offsets, so a message's key is its number."""

    detect_partitions = 1

    def __init__(self) -> None:
        self.app: faust.App = _BrokerlessApp("rankwatch")
        self.read_to_end_at = float("-inf")
        self._channels = {stage: self.app.channel(maxsize=64) for stage in _STAGES}
        self._in_order = {stage: asyncio.Lock() for stage in _STAGES}
        self._sent = dict.fromkeys(_STAGES, 0)

    def channel(self, stage: Stage) -> faust.ChannelT[Any]:
        return self._channels[stage]

    def messages(self, event: faust.EventT[Any]) -> Iterator[Incoming]:
        yield 0, int(event.message.key or 0), event.message.value

    async def put(self, stage: Stage, frame: bytes) -> None:
        async with self._in_order[stage]:
            await self._channels[stage].send(key=b"%d" % self._sent[stage], value=frame)
            self._sent[stage] += 1

    async def send(self, message: Outgoing) -> None:
        await self.put("detect", message.frame)

    async def start_offset(self, partition_id: PartitionId) -> int:
        return 0

    async def end_offsets(
        self, partition_ids: Collection[PartitionId]
    ) -> Mapping[PartitionId, int]:
        # A reader that is behind, or stuck on a dead mount, leaves the end of the events unknown.
        known = time.monotonic() - self.read_to_end_at < _FEED_LATE_S
        return {
            partition_id: self._sent[partition_id.stage]
            for partition_id in partition_ids
            if known or partition_id.stage == "detect"
        }

    async def rewind(self, partition_id: PartitionId, offset: int) -> bool:
        return False

    async def commit(self, partition_id: PartitionId, offset: int) -> None:
        """Nothing outlives the process, so there is nothing to resume."""


class LocalAgents:
    """Both agents, fed by the caller. Build it inside the running loop."""

    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        observers: Observers,
        rules_for: Callable[[str], Rules] | None = None,
    ) -> None:
        self._bus = MemoryBus()
        self.pipeline = Pipeline(self._bus, store, settings, observers, rules_for)
        self._poll_s = settings.poll_s
        self._started = asyncio.Event()

    async def feed(self, batches: list[Batch], behind: bool = False) -> None:
        """Hand over the result of one poll, even an empty one. Waits while the agents are busy."""
        await self._started.wait()
        for batch in batches:
            await self._bus.put("join", BATCHES.encode(batch))
        if not behind:
            self._bus.read_to_end_at = time.monotonic() + self._poll_s

    async def run(self) -> None:
        """Run until cancelled."""
        app = self._bus.app
        try:
            await app.start()
            app.flow_control.resume()  # On Kafka, the first assignment does this.
            self.pipeline.assign(PartitionId(stage, 0) for stage in _STAGES)
            self._started.set()
            await self.pipeline.run()
        finally:
            await app.stop()
