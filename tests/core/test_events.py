import subprocess
import sys

import msgspec
import orjson
import pytest

from rankwatch.events import Begin, Event, Meta
from rankwatch.limits import MAX_NAME_CHARS, MAX_WORLD


def decode(**record):
    return msgspec.json.decode(orjson.dumps({"ts": 1, **record}), type=Event)


def test_a_native_line_is_an_event_and_unknown_keys_are_ignored():
    event = decode(ev="B", id=2, cat="coll", name="barrier", group="world", seq=0, later=True)
    assert event == Begin(ts=1, id=2, cat="coll", name="barrier", group="world", seq=0)


@pytest.mark.parametrize(
    "record",
    [
        {"ev": "E", "id": -1},
        {"ev": "E", "id": 1, "ts": 2**63},
        {"ev": "meta", "v": 1, "rank": MAX_WORLD},
        {"ev": "B", "id": 1, "cat": "phase", "name": "x" * (MAX_NAME_CHARS + 1)},
        {"ev": "group", "group": "g", "ranks": [-1]},
        {"ev": "group", "group": "g", "ranks": [MAX_WORLD]},
        {"ev": "group", "group": "g", "ranks": [[0, 8, 0]]},
        {"ev": "group", "group": "g", "ranks": [[0, MAX_WORLD, 1]] * 2},
    ],
)
def test_values_out_of_bounds_are_refused(record):
    with pytest.raises(msgspec.ValidationError):
        decode(**record)


def test_only_a_new_proc_is_a_new_process():
    def process(ts, proc):
        return Meta(ts=ts, v=1, rank=0, host="a", pid=7, proc=proc).process

    assert process(1, "x") == process(2, "x") != process(2, "y")
    assert process(1, None) != process(2, None)


def test_decoders_survive_a_garbage_collection():
    # msgspec 0.22 segfaults on a union of a constrained int and a fixed-length tuple.
    program = "import gc, rankwatch.wire; gc.collect()"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
