"""Writing native traces by hand, and receiving what a producer makes of them."""

from collections import defaultdict

import orjson
from kafka import KafkaConsumer, TopicPartition

from rankwatch.events import Begin
from rankwatch.producers.tailer import Tailer
from rankwatch.streams.join.calls import Calls
from rankwatch.units import SECOND
from rankwatch.wire import BATCHES


def line(ev, ts=1, **fields):
    return orjson.dumps({"ev": ev, "ts": ts, **fields}) + b"\n"


def header(rank=0, **fields):
    meta = {"v": 1, "rank": rank, "proc": f"p{rank}", "job": "job", "host": "host", **fields}
    return line("meta", **meta) + line("group", group="world", ranks=[[0, 4, 1]])


def begins(start, stop):
    return b"".join(line("B", 10 + n, id=n, cat="phase", name="data") for n in range(start, stop))


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


class Receiver:
    """Drops repeats by file and position, as the workers do, and refuses gaps."""

    def __init__(self):
        self.batches = []
        self.events = defaultdict(list)
        self.repeats = 0
        self._counts = defaultdict(int)

    def take(self, batches):
        self.batches += batches
        for chunk in (chunk for batch in batches for chunk in batch.chunks):
            if chunk.columns:
                calls = Calls(chunk.columns, chunk.events)
                chunk.events, chunk.columns = calls.events(0, len(calls)), None
            if not chunk.events:
                continue
            key = chunk.meta.process, chunk.file
            assert chunk.first <= self._counts[key], "events were left out"
            fresh = chunk.events[self._counts[key] - chunk.first :]
            self.repeats += len(chunk.events) - len(fresh)
            self._counts[key] += len(fresh)
            self.events[chunk.meta.rank] += fresh
        return batches

    def ids(self, rank=0):
        return [event.id for event in self.events[rank] if isinstance(event, Begin)]


class Bench(Receiver):
    """A tailer that is polled by hand, on a clock that is moved by hand."""

    def __init__(self, paths, **options):
        super().__init__()
        self.now_ns = 0
        self._paths, self._options = paths, options
        self._start()

    def _start(self):
        self.tailer = Tailer(self._paths, clock=lambda: self.now_ns, **self._options)

    def restart(self, save=True):
        if save:
            self.tailer.save(self.tailer.checkpoint())
        self.tailer.close()
        self._start()

    def poll(self, after_s=1, gather=False):
        self.now_ns += int(after_s * SECOND)
        return self.take(self.tailer.poll(gather))

    def chunks(self, after_s=1):
        return [chunk for batch in self.poll(after_s) for chunk in batch.chunks]

    def drain(self):
        self.poll()
        while self.tailer.behind:
            self.poll(0)


class Topic(Receiver):
    """Reads the events topic from its start."""

    def __init__(self, settings):
        super().__init__()
        self.messages = []
        self._consumer = KafkaConsumer(
            bootstrap_servers=settings.kafka, auto_offset_reset="earliest", fetch_max_wait_ms=50
        )
        self._consumer.assign(
            [TopicPartition(settings.events_topic, n) for n in range(settings.partitions)]
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._consumer.close()

    def read(self):
        for messages in self._consumer.poll(timeout_ms=100).values():
            self.messages += messages
            self.take([BATCHES.decode(message.value) for message in messages])
        return self
