"""The agents on Kafka: one member of the workers' consumer group."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator, Mapping
from typing import Any, TypeVar, cast

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition  # type: ignore[import-untyped]
from aiokafka.errors import KafkaError, MessageSizeTooLargeError  # type: ignore[import-untyped]
from faust.exceptions import ProducerSendError
from faust.types import TP
from faust.types.auth import CredentialsT

from rankwatch.errors import ServiceError
from rankwatch.ports import StateStore
from rankwatch.rules import Rules
from rankwatch.security import kafka_security
from rankwatch.settings import Settings
from rankwatch.streams.agents.bus import App, Incoming, Outgoing, PartitionId, Stage, TooLargeError
from rankwatch.streams.agents.fetching import (
    FETCH_BYTES,
    Bundle,
    allow_repeats,
    deliver_bundles,
    shorten_long_polls,
)
from rankwatch.streams.agents.health import describe
from rankwatch.streams.agents.pipeline import Pipeline
from rankwatch.streams.agents.tasks import first_to_end
from rankwatch.streams.agents.watchdog import Watchdog

log = logging.getLogger(__name__)

T = TypeVar("T")
_ANSWER_S = 5
_STILL_S = 10
_NOT_JOINED = "it has not joined the consumer group"


class KafkaBus:
    """Faust's consumer and producer, and a second connection that asks where partitions end.

    Faust's own end offsets come from its last fetch, so they stand still in an outage and when
    its consumer is stuck.
    """

    def __init__(
        self, settings: Settings, servers: list[str], detect_partitions: int, session_s: float
    ) -> None:
        self.detect_partitions = detect_partitions
        security = kafka_security(settings)
        self.app: faust.App = App(
            f"{settings.prefix}.workers",
            broker=[f"kafka://{server}" for server in servers],
            broker_client_id="rankwatch-worker",
            broker_credentials=_credentials(security),
            broker_session_timeout=session_s,
            broker_heartbeat_interval=session_s / 10,
            broker_rebalance_timeout=max(30, session_s),
            broker_request_timeout=max(40, session_s),
            consumer_auto_offset_reset="earliest",
            consumer_max_fetch_size=FETCH_BYTES,
            producer_acks=-1,
            producer_linger=0.005,
            producer_request_timeout=10,
            stream_recovery_delay=0,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
        )
        self.probe = AIOKafkaConsumer(
            bootstrap_servers=servers, client_id="rankwatch-probe", **security
        )
        self._topics: dict[Stage, str] = {
            "join": settings.events_topic,
            "detect": settings.windows_topic,
        }
        self._in_order = asyncio.Lock()

    def channel(self, stage: Stage) -> faust.ChannelT[Any]:
        # Without acks Faust commits nothing; a partition commits after its snapshot.
        return self.app.topic(
            self._topics[stage], key_serializer="raw", value_serializer="raw", acks=False
        )

    def partition_id(self, tp: TP) -> PartitionId:
        return PartitionId("join" if tp.topic == self._topics["join"] else "detect", tp.partition)

    def messages(self, event: faust.EventT[Any]) -> Iterator[Incoming]:
        message = event.message
        for offset, frame in cast(Bundle, message.value):
            if message.generation_id != self.app.consumer_generation_id:
                return
            yield message.partition, offset, frame

    async def send(self, message: Outgoing) -> None:
        frame, key, partition = message
        try:
            async with self._in_order:  # Sends that wait on a full batch could be reordered.
                delivery = await self.app.producer.send(
                    self._topics["detect"], key, frame, partition, None, None
                )
            await delivery
        except (KafkaError, ProducerSendError, OSError) as error:
            if isinstance(error.__cause__ or error, MessageSizeTooLargeError):
                raise TooLargeError from None
            raise ServiceError(f"cannot send to Kafka: {describe(error)}") from None

    async def start_offset(self, partition_id: PartitionId) -> int:
        tp = self._tp(partition_id)
        async with answering():
            committed = await self._in_consumer(self._consumer.committed(tp))
            first: int = (await self.probe.beginning_offsets([tp]))[tp]
            end: int = (await self.probe.end_offsets([tp]))[tp]
        return committed if committed is not None and first <= committed <= end else first

    async def end_offsets(
        self, partition_ids: Collection[PartitionId]
    ) -> Mapping[PartitionId, int]:
        async with answering():
            ends = await self.probe.end_offsets(
                [self._tp(partition_id) for partition_id in partition_ids]
            )
        return {self.partition_id(tp): end for tp, end in ends.items()}

    async def rewind(self, partition_id: PartitionId, offset: int) -> bool:
        async def seek() -> None:
            self._consumer.seek(self._tp(partition_id), offset)

        async with answering():
            await self._in_consumer(seek())
        return True

    async def commit(self, partition_id: PartitionId, offset: int) -> None:
        # Faust's own commit crashes the app on any error, and cannot be given up in an outage.
        async with answering():
            await self._in_consumer(self._consumer.commit({self._tp(partition_id): offset}))

    def hasten(self) -> None:
        """Call it once the consumer has joined its group."""
        shorten_long_polls(self._consumer)

    def _tp(self, partition_id: PartitionId) -> TopicPartition:
        return TopicPartition(self._topics[partition_id.stage], partition_id.partition)

    @property
    def _thread(self) -> Any:
        return self.app.consumer._thread  # type: ignore[attr-defined]

    @property
    def _consumer(self) -> AIOKafkaConsumer:
        return self._thread._ensure_consumer()

    async def _in_consumer(self, call: Coroutine[Any, Any, T]) -> T:
        loop = self._thread.thread_loop
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, loop))


def _credentials(security: Mapping[str, Any]) -> CredentialsT | None:
    context = security.get("ssl_context")
    if "sasl_mechanism" in security:
        return faust.SASLCredentials(
            username=security["sasl_plain_username"],
            password=security["sasl_plain_password"],
            mechanism=security["sasl_mechanism"],
            ssl_context=context,  # Given to the app instead, it is ignored.
        )
    return faust.SSLCredentials(context) if context else None


@contextlib.asynccontextmanager
async def answering(within_s: float | None = _ANSWER_S) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(within_s):
            yield
    except (KafkaError, OSError) as error:
        raise ServiceError(f"Kafka does not answer: {describe(error)}") from None


class Worker:
    """Both agents, on the partitions that Kafka assigns. Build it inside the running loop.

    Others take over `session_s` after it dies. It ends the process when it has not consumed for
    `patience_s` although Kafka and Redis answer.
    """

    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        servers: list[str],
        detect_partitions: int,
        rules_for: Callable[[str], Rules] | None = None,
        *,
        session_s: float = 10,
        patience_s: float = 60,
    ) -> None:
        self._bus = KafkaBus(settings, servers, detect_partitions, session_s)
        self._app = self._bus.app
        self.pipeline = Pipeline(self._bus, store, settings, rules_for=rules_for)
        self._watchdog = Watchdog(patience_s)
        self._joined = False
        self._stopping = False
        self._unready: str | None = _NOT_JOINED
        self._app.on_partitions_revoked.connect(self._on_revoked)
        self._app.on_partitions_assigned.connect(self._on_assigned)

    async def run(self) -> None:
        """Run until cancelled, then save every partition and leave the group."""
        with self._watchdog:
            try:
                async with answering(None):
                    await self._bus.probe.start()
                await first_to_end(self._guard(), self.pipeline.run(), self._consume())
            finally:
                with contextlib.suppress(ServiceError):
                    async with answering():
                        await self._bus.probe.stop()
                        await self._app.stop()

    def why_stalled(self) -> str | None:
        """Why it has stopped consuming although Kafka and Redis answer. Any thread may ask."""
        return self._watchdog.overdue

    def why_unready(self) -> str | None:
        """Why it is not consuming, an outage included. Any thread may ask."""
        return "it is stopping" if self._stopping else self.why_stalled() or self._unready

    async def _consume(self) -> None:
        allow_repeats(self._app.consumer)
        deliver_bundles(self._app.consumer)
        try:
            async with answering(None):
                await self._app.start()
            await self._app.wait_until_stopped()
        finally:
            self._stopping = True
        reason = describe(self._app.crash_reason) if self._app.crash_reason else "no reason given"
        raise ServiceError(f"the Kafka consumer stopped ({reason}): start the worker again")

    async def _on_revoked(self, *_: Any, **__: Any) -> None:
        self._joined = False
        await self.pipeline.release()

    async def _on_assigned(self, *_: Any, **__: Any) -> None:
        await self.pipeline.release()
        if self._stopping:
            return
        self._bus.hasten()
        partition_ids = sorted(self._bus.partition_id(tp) for tp in self._app.consumer.assignment())
        self.pipeline.assign(partition_ids)
        self._joined = True
        joins = [
            partition_id.partition for partition_id in partition_ids if partition_id.stage == "join"
        ]
        detects = [
            partition_id.partition
            for partition_id in partition_ids
            if partition_id.stage == "detect"
        ]
        log.info("working on events partitions %s and windows partitions %s", joins, detects)

    async def _guard(self) -> None:
        while True:
            fault = self._fault()
            self._watchdog.report(fault)
            self._unready = "Kafka or Redis does not answer" if self.pipeline.in_outage else fault
            await asyncio.sleep(0.5)

    def _fault(self) -> str | None:
        if self.pipeline.in_outage:
            return None
        if not self._joined:
            return _NOT_JOINED
        for partition in self.pipeline.partitions:
            if time.monotonic() - partition.moved_at > _STILL_S:
                return f"{partition.id} stands still"
        return None
