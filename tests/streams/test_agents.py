"""The stages on in-memory queues, where a test decides what fails and when."""

import asyncio
import contextlib
import queue
import time

import pytest

from rankwatch.errors import ServiceError, TooNewError
from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import embedded
from rankwatch.sinks.redis.queries import Queries
from rankwatch.sinks.redis.store import RedisStore
from rankwatch.streams.agents.watchdog import Watchdog
from rankwatch.streams.join.joiner import Joiner
from rankwatch.streams.runner import pipeline
from rankwatch.streams.runner.bus import PartitionId
from rankwatch.streams.runner.memory import MemoryBus, run_in_memory
from rankwatch.streams.runner.pipeline import Pipeline
from rankwatch.streams.runner.stages import Observers
from rankwatch.windows import Pulse
from rankwatch.wire import BATCHES, WINDOWS
from tests.support.live_job import SPANS, later, stuck_job, until

SETTINGS = Settings(snapshot_s=0.1)


class FlakyBus(MemoryBus):
    def __init__(self):
        super().__init__()
        self.read_to_end_at = float("inf")
        self.refusing = self.deaf = False
        self.delivered = []
        self.commits = {}

    @property
    def pulses(self):
        return [message.caught_up for message in self.delivered if isinstance(message, Pulse)]

    async def send(self, message):
        if self.refusing:
            raise ServiceError("no broker")
        self.delivered.append(WINDOWS.decode(message.frame))
        await super().send(message)

    async def end_offsets(self, partition_ids):
        if self.deaf:
            raise ServiceError("no broker")
        return await super().end_offsets(partition_ids)

    async def commit(self, partition_id, offset):
        self.commits[partition_id.stage] = offset


class FlakyStore(RedisStore):
    down = False

    async def write(self, *arguments):
        if self.down:
            raise ServiceError("no Redis")
        return await super().write(*arguments)


class Rig:
    def __init__(self):
        self.redis = embedded()
        self.store = FlakyStore(self.redis, SETTINGS)
        self.bus = FlakyBus()
        self.changes, self.reports = [], []
        observers = Observers(self.changes.append, self.reports.extend)
        self.pipeline = Pipeline(self.bus, self.store, SETTINGS, observers)
        self.health = self.pipeline.health

    @contextlib.asynccontextmanager
    async def running(self):
        self.pipeline.assign([PartitionId("join", 0), PartitionId("detect", 0)])
        task = asyncio.create_task(run_in_memory(self.bus, self.pipeline))
        await until(lambda: all(p.active for p in self.pipeline.partitions), "the claims")
        try:
            yield self
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def put(self, batch):
        await self.bus.put("join", BATCHES.encode(batch))

    async def all_spans(self):
        await until(lambda: self.reports and self.reports[-1].status.spans == SPANS, "all spans")


def on_rig(scenario):
    async def main():
        async with Rig().running() as rig:
            await scenario(rig)

    asyncio.run(main())


def test_unusable_messages_are_set_aside_and_logged_once(monkeypatch, caplog):
    apply = Joiner.apply

    def raising_once(*_):
        monkeypatch.setattr(Joiner, "apply", apply)
        raise KeyError("a bug")

    monkeypatch.setattr(Joiner, "apply", raising_once)

    async def scenario(rig):
        good = BATCHES.encode(stuck_job(0))
        for frame in (b"junk", good[:-5], good[:3] + b"\x63" + good[4:], good, good):
            await rig.bus.put("join", frame)
        await rig.bus.put("detect", good)
        await rig.all_spans()
        assert rig.health.set_aside == 5

    on_rig(scenario)
    assert caplog.text.count("set_aside") == 1


def test_nothing_is_committed_before_its_windows_are_acknowledged():
    async def scenario(rig):
        rig.bus.refusing = True
        await rig.put(stuck_job(0))
        await until(lambda: rig.health.kafka_errors >= 3, "retries")
        assert "join" not in rig.bus.commits
        assert rig.pipeline.in_outage

        rig.bus.refusing = False
        await rig.all_spans()
        await until(lambda: rig.bus.commits.get("join") == 1, "the commit")

    on_rig(scenario)


