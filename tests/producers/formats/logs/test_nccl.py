"""NCCL and RCCL debug logs."""

import pytest

from rankwatch.events import Begin, End, Exit, Group, Note, Off, Timeout
from tests.support.logs import Read, call, close, info, init, warning
from tests.support.tailing import Bench, append
from tests.support.verdicts import analyze, verdicts


def test_calls_are_counted_per_communicator_and_per_peer():
    read = Read(
        init(1)
        + init(1, 2, "0xc1", "commId 0xdef", index=0)
        + call(1)
        + call(1, "Send", root=2)
        + call(1, "Send", root=1)
        + call(1, "AllGather", size=2, comm="0xc1")
        + call(1, "Recv", root=2)
        + call(1, "Send", root=2)
        + call(1, "PutSignal")
        + call(1, "mscclpp_ncclAllReduce").replace("count 8", "acc (nil) count 2")
    )

    (meta,) = read.metas
    assert (meta.rank, meta.world, meta.host, meta.gaps) == (1, 4, "node-a", ("ends", "times"))
    assert read.calls(1, "name", "group", "seq", "peer", "bytes") == [
        ("all_reduce", "0xabc", 0, None, 32),
        ("send", "0xabc", 0, 2, 32),
        ("all_gather_into_tensor", "0xdef", 0, None, 32),
        ("recv", "0xabc", 0, 2, 32),
        ("send", "0xabc", 1, 2, 32),
        ("PutSignal", None, None, None, None),
        ("all_reduce", "0xabc", 1, None, 8),
    ]
    assert [(e.id, e.ts) for e in read.of(1, End)] == [(e.id, e.ts) for e in read.of(1, Begin)]
    groups = [(group.ranks, group.size, group.index) for group in read.of(1, Group)]
    assert groups == [([(0, 4, 1)], None, None), ([], 2, 0)]


@pytest.mark.parametrize(
    "fields",
    [
        "parent 0xc0 color {color} key 0 commId 0x5{color}",
        "parent 0xc0 color {color} key 0",
        "parent 0xc0 splitCount {count} color {color} key 0",
        "parent 0xc0 childCount {count} color {color} key 0",
    ],
)
def test_the_members_of_a_split_agree_on_its_name(fields):
    text = ""
    for rank in range(4):
        text += init(rank)
        for count in (1, 2):
            split = fields.format(color=rank // 2, count=count)
            text += init(rank, 2, f"0xd{rank}{count}", split, index=rank % 2)
            text += call(rank, size=2, comm=f"0xd{rank}{count}")

    names = [Read(text).calls(rank, "group") for rank in range(4)]

    assert (names[0], names[2]) == (names[1], names[3])
    assert len({*names[0], *names[2]}) == 4


def test_a_larger_communicator_corrects_the_rank():
    small = call(3, size=2, comm="0xc1")
    read = Read(init(3, 2, "0xc1", "commId 0xdef", index=1) + small + init(3) + small)

    assert [(meta.rank, meta.world) for meta in read.metas] == [(1, 2), (3, 4)]
    assert isinstance(read.of(1)[-1], Off)
    assert read.calls(3, "group", "seq") == [("0xdef", 1)]
    assert [(group.size, group.index) for group in read.of(3, Group)] == [(2, 1)]


@pytest.mark.parametrize(("label", "index", "rank"), [(13, 1, 13), (1, 9, 9)])
def test_a_rank_prefix_counts_unless_it_is_per_host(label, index, rank):
    read = Read(f"[rank{label}]:" + init(1, 12, index=index) + call(1, size=12))

    assert [meta.rank for meta in read.metas] == [rank]


def test_processes_are_told_apart_by_host_and_ranks_by_communicator():
    text = init(0) + init(0, comm="0xc1", index=1, device=1) + init(0, index=2, host="node-b")
    text += call(0) + "  83.3  -1" + call(0, comm="0xc1") + call(0, host="node-b")

    hosts = [(meta.rank, meta.host) for meta in Read(text).metas]

    assert hosts == [(0, "node-a"), (1, "node-a"), (2, "node-b")]


@pytest.mark.parametrize(
    ("between", "exits"), [(close(0), 1), (info(0, "Bootstrap: Using eth0:10.0.0.1<0>"), 0)]
)
def test_a_restart_with_the_same_pid_is_a_new_process(between, exits):
    read = Read(init(0) + call(0) + between + init(0, fields="commId 0x2") + call(0))

    assert len(read.metas) == 2
    assert read.calls(0, "group", "seq") == [("0xabc", 0), ("0x2", 0)]
    assert [event.code for event in read.of(0, Exit)] == [0] * exits


@pytest.mark.parametrize(
    "damaged",
    [call(0)[:70] + "\n", call(0)[70:], call(0)[:-1] + " [repeated 3x across cluster]\n"],
)
def test_a_lost_call_turns_its_rank_off_rather_than_shifting_its_count(damaged):
    read = Read(init(0) + call(0) + damaged + call(0))

    assert read.calls(0, "seq") == [(0,)]
    assert isinstance(read.of(0)[-1], Off)
    assert [problem.split(": ")[0] for problem in read.decoder.problems] == ["job.log:3"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (call(0), "has no Init line"),
        (init(0) + call(0, "Send", root=4), "outside its communicator"),
        (init(5), "usable rank"),
        (init(0, 9_999_999), "usable rank"),
    ],
)
def test_unusable_lines_are_counted(text, reason):
    (problem,) = Read(text).decoder.problems

    assert reason in problem


