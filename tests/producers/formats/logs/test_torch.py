"""PyTorch's watchdog messages, and torchrun's summary."""

import orjson
import pytest

from rankwatch.events import UNKNOWN_CALL, Begin, End, Exit, Group, Timeout
from tests.support.logs import Read, header, status, timed_out, timeout
from tests.support.verdicts import verdicts

OLD_HEADER = "[E ProcessGroupNCCL.cpp:828] "
AWAITS_ID = (
    "[{}] is setting up NCCL communicator and retreiving ncclUniqueId from [0] via c10d "
    "key-value store by key '{}', but store->get('0') got error: Socket Timeout\n"
)


def dump_signal(rank, enqueued, completed):
    return header(rank) + (
        f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective "
        "timeout from  rank 0 and we will try our best to dump the debug info. Last enqueued NCCL "
        f"work: {enqueued}, last completed NCCL work: {completed}.This is most likely caused by\n"
    )


def fingerprint(rank, shape, seq=3):
    return (
        f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber={seq}, "
        f"OpType=ALLREDUCE, TensorShape={shape}, TensorDtypes=Float, TensorDeviceTypes=cuda)"
    )


def summary(rank, code, host="node-b"):
    return [
        "  time      : 2024-08-20_11:48:00\n",
        f"  host      : {host}\n",
        f"  rank      : {rank} (local_rank: 0)\n",
        f"  exitcode  : {code} (pid: 1004)\n",
    ]


@pytest.fixture
def judge(tmp_path):
    def judge(text, *flags):
        (tmp_path / "job.log").write_text(text)
        return verdicts(tmp_path, *flags)

    return judge


def test_a_timeout_opens_every_unfinished_call_once():
    repeat = "  what():  [PG 0 Rank 2] Process group watchdog thread terminated with exception: "
    read = Read(header(2) + timeout(2) + header(2) + status(2, enqueued=8) + repeat + timeout(2))

    (meta,) = read.ranked
    assert (meta.source, meta.gaps, meta.enqueues) == ("torch-log", ("history",), True)
    assert read.calls(2, "name", "group", "seq", "dtype") == [
        ("all_reduce", "world", 6, "64 elements"),
        (UNKNOWN_CALL, "world", 7, None),
    ]
    assert read.of(2)[-1].waited_ns == 600_001_000_000


@pytest.mark.parametrize("rank", [1, 9])
def test_the_status_line_moves_a_timeout_to_its_group(rank):
    work = timeout(1, op="_ALLGATHER_BASE", elements=(8, 32))
    repeat = "what(): [PG ID 2 PG GUID 17 Rank 1] thread terminated with exception: " + work
    tag = status(1, group="ID 2 PG GUID 17(TENSOR_GROUP)")
    read = Read(header(rank) + work + header(rank) + tag + repeat)

    assert [meta.rank for meta in read.ranked] == [rank]
    assert read.calls(rank, "name", "group", "seq") == [("all_gather_into_tensor", "PG 17", 6)]
    group = read.of(rank, Group)[-1]
    assert (group.group, group.size, group.index) == ("PG 17", 4, 1)


def test_a_later_line_tells_the_operation_of_a_known_position():
    read = Read(dump_signal(1, 8, 6) + header(1) + timeout(1))

    assert read.calls(1, "name", "seq") == [("all_reduce", 6), (UNKNOWN_CALL, 7)]


@pytest.mark.parametrize("none_yet", ["-1", str(2**64 - 1)])
def test_a_rank_that_made_no_call_has_none_open(none_yet):
    read = Read(dump_signal(1, none_yet, none_yet))

    assert [type(event) for event in read.of(1)] == [Group, Timeout]


def test_the_rank_that_completed_all_it_enqueued_is_named(judge):
    text = timed_out(0) + dump_signal(1, 6, 6) + dump_signal(2, 7, 6)

    assert [type(event) for event in Read(text).of(1)] == [Group, Begin, End, Timeout]
    assert judge(text) == [("hang", [1])]


