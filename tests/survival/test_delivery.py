"""Messages that go missing between Kafka and a partition."""

import asyncio
import contextlib
import random

from aiokafka import AIOKafkaProducer
from msgspec.structs import replace

from rankwatch.batches import Batch, Chunk, Skips
from rankwatch.events import Begin, End, Meta
from rankwatch.producers.kafka.client import ensure_topics
from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.queries import Queries
from rankwatch.sinks.redis.store import RedisStore
from rankwatch.streams.agents.fetching import FETCH_BYTES
from rankwatch.streams.agents.kafka import KafkaBus
from rankwatch.streams.agents.worker import Worker
from rankwatch.wire import BATCHES
from tests.support.live_job import SPANS, stuck_job, until


def judged(settings, frames, enough):
    """The jobs, as soon as they are `enough`, and the health of a worker that finds a backlog.

    `frames` are pairs of a partition and a message.
    """
    ensure_topics(settings)

    async def scenario():
        async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as producer:
            for partition, frame in frames:
                await producer.send(settings.events_topic, frame, partition=partition)
        async with connect(settings) as client:
            queries = Queries(client, settings)

            async def result():
                jobs = (await queries.jobs(limit=len(frames))).items
                return enough(jobs) and jobs

            store = RedisStore(client, settings)
            worker = Worker(settings, store, [settings.kafka], settings.partitions)
            task = asyncio.create_task(worker.run())
            try:
                return await until(result, "the jobs"), worker.pipeline.health
            finally:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task

    return asyncio.run(scenario())


def spans_of_each(settings, batches):
    frames = [(n % settings.partitions, BATCHES.encode(batch)) for n, batch in enumerate(batches)]
    jobs, health = judged(settings, frames, lambda jobs: len(jobs) == len(batches))
    return {job.spans for job in jobs}, health


def test_messages_that_the_consumer_discards_are_read_again(
    kafka, redis_server, prefix, monkeypatch
):
    settings = Settings(kafka=kafka.address, redis=redis_server.url, prefix=prefix, partitions=1)
    messages, to_discard = KafkaBus.messages, {0, 1, 150}

    def as_in_a_rebalance(bus, event):
        for message in messages(bus, event):
            if event.message.topic == settings.events_topic and message.offset in to_discard:
                to_discard.remove(message.offset)
            else:
                yield message

    monkeypatch.setattr(KafkaBus, "messages", as_in_a_rebalance)
    batches = [replace(stuck_job(0), job=f"job-{number}") for number in range(300)]

    spans, health = spans_of_each(settings, batches)

    assert spans == {SPANS}
    assert (to_discard, health.missed) == (set(), 0)


def test_messages_larger_than_a_fetch_come_from_every_partition(kafka, redis_server, prefix):
    settings = Settings(kafka=kafka.address, redis=redis_server.url, prefix=prefix, partitions=4)
    noise = Skips("file", 1, [random.Random(0).randbytes(2 * FETCH_BYTES).hex()])
    batches = [
        replace(stuck_job(0), job=f"job-{number}", skips=[noise] if number % 3 else [])
        for number in range(12)
    ]

    spans, health = spans_of_each(settings, batches)

    assert spans == {SPANS}
    assert (health.missed, health.set_aside) == (0, 0)


def test_a_hang_is_named_while_another_jobs_flood_fills_the_worker(kafka, redis_server, prefix):
    settings = Settings(kafka=kafka.address, redis=redis_server.url, prefix=prefix, partitions=2)
    calls = [Begin(n, n, "coll", "all_reduce", "world", n, bytes=n) for n in range(10_000)]
    events = [event for call in calls for event in (call, End(call.ts, call.id))]
    flood = [
        (0, BATCHES.encode(Batch("flood", "h", [Chunk(Meta(0, 1, proc=f"{n}"), "f", 0, events)])))
        for n in range(400)
    ]

    def is_named(jobs):
        return len(jobs) == 2 and jobs[0].state == "hung"

    (hung, flooding), _ = judged(settings, [*flood, (1, BATCHES.encode(stuck_job(7)))], is_named)

    assert (hung.job, hung.incidents[0].culprits) == ("stuck", [1])
    assert 0 < flooding.spans < len(flood) * len(calls)
