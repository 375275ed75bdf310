"""What all the formats must survive: other ways of saving, damage, and a live tailer."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.batches import Batch, Chunk
from rankwatch.events import Meta
from rankwatch.wire import BATCHES
from tests.support.records import decode
from tests.support.tailing import Bench, append
from tests.support.telemetry import dlrover, inspector, of, ofi, tensor

NAME = "events_0.log"
FILES = {
    "ofi": ofi("Send") + ofi("ProcessCompletionsRdma") + ofi("Recv"),
    "dlrover": dlrover("#step", "BEGIN", global_step=1) + dlrover("#step", "END", 1),
    "dlrover-json": dlrover("#save", "BEGIN", json=True) + dlrover("#save", "END", 1, json=True),
    "inspector": b"".join(inspector(n, 6_000_000 * n + 50, 20) for n in range(3)),
    "metrics": tensor("0.5 1800000000000") + tensor("0.25 1800000000000", gpu=1),
}
FORMS = {
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "lower case": lambda data: data.lower(),
    "upper case": lambda data: data.upper().replace(b"NODE", b"node"),
    "blank rows": lambda data: data.replace(b"\n", b"\n \n"),
    "title and other lines": lambda data: b"My run\n" + data.replace(b"\n", b"\n[INFO] loss 2\n"),
    "colour": lambda data: re.sub(rb"(.+)", b"\x1b[1;32m\\1\x1b[0m", data),
    "no-break spaces": lambda data: data.replace(b" ", "\xa0".encode()),
    "no last newline": lambda data: data[:-1],
}
each_format = pytest.mark.parametrize("data", FILES.values(), ids=FILES)


@each_format
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_file_saved_another_way_reads_the_same(data, form):
    decoder, events = decode(form(data), piece=7, path=NAME)
    assert len(events) > 2 and events == decode(data, path=NAME)[1]
    assert decoder.skipped == 0


@each_format
@pytest.mark.parametrize("kept", [20, 45, 53])
def test_a_cut_last_line_is_counted(data, kept):
    decoder, events = decode(data + data[: max(kept, 35 * data.startswith(b"DCGM"))], path=NAME)
    assert events == decode(data, path=NAME)[1]
    assert decoder.problems[0].startswith(f"{NAME}:{len(data.splitlines()) + 1}: ")


@each_format
@given(at=st.integers(0, 600), junk=st.sampled_from([b"9" * 30, b"x" * 300, b"-", b'"', b"\xff"]))
def test_damage_never_spoils_a_message(data, at, junk):
    at %= len(data)
    _, events = decode(data + data[:at] + junk + data[at:], path=NAME)
    batch = Batch("job", "host", [Chunk(of(Meta, events)[0], "file", 0, events)])
    assert BATCHES.decode(BATCHES.encode(batch)) == batch


@each_format
def test_a_tailer_sends_each_event_once_across_a_restart(data, tmp_path):
    path, cut = tmp_path / NAME, len(data) * 3 // 4
    path.write_bytes(data[:cut])
    bench = Bench([path], state_dir=tmp_path / "state")
    bench.drain()
    bench.restart()
    append(path, data[cut:])
    bench.drain()
    meta, *events = decode(data, path=NAME)[1]
    assert (bench.events[meta.rank], bench.repeats) == (events, 0)


def send(n):
    return inspector(0, 10, 0, p2p={"p2p": "Send", "p2p_peer": n + 1, "p2p_exec_time_us": 5})


@pytest.mark.parametrize(
    ("limit", "line"),
    [
        ("records.MAX_PROCESSES", lambda n: ofi("Send", pid=n)),
        ("records.MAX_PROCESSES", lambda n: dlrover("#step", "BEGIN", pid=n)),
        ("records.MAX_PROCESSES", lambda n: inspector(0, 10, 5, pid=n)),
        ("pairing.MAX_OPEN_SPANS", lambda n: ofi("Send", request=n)),
        ("pairing.MAX_OPEN_SPANS", lambda n: dlrover("#save", "BEGIN", id=n)),
        ("inspector.MAX_GROUPS", lambda n: inspector(0, 10, 5, comm=str(n))),
        ("inspector.MAX_LANES", send),
    ],
)
def test_what_passes_a_limit_is_counted(monkeypatch, limit, line):
    package = "rankwatch" if "pairing" in limit else "rankwatch.producers.formats.telemetry"
    monkeypatch.setattr(f"{package}.{limit}", 2)
    assert decode(line(0) + line(1), path=NAME)[0].problems == []
    (problem,) = decode(line(0) + line(1) + line(2), path=NAME)[0].problems
    assert problem.startswith(f"{NAME}:3: over ")
