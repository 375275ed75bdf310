"""What the tailer's batches say, when nothing goes wrong with the files."""

import gzip
import logging
import os

import pytest

from rankwatch.events import Begin, Exit, Group
from rankwatch.limits import MAX_OPEN_SPANS
from rankwatch.producers.formats import decoder
from rankwatch.producers.formats.native import NativeReader
from rankwatch.producers.identity import Identity
from rankwatch.producers.tailer import tailer
from rankwatch.units import SECOND
from tests.support.tailing import Bench, append, begins, header, line
from tests.support.telemetry import inspector


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "rank0.jsonl"
    path.write_bytes(header() + begins(0, 3))
    return path


def test_paths_may_appear_later_and_overlap(tmp_path):
    folder = tmp_path / "later"
    bench = Bench([folder, folder / "deep" / "a"])
    assert bench.poll() == []
    (folder / "deep").mkdir(parents=True)
    (folder / "deep" / "a").write_bytes(header() + begins(0, 2))
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to(folder / "nothing")
    os.mkfifo(folder / "pipe")
    bench.poll()
    assert (bench.ids(), bench.repeats) == ([0, 1], 0)


def test_one_batch_per_job_and_host_with_a_chunk_for_every_process(tmp_path):
    for rank, host in enumerate(["a", "a", "b", None]):
        (tmp_path / str(rank)).write_bytes(header(rank, host=host) + begins(0, 1))
    bench = Bench([tmp_path])
    for _ in ("events", "heartbeats"):
        found = {b.host: [c.meta.rank for c in b.chunks] for b in bench.poll()}
        assert found == {"a": [0, 1], "b": [2], "unknown": [3]}
    assert bench.poll(0.1) == []


@pytest.mark.parametrize(
    ("given", "written", "expected"),
    [
        ("x", ["a", None], ["x", "x"]),
        (None, [None, "a"], ["a", "a"]),
        (None, ["a", "b", None], ["a", "b", "default"]),
        (None, [None], ["default"]),
    ],
)
def test_job_names(tmp_path, given, written, expected):
    for rank, job in enumerate(written):
        (tmp_path / str(rank)).write_bytes(header(rank, job=job))
    batches = Bench([tmp_path], identity=Identity(fixed_job=given)).poll()
    jobs = {chunk.meta.rank: batch.job for batch in batches for chunk in batch.chunks}
    assert jobs == dict(enumerate(expected))


def test_idle_time_runs_from_the_last_event(trace):
    os.utime(trace, (1, 1))
    bench = Bench([trace])
    assert [bench.chunks(s)[0].idle_ns for s in (5, 1, 2)] == [0, SECOND, 3 * SECOND]
    assert bench.chunks()[0].age_ns > 86400 * SECOND
    append(trace, begins(3, 4))
    [chunk] = bench.chunks(60)
    assert (chunk.idle_ns, chunk.first, chunk.behind) == (0, 4, False)


def test_a_slow_read_is_not_idle_time(trace, monkeypatch):
    bench = Bench([trace])
    bench.poll()
    fstat = os.fstat

    def slow(descriptor):
        status = fstat(descriptor)
        bench.now_ns += 60 * SECOND
        return status

    monkeypatch.setattr(os, "fstat", slow)
    assert bench.chunks(1)[0].idle_ns == SECOND


def test_standing_events_are_those_from_before_the_chunk(trace):
    append(trace, line("E", 20, id=1))
    bench = Bench([trace])
    assert bench.chunks()[0].standing == bench.chunks()[0].standing == []
    append(trace, line("E", 21, id=0) + line("exit", 22, code=0))
    group, *spans = bench.chunks(15)[0].standing
    assert (group.group, [span.id for span in spans]) == ("world", [0, 2])
    assert [type(event) for event in bench.chunks(15)[0].standing] == [Group, Begin, Exit]


