"""The short cut for blocking calls must leave a process exactly as the long way does."""

import gzip
import random

import msgspec
import pytest
from msgspec.structs import replace

from lab.playback import DATA
from rankwatch.events import Begin, End, Event
from rankwatch.streams.join.blocking import take_blocking_calls
from rankwatch.streams.join.state import ProcessState

RECORDING = sorted((DATA / "slow30-3d").glob("*.jsonl.gz"))


def recorded(rank):
    text = gzip.decompress(RECORDING[rank].read_bytes())
    meta, *events = msgspec.json.Decoder(Event).decode_lines(text)
    return meta, events[:1200]


def damage(events, dice):
    at = dice.randrange(len(events) - 3)
    event = events[at]
    match dice.randrange(7):
        case 0:
            del events[at]
        case 1:
            events.insert(at + dice.randrange(4), event)
        case 2:
            events.insert(at + dice.randrange(4), events.pop(at))
        case 3:
            events[at] = replace(event, ts=event.ts + dice.randrange(-(10**8), 10**8))
        case 4 if type(event) is End:
            events[at] = replace(event, **dice.choice([{"error": "timeout"}, {"dur_ns": 1000}]))
        case 5 if type(event) is Begin:
            events[at] = replace(
                event,
                **dice.choice(
                    [{"seq": 3}, {"seq": None}, {"name": "x"}, {"bytes": 1}, {"dtype": "x"}]
                ),
            )
        case 6 if type(event) is Begin:
            events[at] = replace(event, cat="opaque")


@pytest.mark.parametrize("seed", range(24))
def test_both_ways_give_the_same_state(seed):
    dice = random.Random(seed)
    meta, events = recorded(seed % len(RECORDING))
    for _ in range(seed):
        damage(events, dice)
    short, long = ProcessState.start(meta), ProcessState.start(meta)
    while events:
        size = dice.randrange(1, 40)
        chunk, events = events[:size], events[size:]
        short.feed(chunk)
        long.apply(chunk)
        assert short == long


def test_most_of_a_recorded_job_takes_the_short_cut():
    meta, events = recorded(2)
    process = ProcessState.start(meta)
    process.apply(events[:200])
    others = 0
    for event in take_blocking_calls(process, iter(events[200:])):
        process.apply([event])
        others += 1
    assert others < len(events[200:]) / 5
