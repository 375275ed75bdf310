import pytest

from rankwatch.events import Begin, Cancel, End, Meta
from tests.support.records import decode
from tests.support.telemetry import of, ofi
from tests.support.verdicts import analyze


@pytest.mark.parametrize(
    ("event", "fields"),
    [
        ("ProcessCompletions", "ctx = 1"),
        ("ProcessCompletions", "dev = 0, req_type = 3"),
        ("ProcessCompletions", "dev = 0, req_type = -1"),
        ("ProcessCompletionsRdma", "dev = 0, req_type = 2"),
        ("ProcessCompletionsSendRecv", "dev = 0, req_direction = 1"),
    ],
)
def test_every_form_of_completion_ends_the_transfer_that_opened(event, fields):
    data = ofi("Send", "1.5", fields="dev = 2, size = 64") + ofi(event, "2.0", fields=fields)
    _, (meta, *events) = decode(data + ofi("SendEnd", "3.0"))
    assert (meta.rank, meta.host, meta.pid, meta.gaps) == (None, "node-1", 7, ("records",))
    assert events == [Begin(15 * 10**8, 0, "net", "send dev 2", bytes=64), End(2 * 10**9, 0)]


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("23:59:59.999999999", "00:00:00.000000002"),
        ("2026-12-31 23:59:59.999999999", "2027-01-01 00:00:00.000000002"),
        ("1798177253.939253744", "1798177253.939253747"),
        ("00000000001234567890", "00000000001234567893"),
    ],
)
def test_every_clock_style_keeps_nanoseconds(start, end):
    _, (_, begin, ending) = decode(ofi("Recv", start) + ofi("ProcessCompletions", end))
    assert ending.ts - begin.ts == 3


def test_a_retry_cancels_only_its_own_process_s_request():
    _, events = decode(ofi("Send") + ofi("Send", pid=8) + ofi("Send") + ofi("ProcessCompletions"))
    assert [type(event) for event in events[4:]] == [Meta, Cancel, Begin, End]
    assert (events[4].pid, events[5].id, events[7].id) == (7, 0, 1)


def test_discarded_events_are_counted_and_cancel_what_is_open():
    warning = b"WARNING: Tracer discarded 346 events between [1.0] and [2.0] in trace\n"
    decoder, events = decode(ofi("Send") + ofi("Recv", request="0xB0") + warning)
    assert [event.id for event in of(Cancel, events)] == [0, 1]
    assert decoder.skipped == 1 and decoder.problems[0].startswith("t:3: Tracer discarded 346")


@pytest.mark.parametrize(
    ("name", "closed", "left"),
    [
        ("rdma.default", 25, 1),
        ("rdma.clock-seconds", 25, 1),
        ("rdma.clock-gmt-date", 25, 1),
        ("rdma.no-delta", 25, 1),
        ("rdma.seconds-no-delta", 25, 1),
        ("rdma-nocontext.default", 12, 1),
        ("rdma-v1.14.seconds-no-delta", 25, 1),
        ("sendrecv.seconds-no-delta", 10, 1),
        ("live.seconds-no-delta", 0, 1),
        ("lossy.stdout", 0, 1),
    ],
)
def test_samples(shared, name, closed, left):
    job = analyze(shared / f"samples/lttng/{name}.txt")
    assert (job["spans"], job["open_spans"], job["skipped_lines"]) == (closed, left, 0)
    assert sum(row["count"] for row in job["transfers"]) == closed
    assert job["incidents"] == []
    if name.startswith("rdma."):
        assert max(row["longest_ns"] for row in job["transfers"]) == 41_057_436