def test_standing_events_are_bounded(trace):
    append(trace, begins(3, MAX_OPEN_SPANS + 50))
    bench = Bench([trace])
    bench.drain()
    _, *spans = bench.chunks(15)[0].standing
    assert [span.id for span in spans] == list(range(50, MAX_OPEN_SPANS + 50))


def test_a_cancelled_begin_is_not_resent(trace):
    append(trace, line("cancel", 20, id=0) + line("cancel", 21, id=2))
    bench = Bench([trace])
    bench.drain()
    _, *spans = bench.chunks(15)[0].standing
    assert [span.id for span in spans] == [1]


def test_heartbeats_end_a_while_after_the_process(trace):
    append(trace, line("exit", 20, code=0))
    bench = Bench([trace])
    assert [bool(bench.poll(s)) for s in (1, 30, 60)] == [True, True, False]


def test_goodbye_reads_the_rest(trace):
    bench = Bench([trace])
    bench.poll()
    append(trace, begins(3, 5))
    [batch] = bench.take(bench.tailer.goodbye())
    assert batch.goodbye
    assert bench.ids() == list(range(5))


def test_heartbeats_from_another_thread_never_run_ahead_of_the_events(trace):
    bench = Bench([trace])
    bench.poll()
    append(trace, begins(3, 5))
    [unpublished] = bench.chunks()
    [heartbeat] = bench.tailer.standstill()[0].chunks
    assert (heartbeat.first, heartbeat.behind, heartbeat.events) == (unpublished.first, True, [])


def test_a_file_may_hold_several_processes(trace):
    append(trace, header(1) + begins(0, 2) + header(0) + begins(3, 4))
    bench = Bench([trace])
    bench.poll()
    assert (bench.ids(0), bench.ids(1)) == ([0, 1, 2, 3], [0, 1])


def test_two_tailers_agree_on_files_and_positions(trace):
    early = Bench([trace])
    early.poll()
    append(trace, begins(3, 6))
    early.poll()
    early.take(Bench([trace.parent]).poll())
    assert (early.ids(), early.repeats) == (list(range(6)), 7)


def test_a_restart_sends_only_what_is_new(trace, monkeypatch):
    monkeypatch.setattr(tailer, "POLL_BYTES", 1000)
    append(trace, begins(3, 100))
    bench = Bench([trace.parent], state_dir=trace.parent / "state")
    bench.drain()
    bench.restart()
    trace.rename(trace.with_name("renamed"))
    append(trace.with_name("renamed"), begins(100, 101))
    [chunk] = bench.chunks()
    assert (chunk.behind, chunk.events, chunk.standing) == (True, [], [])
    bench.restart()
    bench.drain()
    assert (bench.ids(), bench.repeats) == (list(range(101)), 0)


def test_a_compressed_rotation_repeats_nothing(trace):
    bench = Bench([trace.parent])
    bench.poll()
    trace.with_suffix(".gz").write_bytes(gzip.compress(trace.read_bytes() + begins(3, 4)))
    bench.poll()
    assert (bench.ids(), bench.repeats) == ([0, 1, 2, 3], 0)


def test_a_whole_format_is_read_once_it_stops_growing(trace, monkeypatch):
    class Whole(NativeReader):
        whole = True
        blocks = ()

        def read(self, *block):
            self.blocks += (block,)

        def finish(self):
            for block in self.blocks:
                super().read(*block)

    monkeypatch.setattr(decoder, "READERS", [Whole])
    bench = Bench([trace])
    assert bench.poll() == []
    append(trace, begins(3, 4))
    assert bench.poll(5) == []
    bench.poll(5)
    assert bench.ids() == [0, 1, 2, 3]
    append(trace, begins(4, 5))
    bench.poll(5), bench.poll(5)
    assert (bench.ids(), bench.repeats) == ([0, 1, 2, 3, 4], 0)


