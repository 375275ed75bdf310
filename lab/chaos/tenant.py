"""A tenant that floods, forges and claims a million ranks: `python -m lab.chaos.tenant VICTIM`.

It publishes to the Kafka of its settings, with the signing key of its own namespace.
"""

import itertools
import os
import sys
import time
from contextlib import closing

from kafka import KafkaProducer

from rankwatch.batches import Batch, Chunk
from rankwatch.events import Begin, End, Exit, Group, Heartbeat, Meta
from rankwatch.limits import MAX_WORLD
from rankwatch.producers.kafka.client import client_options
from rankwatch.settings import Settings
from rankwatch.signing import Key
from rankwatch.wire import BATCHES

RANKS = 64
EVENTS_A_SECOND = 1_500_000
"""More than a worker can join."""
_STEPS_A_BATCH, _CALLS_A_STEP = 10, 24


def flood(steps_a_batch=_STEPS_A_BATCH):
    """The batches of a healthy job, without end. Its ranks share their events, which is cheap."""
    began_ns, ids, calls = time.time_ns(), itertools.count(), itertools.count()
    metas = [
        Meta(began_ns, 1, rank, proc=f"flood/{rank}", host="theirs", world=RANKS)
        for rank in range(RANKS)
    ]
    events, sent = [Group(began_ns, "world", [(0, RANKS, 1)])], 0
    for step in itertools.count(1):
        ts = time.time_ns()
        events.append(Begin(ts, step_id := next(ids), "step", "step", step=step))
        for _ in range(_CALLS_A_STEP):
            call = Begin(ts, next(ids), "coll", "all_reduce", group="world", seq=next(calls))
            events += [call, End(ts, call.id)]
        events.append(End(ts, step_id))
        if step % steps_a_batch == 0:
            yield Batch("flood", "theirs", [Chunk(meta, "file", sent, events) for meta in metas])
            events, sent = [], sent + len(events)


def claims():
    """One rank of a job that says it has a million, and has been starting for an hour."""
    long_ago = time.time_ns() - 3600 * 10**9
    meta = Meta(long_ago, 1, 0, proc="huge", host="theirs", world=MAX_WORLD)
    events = [Group(long_ago, "world", [(0, MAX_WORLD, 1)]), Begin(long_ago, 0, "phase", "init")]
    sent = 0
    while True:
        events.append(Heartbeat(time.time_ns()))
        yield Batch("huge", "theirs", [Chunk(meta, "file", sent, events)])
        events, sent = [], sent + len(events)


def forgery(victim):
    """A crash in another namespace's job."""
    meta = Meta(time.time_ns(), 1, 0, proc="forged", host="innocent", world=1)
    return Batch(victim, "innocent", [Chunk(meta, "file", 0, [Exit(meta.ts, code=1)])])


def main(victim):
    settings = Settings(
        **{name: os.environ[f"RANKWATCH_{name.upper()}"] for name in ("kafka", "signing_key")}
    )
    key, due = Key.of_producer(settings), time.monotonic()
    with closing(KafkaProducer(**client_options(settings))) as producer:
        for batch, claim in zip(flood(), claims(), strict=True):
            forged = forgery(victim)
            for each in (batch, claim, forged):
                producer.send(settings.events_topic, key.sign(BATCHES.encode(each)), each.key)
            producer.send(settings.events_topic, BATCHES.encode(forged), forged.key)
            due += RANKS * len(batch.chunks[0].events) / EVENTS_A_SECOND
            time.sleep(max(due - time.monotonic(), 0))


if __name__ == "__main__":
    main(sys.argv[1])
