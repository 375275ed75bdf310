"""Events that are valid one by one, and absurd together, through the whole path."""

import math
from collections import Counter

import pytest
from msgspec.structs import replace

from rankwatch import events as ev
from rankwatch.limits import MAX_NAME_CHARS
from rankwatch.units import SECOND
from tests.robustness.path import WholePath
from tests.support.records import EPOCH

COUNTS = [0, 1, 2, 3, 1000, EPOCH, 2**62 - 1, 2**62]
SIGNED = [*COUNTS, -1, -(2**62)]
RANKS = [0, 1, 2, 3, 70]
NAMES = ["", "world", "pair", "send", "recv", "all_reduce", "data", "eval", "<!here>\x1b\0"]
NAMES += ["é" * MAX_NAME_CHARS, "stack", "network", "error", "tensor_active", "kernel_hang"]
GAPS = ["begins", "ends", "calls", "history", "records", "times"]
_BY_FIELDS = {
    "ts id": COUNTS,
    "seq bytes dur_ns waited_ns attempt": [*COUNTS, None],
    "step code reached pid": [*SIGNED, None],
    "peer index rank": [*RANKS, None],
    "name group kind text reason device": NAMES,
    "dtype error host proc": [*NAMES, None],
    "size world": [1, 2, 4, 100, None],
    "signal": [*SIGNED, 9, 15, "", "term", None],
    "cat": ["coll", "p2p", "step", "phase", "opaque", "call", "net", "other"],
    "ranks": [[], [0], [70], [1, 1], [(3, 0, 1)], [(0, 100, 2)]],
    "value": [0.0, 1.0, -1.0, 1e308, math.inf, -math.inf, math.nan],
    "source": ["native", "other", "pod", ""],
    "gaps": [(), tuple(GAPS), *((gap,) for gap in GAPS)],
    "enqueues": [True, False],
}
ODD = {field: values for fields, values in _BY_FIELDS.items() for field in fields.split()}
RARE = [
    ev.Exit(0, 1),
    ev.Off(0),
    ev.Cancel(0, 0),
    ev.Timeout(0),
    ev.Heartbeat(0),
    ev.Note(0, "network", "text", ["detail"]),
    ev.Gauge(0, "tensor_active", "0", 0.0),
    ev.Group(0, "pair", [], 2, 0),
]


def odd(event, random):
    field = random.choice([name for name in event.__struct_fields__ if name in ODD])
    return replace(event, **{field: random.choice(ODD[field])})


class Writer:
    """A rank that runs an ordinary job, which the fuzzer then bends."""

    def __init__(self, rank, shape):
        self.meta = ev.Meta(EPOCH, 1, rank, "first", world=4, host=f"host-{rank // 2}")
        self.steps = self.ids = 0
        self._shape = shape
        self._held = [ev.Group(EPOCH, "world", [(0, 4, 1)])]

    def step(self, now, own_ns, whole):
        """The next step's events. Of one that is not whole, the rest comes with the next."""
        rank, seq, events = self.meta.rank or 0, self.steps, []
        calls = {
            "phase": {"name": "data"},
            "net": {"name": "send dev 0"},
            "p2p": {"name": ("send", "recv")[rank % 2], "peer": rank ^ 1, "seq": seq},
            "coll": {"name": "all_reduce", "group": "world", "seq": seq, "bytes": 8},
        }
        for n, cat in enumerate(cat for cat in calls if cat in self._shape):
            events.append(ev.Begin(now + own_ns + n, self.ids + n + 1, cat, **calls[cat]))
            took_ns = SECOND - own_ns - 9 if cat == "coll" else 1
            events.append(ev.End(now + own_ns + n + took_ns, self.ids + n + 1))
        if "step" in self._shape:
            begin = ev.Begin(now, self.ids, "step", "step", step=seq)
            events = [begin, *events, ev.End(now + SECOND, self.ids)]
        self.ids += len(events) // 2 + ("step" not in self._shape)
        self.steps += 1
        cut = len(events) if whole is None else whole
        events, self._held = self._held + events[:cut], events[cut:]
        return events


def bent(events, random, share):
    """With some events changed, lost, repeated or added."""
    result = []
    for event in events:
        if random.random() >= share:
            result.append(event)
            continue
        rare = replace(random.choice(RARE), ts=event.ts)
        changed = [odd(event, random)], [odd(odd(event, random), random)]
        result += random.choice([*changed, *changed, [], [event] * 2, [event, odd(rare, random)]])
    return result


def play(random, live):
    path = WholePath(live)
    shape = {"coll", *random.sample(["step", "step", "phase", "net", "p2p"], 3)}
    writers = [Writer(rank, shape) for rank in range(4)]
    share, slow = random.choice([0.003, 0.02, 0.1, 0.5]), random.choice(RANKS)
    for _ in range(24):
        stall, restart = random.random() < 0.1, random.random() < 0.03
        for number, writer in enumerate(writers):
            if restart:
                writer = writers[number] = Writer(number, shape)
                writer.meta = replace(writer.meta, ts=path.now, proc=str(path.now))
            if random.random() < share / 2:
                writer.meta = odd(writer.meta, random)
            own_ns = SECOND // (2 if number == slow else 10)
            events = writer.step(path.now, own_ns, random.randrange(8) if stall else None)
            news = {
                "idle_ns": random.choice(COUNTS),
                "age_ns": random.choice(COUNTS),
                "lost": random.choice([1, 2**50]),
                "behind": True,
                "goodbye": True,
            }
            news = {key: value for key, value in news.items() if random.random() < share / 4}
            path.send(writer.meta, bent(events, random, share), **news)
        path.tick()
        if stall:
            for seconds in (6, random.choice([6, 70, 4000])):
                for writer in writers:
                    path.send(writer.meta, [], idle_ns=seconds * SECOND)
                path.tick(1)
            path.take_over()
    path.take_over()
    return path.kinds


@pytest.mark.parametrize("live", [True, False], ids=["live", "replay"])
def test_absurd_events_raise_nothing_and_stay_encodable(live, rounds):
    kinds = sum((play(random, live) for random in rounds(25)), Counter())
    assert kinds.keys() >= {"hang", "mismatch", "straggler"}, "too few detectors were reached"


@pytest.mark.parametrize("cat", ["coll", "opaque", "phase", "net"])
def test_times_that_add_up_beyond_64_bits_stay_encodable(cat):
    path = WholePath()
    for step in range(8):
        for rank in range(4):
            first = 10 * step
            events = [ev.Group(0, "world", [(0, 4, 1)]), ev.Begin(0, first, "step", "step")]
            for n in range(first + 1, first + 10):
                events += [ev.Begin(0, n, cat, "data", "world", n), ev.End(2**62, n)]
            ending = [ev.End(2**62, first)] if step < 7 else []
            path.send(ev.Meta(0, 1, rank), events + ending)
        (report,) = path.tick()
        path.take_over()
    assert report.status.spans == 4 * (8 * 10 - 1)


@pytest.mark.parametrize(("name", "peer"), [("sideways", 1), ("send", None)])
def test_a_transfer_without_a_direction_or_a_peer_is_dropped(name, peer):
    path = WholePath()
    begin = ev.Begin(EPOCH, 0, "p2p", name, seq=0, peer=peer)
    path.send(ev.Meta(EPOCH, 1, 0), [begin], idle_ns=60 * SECOND)
    (report,) = path.tick()
    assert (report.status.open_spans, report.status.dropped_records) == (0, 1)