def test_other_files_are_logged_once_and_bad_lines_sparingly(trace, caplog):
    caplog.set_level(logging.INFO, "rankwatch")
    other = trace.with_name("weights.zip")
    other.write_bytes(b"PK\x03\x04" + b"x" * 100)
    bench = Bench([trace.parent])
    for _ in range(20):
        append(trace, b"garbage\n")
        append(other, b"more")
        [batch] = bench.poll()
    assert caplog.text.count("weights.zip") == 1
    assert caplog.text.count("skipped") == 1
    assert f"{trace}:6: " in caplog.text
    assert batch.skips[0].lines == 20
    trace.rename(trace.with_suffix(".1"))
    bench.poll(60)
    assert len({batch.skips[0].file for batch in bench.batches}) == 1
    assert "skipped 20 lines" in caplog.text


def test_a_log_is_picked_up_after_megabytes_of_other_output(tmp_path):
    path = tmp_path / "train.log"
    bench = Bench([tmp_path])
    for _ in range(3):
        append(path, b"step 1 loss 0.5 " * 6 * 20_000 + b"\n" + b"loss 0.5\n" * 99)
        bench.drain()
    assert not bench.events
    append(
        path,
        b"[rank2]:[E ProcessGroupNCCL.cpp:563] [Rank 2] Watchdog caught collective operation "
        b"timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000) "
        b"ran for 600010 milliseconds before timing out.\n",
    )
    bench.drain()
    assert len(bench.ids(2)) == 1


def test_a_large_profile_goes_out_over_many_polls_and_survives_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(tailer, "POLL_BYTES", 64 << 10)
    rows = [f"RCCL_API,ncclAllReduce,41,{10 * n},{10 * n + 5}" for n in range(5000)]
    columns = "Domain,Function,Process_Id,Start_Timestamp,End_Timestamp"
    (tmp_path / "rank0.csv").write_text("\n".join([columns, *rows]))
    bench = Bench([tmp_path], state_dir=tmp_path / "state")
    while len(bench.ids()) < 2000:
        bench.poll()
    assert bench.tailer.behind
    assert bench.batches[-1].chunks[-1].behind
    bench.restart()
    for _ in range(4):
        bench.drain()
    assert (bench.ids(), bench.repeats) == (list(range(5000)), 0)
    assert max(len(chunk.events) for batch in bench.batches for chunk in batch.chunks) <= 1024
    assert not bench.batches[-1].chunks[-1].behind


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (header() + begins(0, 1)[:-1], ["line 3, which has no newline"]),
        (inspector(0, 10, 5), ["its first calls (1)"]),
        (header() + begins(0, 1), []),
    ],
)
def test_records_that_only_analyze_would_read_are_named_once(tmp_path, caplog, content, told):
    (tmp_path / "trace").write_bytes(content)
    bench = Bench([tmp_path])
    for after_s in (1, 5):
        bench.poll(after_s)
    assert caplog.messages == []
    for after_s in (10, 100):
        bench.poll(after_s)
    for words, message in zip(told, caplog.messages, strict=True):
        assert words in message


def test_progress_is_gathered_until_the_heartbeat_and_an_exit_is_not(trace):
    bench = Bench([trace])
    bench.poll(gather=True)
    for span in (3, 4):
        append(trace, begins(span, span + 1) + line("hb", 20))
        assert bench.poll(0.25, gather=True) == []
    assert len(bench.poll(0.25, gather=True)) == 1
    assert bench.ids() == [0, 1, 2, 3, 4]

    append(trace, line("exit", 30, code=1))
    bench.poll(0.25, gather=True)
    assert isinstance(bench.events[0][-1], Exit)


def test_a_checkpoint_does_not_pass_what_is_still_gathered(trace, tmp_path):
    bench = Bench([trace], state_dir=tmp_path / "state")
    bench.poll(gather=True)
    append(trace, begins(3, 6))
    assert bench.poll(0.25, gather=True) == []
    bench.restart()
    bench.poll(gather=True)
    assert (bench.ids(), bench.repeats) == (list(range(6)), 0)
