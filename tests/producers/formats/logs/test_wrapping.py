"""One log behind every launcher's prefix, and as users save it."""

import msgspec
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.events import Event, Meta
from tests.support.logs import Read, call, close, init, timed_out, warning

LOG = init(0) + init(1) + call(0) + "loss 2.5\n" + call(1, "Broadcast") + timed_out(1) + close(0)
LINES = LOG.splitlines()
TIME = "2025-06-15T15:06:40.123456789Z"


def facts(read):
    fields = "cat", "name", "group", "seq", "bytes", "dtype"
    metas = [(meta.source, meta.rank, meta.host) for meta in read.metas]
    return metas, [read.calls(rank, *fields) for rank in (0, 1)], read.decoder.skipped


@pytest.mark.parametrize(
    "prefix",
    [
        "[default0]:",
        "[node-a:5]:",
        " 12: ",
        "[1,12]<stdout>:",
        "10.0.1.12: ",
        "\x1b[36m(Worker pid=4009, ip=10.0.0.1)\x1b[0m ",
        f"[pod/trainer-0/main] {TIME} ",
        f"{TIME} stdout F 0: [default1]:",
        " 9%|#    | 28/296 [29:55<4:48:08, 155.57it/s]",
    ],
)
def test_a_prefix_changes_nothing(prefix):
    assert facts(Read("".join(f"{prefix}{line}\n" for line in LINES))) == facts(Read(LOG))


@pytest.mark.parametrize(
    "data",
    [
        LOG.encode("utf-8-sig"),
        LOG.encode("utf-16"),
        LOG.replace("\n", "\r\n").encode(),
        ("Output of job 17\n\n" + LOG.replace("\n", "\n\n").rstrip()).encode(),
        LOG.replace("NCCL", "\x1b[1;31mNCCL\x1b[0m").encode(),
        LOG.replace(" - ", " \u2013 ").replace(" ", "\u00a0").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "title and blank lines", "colours", "pasted"],
)
def test_the_way_of_saving_changes_nothing(data):
    assert facts(Read(data)) == facts(Read(LOG))


def cri(text, stream="stdout"):
    return f"{TIME} {stream} {'F' if text.endswith(chr(10)) else 'P'} {text.rstrip(chr(10))}\n"


def docker(text, stream="stdout"):
    return orjson.dumps({"log": text, "stream": stream, "time": TIME}).decode() + "\n"


@pytest.mark.parametrize("record", [cri, docker])
def test_partial_container_lines_are_joined_per_stream(record):
    text = ""
    for line in LINES:
        text += record("1%\r2%\r" + line[:60]) + record("noise\n", "stderr")
        text += record(line[60:] + "\n")

    read = Read(record(warning("first").lstrip()) + text)

    assert facts(read) == facts(Read(warning("first") + LOG))
    assert read.calls(0, "ts") == [(1_750_000_000_123_456_789,)]
    assert "times" not in read.metas[1].gaps


def test_the_result_does_not_depend_on_the_pieces_or_on_when_they_are_read():
    assert Read(LOG, piece=1).events == Read(LOG).events
    assert list(Read(LOG, read_ns=1_750_000_000 * 10**9).events) == list(Read(LOG).events)


@given(st.data())
def test_damage_gives_only_events_that_can_be_sent(data):
    at = data.draw(st.integers(0, len(LOG)))
    cut = data.draw(st.integers(0, 40))
    junk = data.draw(st.sampled_from(["", "\n", "9" * 6, "9" * 30, "x" * 400, "-", "\0", "٣"]))

    read = Read(LOG[:at] + junk + LOG[at + cut :])

    events = [*read.metas, *(event for events in read.events.values() for event in events)]
    assert any(isinstance(event, Meta) for event in events)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(events), type=list[Event]) == events