def test_a_log_without_calls_names_the_setting():
    assert "NCCL_DEBUG_SUBSYS=INIT,COLL" in Read(init(0)).decoder.rejected


@pytest.mark.parametrize(
    ("text", "kind", "timeouts"),
    [
        ("NET/IB : mlx5_0:1 Got async event : port error", "network", 0),
        ("NET/IB : Got async event : port active", "error", 0),
        ("NET/IB: Got completion from peer 10.0.0.2<1> with status=12 opcode=0", "error", 1),
        ("NET/IB : Got completion with error 5, opcode 0", "error", 0),
        ("socketProgress: Connection closed by remote peer", "error", 0),
    ],
)
def test_warnings_speak_for_their_host(text, kind, timeouts):
    read = Read(warning(text))

    assert [(meta.rank, meta.host) for meta in read.metas] == [(None, "node-a")]
    notes = [(note.kind, note.text) for note in read.of(None, Note)]
    assert notes == [(kind, text)] + [("transfer", text)] * timeouts
    assert len(read.of(None, Timeout)) == timeouts


def test_a_dated_warning_does_not_move_the_clock_of_undated_calls():
    read = Read(init(0) + call(0) + "[2025-03-01 10:00:00] " + warning("odd").lstrip())

    assert read.of(None, Note)[0].ts - read.of(0, End)[0].ts < 1000


def test_dated_calls_name_the_rank_that_stopped(tmp_path):
    lines = [f"[1750000000.5] {init(rank)}" for rank in range(4)]
    for step in range(41):
        ranks = (0, 1, 3) if step == 40 else range(4)
        lines += [f"[{1750000001 + step}.25] {call(rank)}" for rank in ranks]
    lines.append("[1750000640.0] " + warning("the job is being cancelled").lstrip())
    (tmp_path / "job.log").write_text("".join(lines))

    assert verdicts(tmp_path) == [("hang", [2])]


def test_a_restarted_tailer_repeats_and_loses_nothing(tmp_path):
    log = tmp_path / "logs" / "job.log"
    log.parent.mkdir()
    log.write_text("loading\n" + init(0) + init(1) + call(0) + call(1))
    bench = Bench([log.parent], state_dir=tmp_path / "state")
    bench.drain()
    bench.restart()
    append(log, (call(1) + call(0)).encode())
    bench.drain()
    bench.tailer.close()

    assert (bench.ids(0), bench.ids(1), bench.repeats) == ([0, 1], [0, 1], 0)


@pytest.mark.parametrize(
    ("folder", "counts"),
    [
        ("cases/logs/nccl-healthy", [11, 11]),
        ("cases/logs/nccl-opcount-always-zero", [495, 495]),
        ("samples/nccl-log/gfbench-slow-rank1", [18, 17]),
    ],
)
def test_public_logs_give_their_counts_and_no_alarm(shared, folder, counts):
    reads = [Read(path.read_bytes()) for path in (shared / folder).glob("nccl*")]
    job = analyze(shared / folder)

    assert [sum(len(read.of(rank, End)) for read in reads) for rank in (0, 1)] == counts
    assert (job["spans"], job["skipped_lines"], job["incidents"]) == (sum(counts), 0, [])