def test_the_silent_rank_is_named(judge):
    text = "".join(timed_out(rank) for rank in range(3))

    assert judge(text, "--world-size", "4") == [("hang", [3])]


def test_the_rank_with_another_size_is_named(judge):
    text = timed_out(0) + timed_out(1, elements=(1, 1)) + timed_out(2)

    assert judge(text) == [("mismatch", [1])]


def test_messages_written_into_one_line_are_all_read():
    read = Read(OLD_HEADER + timeout(1).rstrip() + OLD_HEADER + timeout(2, op="BROADCAST"))

    assert read.calls(1, "name") + read.calls(2, "name") == [("all_reduce",), ("broadcast",)]


def test_a_short_timeout_is_no_stall_for_ranks_that_state_no_wait(judge):
    assert judge(timed_out(0, ran=90) + dump_signal(1, 7, 6)) == []


@pytest.mark.parametrize(
    "text",
    [
        header(1) + timeout(1, op="RECV") + header(1) + status(1),
        "[rank9]: RuntimeError: " + AWAITS_ID.format(1, "0"),
        "RuntimeError: " + AWAITS_ID.format(1, "2:3"),
        header(1) + timeout(1) + header(1) + status(1, group="3"),
    ],
)
def test_a_wait_for_an_unknown_peer_names_nobody(judge, text):
    assert judge(text) == [("hang", [])]


def test_a_wait_for_the_nccl_id_names_its_publisher(judge):
    assert judge("RuntimeError: " + AWAITS_ID.format(6, "0")) == [("hang", [0])]


@pytest.mark.parametrize("odd", [{"shape": "[5]"}, {"shape": "[4]", "seq": 4}])
def test_fingerprints_name_the_minority(judge, odd):
    lines = [f"{fingerprint(rank, '[4]')}, but {fingerprint(2, **odd)}.\n" for rank in (0, 1)]

    assert judge("".join(lines)) == [("mismatch", [2])]


def test_interleaved_summaries_give_each_rank_its_exit():
    pairs = zip(summary(4, 1), summary(8, -9, "node-c"), strict=True)
    read = Read("".join(f"1: {first}2: {second}" for first, second in pairs) * 2)

    assert [(meta.rank, meta.host) for meta in read.ranked] == [(4, "node-b"), (8, "node-c")]
    exits = read.of(4, Exit) + read.of(8, Exit)
    assert [(event.code, event.signal) for event in exits] == [(1, None), (None, 9)]


@pytest.mark.parametrize("between", ["", "".join(summary(0, -6))])
def test_the_timeout_of_a_later_attempt_is_a_new_process(between):
    read = Read(timed_out(0) + between + timed_out(0, clock="12:30:00"))

    assert [meta.rank for meta in read.ranked] == [0, 0]
    assert read.calls(0, "seq") == [(6,), (6,)]


def test_a_cut_message_is_counted():
    read = Read(timed_out(0) + header(1) + timeout(1)[:90])

    assert read.decoder.problems == ["job.log:3: a damaged watchdog message"]


def test_a_group_past_the_limit_is_counted():
    lines = (header(1) + status(1, group=f"ID {n} PG GUID {n}") for n in range(1, 66))

    assert Read("".join(lines)).decoder.problems == ["job.log:65: a rank reports over 64 groups"]


def test_the_recorded_cases_get_their_verdicts(shared):
    folders = sorted((shared / "cases" / "logs").iterdir())
    assert folders
    for folder in folders:
        truth = orjson.loads((folder / "truth.json").read_bytes())
        size = ("--world-size", str(truth["world_size"])) if "world_size" in truth else ()
        found = verdicts(folder, *size)

        assert len(found) == bool(truth["kinds"]), folder.name
        for kind, culprits in found:
            assert (kind in truth["kinds"], culprits) == (True, truth["culprits"]), folder.name