def test_a_pulse_names_only_partitions_that_were_just_read_to_their_end():
    async def scenario(rig):
        await until(lambda: rig.bus.pulses[-1:] == [[0]], "a pulse that names the partition")
        rig.bus.deaf = True
        await until(lambda: rig.bus.pulses[-1] == [], "a pulse that does not")

    on_rig(scenario)


def test_an_alert_outlasts_a_redis_outage():
    async def scenario(rig):
        rig.store.down = True
        batch, began = stuck_job(30), time.monotonic()
        await rig.put(batch)

        async def judged():
            await rig.put(later(batch, 30 + time.monotonic() - began))
            return rig.changes

        await until(judged, "the verdict")
        assert rig.changes[0].incident.culprits == [1]
        assert not rig.bus.commits

        rig.store.down = False
        await until(lambda: rig.redis.exists(rig.store.keys.job("stuck")), "the report")
        assert await rig.redis.xlen(rig.store.keys.outbox) == len(rig.changes)

    on_rig(scenario)


def test_a_fenced_partition_stops():
    async def scenario(rig):
        await rig.store.claim("join", 0)
        await until(lambda: rig.health.fenced, "the fence")
        assert [partition.active for partition in rig.pipeline.partitions] == [False, True]

    on_rig(scenario)


@pytest.mark.parametrize("stage", ["join", "detect"])
def test_a_damaged_snapshot_starts_its_partition_empty(stage):
    async def main():
        rig = Rig()
        await (await rig.store.claim(stage, 0)).save(b"damaged", 500)
        async with rig.running():
            await rig.put(stuck_job(0))
            await rig.all_spans()
            assert rig.health.bad_snapshots == 1

    asyncio.run(main())


@pytest.mark.parametrize(("stage", "kind"), [("join", b"J"), ("detect", b"D")])
def test_a_newer_snapshot_ends_the_worker_and_is_kept(stage, kind):
    async def main():
        rig, snapshot = Rig(), b"RW" + kind + b"\x63 from a later release"
        await (await rig.store.claim(stage, 0)).save(snapshot, 500)
        rig.pipeline.assign([PartitionId(stage, 0)])
        with pytest.raises(TooNewError, match=f"{stage} partition 0.*upgrade the workers"):
            await asyncio.wait_for(rig.pipeline.run(), 60)
        lease = await rig.store.claim(stage, 0)
        assert (lease.snapshot, lease.next_offset) == (snapshot, 500)

    asyncio.run(main())


def test_the_watchdog_gives_up_with_the_last_fault():
    reasons = queue.Queue()
    watchdog = Watchdog(0.1, reasons.put)
    watchdog.report("stuck")
    with watchdog:
        assert reasons.get(timeout=30) == "stuck"


def test_each_obstacle_to_verdicts_reaches_the_readers_of_redis(monkeypatch):
    monkeypatch.setattr(pipeline, "_LAGGING_S", 0.5)
    monkeypatch.setattr(pipeline, "_RECENT_FAILURE_S", 0.5)

    async def scenario(rig):
        async def told(text):
            workers = await Queries(rig.redis, SETTINGS).workers()
            return any(text in problem for problem in workers.problems)

        await until(lambda: rig.pipeline.flow().problem is None, "a flow")
        rig.bus.read_to_end_at = float("-inf")
        await until(lambda: told("input has been behind"), "the lag")
        rig.store.down = True
        await until(lambda: told("cannot write to Redis"), "the failing writes")
        rig.bus.refusing = True
        await rig.put(stuck_job(0))
        await until(lambda: told("cannot write windows (no broker)"), "the refusal")
        rig.bus.refusing = rig.store.down = False

    on_rig(scenario)
