import random

import pytest

from rankwatch.events import Begin, End, Group, Meta, Off
from rankwatch.producers.formats.telemetry.inspector import HELD_RECORDS
from tests.support.records import decode
from tests.support.telemetry import inspector, of
from tests.support.verdicts import analyze


def test_a_record_is_a_span_in_a_group_of_its_communicator_and_operation():
    _, (meta, group, begin, end) = decode(inspector(5, 900, 200, 3, dump_us=5000, verbose=True))
    assert (meta.rank, meta.world, meta.host, meta.gaps) == (3, 4, "node-1", ("begins", "records"))
    assert group == Group(begin.ts, "0xab/all_reduce", [], 4, 3)
    assert (begin.name, begin.seq, begin.bytes) == ("all_reduce", 5, 65536)
    assert (end.ts % 10**9, end.ts - begin.ts) == (900_000, 200_000)


def test_a_bandwidth_that_is_no_number_loses_no_record():
    data = inspector(0, 10, 0)
    assert decode(data.replace(b'"coll":', b'"coll_algobw_gbs":-nan,"coll":'))[1] == decode(data)[1]


def test_sends_are_counted_for_each_peer():
    send = {"p2p": "Send", "p2p_sn": 40, "p2p_exec_time_us": 5}
    data = b"".join(inspector(0, 10, 0, p2p=send | {"p2p_peer": peer}) for peer in (1, 2, 1))
    begins = of(Begin, decode(data)[1])
    assert [(b.name, b.peer, b.seq) for b in begins] == [
        ("send", 1, 0),
        ("send", 2, 0),
        ("send", 1, 1),
    ]


@pytest.mark.parametrize(
    ("other", "rank"),
    [
        ({"size": 16, "nodes": 2, "rank": 11}, 11),
        ({"size": 2, "nodes": 2, "rank": 1}, None),
        ({"size": 8, "nodes": 1, "rank": 5}, None),
    ],
)
def test_the_rank_comes_only_from_a_communicator_that_may_hold_all(other, rank):
    _, events = decode(inspector(0, 10, 5, 3, 8) + inspector(0, 20, 5, comm="0xcd", **other))
    assert [meta.rank for meta in of(Meta, events)] == [rank]


def test_a_larger_communicator_that_comes_late_corrects_the_rank():
    early = b"".join(inspector(n, 10 * n + 10, 5, 1, 2) for n in range(HELD_RECORDS))
    _, events = decode(early + inspector(0, 9000, 5, 5, 8, comm="0xcd"))
    assert [(meta.rank, meta.world) for meta in of(Meta, events)] == [(1, 2), (5, 8)]
    assert [type(event) for event in events[-5:]] == [Off, Meta, Group, Begin, End]


@pytest.mark.parametrize(
    ("slow", "interval_us", "verbose", "culprits"),
    [
        (2, 500, False, [[2]]),
        (2, 500, True, [[2]]),
        (2, 3_000_000, True, [[2]]),
        (None, 500, False, []),
        (None, 150_000, False, []),
        (None, 3_000_000, False, []),
    ],
)
def test_a_straggler_is_named_where_times_allow(tmp_path, slow, interval_us, verbose, culprits):
    chance = random.Random(1)
    lines, now_us = [[] for _ in range(4)], 0
    for seq in range(150):
        own = [chance.randint(99_000, 101_000) + 40_000 * (rank == slow) for rank in range(4)]
        now_us += max(own) + 10_000
        for rank in range(4):
            dump_us = now_us + (rank * interval_us // 4 - now_us) % interval_us
            took_us = max(own) + 10_000 - own[rank]
            more = {"pid": rank, "dump_us": dump_us, "verbose": verbose}
            lines[rank].append(inspector(seq, now_us, took_us, rank, **more))
    for rank in range(4):
        (tmp_path / f"node-1-pid{rank}.log").write_bytes(b"".join(lines[rank]))
    job = analyze(tmp_path)
    assert [incident["culprits"] for incident in job["incidents"]] == culprits
    assert job["spans"] == 600


def test_records_dumped_in_bulk_are_only_timed():
    _, events = decode(b"".join(inspector(n, 0, 5000, dump_us=10**6 + n) for n in range(9)))
    assert "calls" in events[0].gaps
    assert {begin.cat for begin in of(Begin, events)} == {"call"}


@pytest.mark.parametrize(
    ("name", "spans"), [("readme-examples", 2), ("exporter-readme-example", 1)]
)
def test_samples(shared, name, spans):
    job = analyze(shared / f"samples/nccl-inspector/{name}.jsonl")
    assert (job["spans"], job["skipped_lines"], job["incidents"]) == (spans, 0, [])
