"""The faults. Each breaks a part of the rig, calls `trial.struck()`, and puts the part back.

The part counts as repaired when the fault returns, or earlier if it calls `trial.mended()`.
"""

import signal
import time
from contextlib import closing
from functools import partial

import redis
import zstandard
from kafka import KafkaProducer

from lab.chaos.rig import PATIENCE_S
from lab.processes import wait_until
from rankwatch.batches import Batch
from rankwatch.limits import MAX_LINE_BYTES, MAX_UNPACKED_MESSAGE_BYTES
from rankwatch.producers.kafka.client import client_options
from rankwatch.sinks.redis.layout import Keys
from rankwatch.windows import Pulse
from rankwatch.wire import BATCHES, WINDOWS

BAD_LINES = [
    b"{not json",
    b'{"ev":"B","ts":"soon","id":1}',
    b'{"ev":"group","ts":1,"group":"world","ranks":[[0,99999999999,1]]}',
    b'{"ev":"B","ts":1,"name":"' + b"x" * MAX_LINE_BYTES + b'"}',
]
_HEADER_BYTES = 4


def kill_tailer(rig, trial, index=1):
    rig.tailers[index].reap()
    trial.struck()
    time.sleep(rig.outage_s)
    rig.restart_tailer(index)


def kill_worker(rig, trial):
    rig.remove_worker(rig.cluster.judge_of(trial.doomed.name), kill=True)
    trial.struck()
    trial.mended()
    rig.add_worker()
    rig.cluster.await_balance()


def join_and_leave(rig, trial):
    rig.add_worker()
    trial.struck()
    rig.cluster.await_balance()
    rig.remove_worker(rig.cluster.judge_of(trial.doomed.name))
    trial.mended()
    rig.cluster.await_balance()


def freeze_worker(rig, trial):
    """It wakes with stale state, after the other worker has announced the hang in its place."""
    cluster = rig.cluster
    frozen = cluster.judge_of(trial.doomed.name)
    frozen.send_signal(signal.SIGSTOP)
    cluster.workers.remove(frozen)
    try:
        trial.struck()
        await_announcement(rig, trial)
        cluster.await_balance()
    finally:
        frozen.send_signal(signal.SIGCONT)
        cluster.workers.append(frozen)
    cluster.await_balance()


def rolling_restart(rig, trial):
    """The hang is announced by the old workers, and resolved by the new ones."""
    trial.struck()
    await_announcement(rig, trial)
    for worker in list(rig.cluster.workers):
        rig.add_worker()
        rig.remove_worker(worker)
        rig.cluster.await_balance()
    trial.doomed.finish()
    title = f"Resolved: hang in {trial.doomed.name}"
    wait_until(lambda: any(title in post.text for post in rig.slack.messages), PATIENCE_S, title)


def kafka_down(rig, trial, seconds=None):
    rig.kafka.kill()
    trial.struck()
    time.sleep(seconds or rig.outage_s)
    rig.kafka.start()


def restart_redis(rig, trial):
    rig.redis.kill()
    trial.struck()
    time.sleep(rig.outage_s)
    rig.redis.start()


def wipe_redis(rig, trial):
    """Ends when the workers have saved everything again, so that one may die without loss."""
    rig.services.erase_redis()
    trial.struck()
    rig.redis.start()
    trial.mended()
    keys, partitions = Keys(rig.cluster.settings), range(rig.cluster.settings.partitions)
    states = [keys.state(stage, number) for stage in ("join", "detect") for number in partitions]
    with redis.Redis.from_url(rig.redis.url) as client:
        wait_until(
            lambda: all(client.hexists(state, "snapshot") for state in states),
            PATIENCE_S,
            "new snapshots",
        )
    wait_until(lambda: all(map(rig.status, rig.jobs.all)), PATIENCE_S, "every job to be shown")


def wipe_redis_and_kill_workers(rig, trial):
    """No copy of the state is left. This is the one fault that loses spans."""
    for worker in list(rig.cluster.workers):
        rig.remove_worker(worker, kill=True)
    rig.services.erase_redis()
    trial.struck()
    rig.redis.start()
    rig.add_worker()
    rig.add_worker()
    rig.cluster.await_balance()


