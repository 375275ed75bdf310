"""Messages that go missing between Kafka and a partition."""

import asyncio
import contextlib
import random

from aiokafka import AIOKafkaProducer
from msgspec.structs import replace

from rankwatch.batches import Skips
from rankwatch.producers.kafka import ensure_topics
from rankwatch.settings import Settings
from rankwatch.sinks.connection import connect
from rankwatch.sinks.queries import Queries
from rankwatch.sinks.store import RedisStore
from rankwatch.streams.agents.fetching import FETCH_BYTES
from rankwatch.streams.agents.kafka import KafkaBus, Worker
from rankwatch.wire import BATCHES
from tests.support.live_job import SPANS, stuck_job, until


def judged(settings, batches):
    """Each job's spans, and the worker's health, once it has read what waited in Kafka."""
    ensure_topics(settings)

    async def scenario():
        async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as producer:
            for number, batch in enumerate(batches):
                frame, partition = BATCHES.encode(batch), number % settings.partitions
                await producer.send(settings.events_topic, frame, partition=partition)
        async with connect(settings) as client:
            queries = Queries(client, settings)

            async def all_jobs():
                jobs = (await queries.jobs(limit=len(batches))).items
                return len(jobs) == len(batches) and {job.job: job.spans for job in jobs}

            store = RedisStore(client, settings)
            worker = Worker(settings, store, [settings.kafka], settings.partitions)
            task = asyncio.create_task(worker.run())
            try:
                return await until(all_jobs, "every job"), worker.pipeline.health
            finally:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task

    return asyncio.run(scenario())


def test_messages_that_the_consumer_discards_are_read_again(
    kafka, redis_server, prefix, monkeypatch
):
    settings = Settings(kafka=kafka.address, redis=redis_server.url, prefix=prefix, partitions=1)
    messages, to_discard = KafkaBus.messages, {0, 1, 150}

    def as_in_a_rebalance(bus, event):
        for partition, offset, frame in messages(bus, event):
            if event.message.topic == settings.events_topic and offset in to_discard:
                to_discard.remove(offset)
            else:
                yield partition, offset, frame

    monkeypatch.setattr(KafkaBus, "messages", as_in_a_rebalance)
    batches = [replace(stuck_job(0), job=f"job-{number}") for number in range(300)]

    spans, health = judged(settings, batches)

    assert set(spans.values()) == {SPANS}
    assert (to_discard, health.missed) == (set(), 0)


def test_messages_larger_than_a_fetch_come_from_every_partition(kafka, redis_server, prefix):
    settings = Settings(kafka=kafka.address, redis=redis_server.url, prefix=prefix, partitions=4)
    noise = Skips("file", 1, [random.Random(0).randbytes(2 * FETCH_BYTES).hex()])
    batches = [
        replace(stuck_job(0), job=f"job-{number}", skips=[noise] if number % 3 else [])
        for number in range(12)
    ]

    spans, health = judged(settings, batches)

    assert set(spans.values()) == {SPANS}
    assert (health.missed, health.set_aside) == (0, 0)
