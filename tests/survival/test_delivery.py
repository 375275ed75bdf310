"""Messages that go missing between Kafka and a partition."""

import asyncio
import contextlib

from aiokafka import AIOKafkaProducer
from msgspec.structs import replace

from rankwatch.producers.kafka import ensure_topics
from rankwatch.settings import Settings
from rankwatch.sinks.connection import connect
from rankwatch.sinks.queries import Queries
from rankwatch.sinks.store import RedisStore
from rankwatch.streams.agents.kafka import KafkaBus, Worker
from rankwatch.wire import BATCHES
from tests.support.live_job import SPANS, stuck_job, until

JOBS = [f"job-{number}" for number in range(100)]


def test_messages_that_the_consumer_discards_are_read_again(
    kafka, redis_server, prefix, monkeypatch
):
    settings = Settings(kafka=kafka.address, redis=redis_server.url, prefix=prefix, partitions=1)
    ensure_topics(settings)
    locate, to_discard = KafkaBus.locate, {0, 1, 50}

    def as_in_a_rebalance(bus, event):
        if event.message.topic == settings.events_topic and event.message.offset in to_discard:
            to_discard.remove(event.message.offset)
            return None
        return locate(bus, event)

    monkeypatch.setattr(KafkaBus, "locate", as_in_a_rebalance)

    async def scenario():
        async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as producer:
            for name in JOBS:
                frame = BATCHES.encode(replace(stuck_job(0), job=name))
                await producer.send(settings.events_topic, frame)
        async with connect(settings) as client:
            queries = Queries(client, settings)
            worker = Worker(settings, RedisStore(client, settings), [settings.kafka], 1)
            task = asyncio.create_task(worker.run())
            try:
                await until(lambda: queries.job(JOBS[-1]), "the last job")
            finally:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task
            return (await queries.jobs(limit=len(JOBS))).items, worker.pipeline.health

    jobs, health = asyncio.run(scenario())

    assert {job.job: job.spans for job in jobs} == dict.fromkeys(JOBS, SPANS)
    assert (to_discard, health.missed) == (set(), 0)