def slack_down(rig, trial):
    """Until the alert has been tried, and tried again."""
    rig.slack.outage, before = True, len(rig.slack.requests)
    trial.struck()
    wait_until(lambda: len(rig.slack.requests) >= before + 2, PATIENCE_S, "two tries at Slack")
    rig.slack.outage = False


def start_without(service, rig, trial):
    """A worker and a tailer start while `kafka` or `redis` is absent."""
    server = getattr(rig, service)
    rig.remove_worker(rig.cluster.judge_of(trial.doomed.name))
    server.kill()
    rig.tailers[0].reap()
    trial.struck()
    rig.restart_tailer(0)
    worker = rig.add_worker()
    wait_until(lambda: "waiting" in worker.err, PATIENCE_S, f"the worker to miss {service}")
    server.start()
    trial.mended()
    rig.cluster.await_balance()


def bad_messages(rig, trial):
    """Each kind goes to every partition of both topics."""
    settings = rig.cluster.settings
    samples = {
        settings.events_topic: BATCHES.encode(Batch(trial.doomed.name, "node-0")),
        settings.windows_topic: WINDOWS.encode(Pulse([])),
    }
    with closing(KafkaProducer(**client_options(settings))) as producer:
        sends = [
            producer.send(topic, value=frame, partition=partition)
            for topic, sample in samples.items()
            for frame in spoiled(sample)
            for partition in range(settings.partitions)
        ]
        for send in sends:
            send.get(timeout=PATIENCE_S)
    trial.struck()


def spoiled(frame):
    """A corrupt, an oversized and a newer form of a message."""
    header, body = frame[:_HEADER_BYTES], frame[_HEADER_BYTES:]
    return [
        frame[:-1] + bytes([frame[-1] ^ 1]),
        header + zstandard.compress(bytes(MAX_UNPACKED_MESSAGE_BYTES + 1)),
        header[:-1] + bytes([header[-1] + 1]) + body,
    ]


def flood(rig, trial):
    """A neighbour on the same tailers has a backlog, and steps 200 times as often."""
    job = rig.jobs.start("flood", step_s=0.001, past_steps=5000, ranks_per_host=1)
    trial.jobs.append(job)
    trial.struck()
    time.sleep(rig.outage_s)
    job.finish()


def bad_data(rig, trial):
    job = rig.jobs.start("garbled")
    trial.jobs.append(job)
    job.scribble(BAD_LINES)
    trial.struck()


def await_announcement(rig, trial):
    """For a fault that the pipeline must get round. Its time to do so runs from here."""
    trial.mended()
    rig.settle(lambda: rig.announcements(trial.doomed))


SURVIVABLE = {
    "kill tailer 0": (partial(kill_tailer, index=0), {"tailer 0"}),
    "kill tailer 1": (partial(kill_tailer, index=1), {"tailer 1"}),
    "kill worker": (kill_worker, {"workers"}),
    "join and leave": (join_and_leave, {"workers"}),
    "freeze worker": (freeze_worker, {"workers"}),
    "rolling restart": (rolling_restart, {"workers"}),
    "Kafka down": (kafka_down, {"kafka"}),
    "restart Redis": (restart_redis, {"redis"}),
    # A wipe takes the unsent alerts, and leaves the workers with the only copy of the state.
    "wipe Redis": (wipe_redis, {"redis", "workers", "slack"}),
    "Slack down": (slack_down, {"slack"}),
    "start without Kafka": (partial(start_without, "kafka"), {"kafka", "workers", "tailer 0"}),
    "start without Redis": (partial(start_without, "redis"), {"redis", "workers", "tailer 0"}),
    "bad messages": (bad_messages, {"kafka"}),
    "flood": (flood, {"flood"}),
    "bad data": (bad_data, {"bad data"}),
}
"""The faults that must lose nothing, each with the parts that it needs to itself."""
