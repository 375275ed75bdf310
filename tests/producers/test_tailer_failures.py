"""The ways in which following a file is known to go wrong."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.limits import MAX_LINE_BYTES
from rankwatch.producers.tailer import files, reader, tailer
from rankwatch.streams.join.joiner import Joiner
from tests.support.tailing import Bench, append, begins, header


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "traces").mkdir()
    return tmp_path / "traces" / "rank0.jsonl"


@pytest.fixture
def bench(trace, tmp_path):
    """A tailer that has read spans 0 to 2."""
    trace.write_bytes(header() + begins(0, 3))
    bench = Bench([trace.parent], state_dir=tmp_path / "state")
    bench.poll()
    yield bench
    bench.tailer.close()


def descriptors():
    return len(os.listdir("/dev/fd"))


def fail_once(monkeypatch, name, number):
    real = getattr(os, name)

    def failing(*_):
        monkeypatch.setattr(os, name, real)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, name, failing)


def test_a_file_renamed_out_of_sight_is_drained_first(bench, trace, tmp_path, monkeypatch):
    monkeypatch.setattr(tailer, "POLL_BYTES", 500)
    append(trace, begins(3, 50))
    trace.rename(tmp_path / "elsewhere")
    trace.write_bytes(header() + begins(50, 55))
    for _ in range(15):
        bench.poll(after_s=100)
    assert bench.ids() == list(range(55))


def test_rotated_files_go_oldest_first_whatever_their_names_and_times(trace):
    for name, start in [("a", 20), ("b", 0), ("c", 10)]:
        trace.with_name(name).write_bytes(header() + begins(start, start + 10))
    bench = Bench([trace.parent])
    bench.drain()
    assert bench.ids() == list(range(30))


@pytest.mark.parametrize("regrown", [1, 3, 30])
@pytest.mark.parametrize("while_down", [False, True])
def test_truncation_is_noticed_however_far_the_file_regrew(bench, trace, regrown, while_down):
    if while_down:
        bench.restart()
    trace.write_bytes(begins(3, 3 + regrown))
    os.utime(trace, (1, 1))
    bench.poll()
    bench.restart()
    append(trace, begins(3 + regrown, 40))
    bench.poll()
    assert (bench.ids(), bench.repeats) == (list(range(40)), 0)


def test_the_copy_of_a_truncated_file_fills_the_gap(bench, trace, caplog):
    append(trace, begins(3, 6))
    shutil.copy(trace, trace.with_suffix(".1"))
    trace.write_bytes(begins(6, 8))
    bench.poll()
    assert (bench.ids(), bench.repeats) == (list(range(8)), 0)
    assert "truncated" in caplog.text


def test_a_new_file_on_an_old_inode_is_read_from_its_start(bench, trace):
    bench.restart()
    trace.write_bytes(header() + begins(3, 9))
    bench.poll()
    assert bench.ids() == list(range(9))


def test_files_that_start_alike_stay_apart_and_small_ones_are_reported(bench, trace):
    trace.with_name("next").write_bytes(header() + begins(3, 6))
    trace.with_name("hung").write_bytes(header(1))
    [early] = [chunk for chunk in bench.chunks() if chunk.meta.rank == 1]
    assert bench.ids() == list(range(6))
    assert (early.behind, [event.group for event in early.standing]) == (False, ["world"])


def test_a_partial_line_waits_for_its_end_across_a_restart(bench, trace):
    append(trace, begins(3, 4)[:20])
    assert bench.poll(3600)[0].skips == []
    bench.restart()
    bench.poll()
    append(trace, begins(3, 4)[20:])
    bench.poll()
    assert (bench.ids(), bench.repeats) == ([0, 1, 2, 3], 0)


def test_a_hole_is_passed_over(bench, trace):
    os.truncate(trace, 0)
    os.truncate(trace, 5 << 20)
    append(trace, begins(3, 5))
    bench.drain(), bench.drain()
    assert bench.ids() == list(range(5))


def test_nuls_that_fill_in_lose_nothing(bench, trace):
    at = trace.stat().st_size
    append(trace, bytes(len(begins(3, 5))) + begins(5, 6))
    assert bench.chunks()[0].behind
    assert not bench.tailer.behind
    with trace.open("r+b") as file:
        file.seek(at)
        file.write(begins(3, 5))
    bench.poll(0.25)
    assert bench.ids() == list(range(6))


def test_a_stale_size_is_no_truncation(bench, trace, monkeypatch, caplog):
    stale = trace.stat()
    append(trace, begins(3, 6))
    bench.poll()
    with monkeypatch.context() as patch:
        patch.setattr(reader.Reader, "_stat", lambda _: stale)
        bench.poll()
    append(trace, begins(6, 7))
    bench.poll()
    assert (bench.ids(), caplog.text) == (list(range(7)), "")


@pytest.mark.parametrize("call", ["fstat", "pread"])
def test_a_stale_handle_is_reopened(bench, trace, monkeypatch, call):
    append(trace, begins(3, 4))
    fail_once(monkeypatch, call, errno.ESTALE)
    bench.poll()
    assert bench.ids() == [0, 1, 2, 3]


def test_an_unreadable_file_is_behind_and_never_idle(bench, monkeypatch):
    fail_once(monkeypatch, "fstat", errno.EIO)
    [chunk] = bench.chunks(60)
    assert (chunk.behind, chunk.idle_ns) == (True, 0)
    assert not bench.chunks()[0].behind


def test_a_deleted_file_is_drained_closed_and_forgotten(bench, trace):
    before = descriptors()
    append(trace, begins(3, 5))
    trace.unlink()
    bench.poll(), bench.poll(6)
    assert (bench.ids(), descriptors()) == (list(range(5)), before - 1)
    assert bench.poll(20) == []
    assert bench.tailer.checkpoint().sent == {}


def test_a_deleted_file_is_let_go_even_while_nothing_can_be_sent(bench, trace, caplog):
    before = descriptors()
    append(trace, begins(3, 5))
    trace.unlink()
    bench.tailer.hold()
    assert descriptors() == before
    bench.now_ns += 2 * files.DELETED_DEADLINE_NS
    bench.tailer.hold()
    assert descriptors() == before - 1
    assert f"last {len(begins(3, 5))} bytes" in caplog.text


def test_a_huge_line_is_counted_and_shifts_nothing(bench, trace):
    append(trace, b"x" * (3 * MAX_LINE_BYTES) + b"\n" + begins(3, 4))
    bench.drain()
    bench.restart()
    append(trace, begins(4, 5))
    bench.drain()
    assert (bench.ids(), bench.repeats) == (list(range(5)), 0)
    assert bench.batches[-1].skips[0].lines == 1


def test_more_files_than_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_OPEN_FILES", 4)
    monkeypatch.setattr(tailer, "_NEW_FILES_PER_POLL", 7)
    before = descriptors()
    bench = Bench([tmp_path])
    fail_once(monkeypatch, "open", errno.EMFILE)
    for data in (header, lambda _: begins(0, 2), lambda _: begins(2, 3)):
        for rank in range(30):
            append(tmp_path / str(rank), data(rank))
        bench.drain()
        assert descriptors() <= before + 4
    assert [bench.ids(rank) for rank in range(30)] == [[0, 1, 2]] * 30


def test_a_flood_starves_no_other_file(bench, trace, monkeypatch):
    monkeypatch.setattr(tailer, "POLL_BYTES", 40_000)
    append(trace, begins(3, 5000))
    trace.with_name("quiet").write_bytes(header(1) + begins(0, 1))
    assert {chunk.meta.rank: chunk.behind for chunk in bench.chunks()} == {0: True, 1: False}
    assert bench.tailer.behind
    assert bench.ids(1) == [0]
    assert len(bench.ids(0)) < 1000


def test_files_that_come_and_go_under_backpressure_are_kept(bench, trace):
    trace.with_name("brief").write_bytes(header(1) + begins(0, 2))
    bench.tailer.hold()
    trace.with_name("brief").unlink()
    bench.poll(60)
    assert bench.ids(1) == [0, 1]


@pytest.mark.parametrize("damage", [b"", bytes(40), b'{"sent": {"a": -1}}', b'{"v": 99}'])
def test_a_damaged_checkpoint_means_a_replay(bench, tmp_path, caplog, damage):
    bench.restart()
    (tmp_path / "state" / "checkpoint.json").write_bytes(damage)
    bench.restart(save=False)
    bench.poll()
    assert (bench.ids(), bench.repeats) == ([0, 1, 2], 4)
    assert "from its start" in caplog.text


def test_an_unwritable_state_folder_warns_once(bench, trace, tmp_path, caplog):
    (tmp_path / "state").write_text("a file is in the way")
    for n in (3, 4):
        append(trace, begins(n, n + 1))
        bench.poll()
        bench.tailer.save(bench.tailer.checkpoint())
    assert caplog.text.count("cannot save") == 1
    assert bench.ids() == list(range(5))


ACTIONS = ["append", "append", "poll", "poll", "rename", "copytruncate", "restart", "crash"]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(ACTIONS), max_size=30))
def test_every_span_arrives_once_and_in_order(actions):
    with tempfile.TemporaryDirectory() as folder:
        trace, written = Path(folder, "trace"), 1
        trace.write_bytes(header() + begins(0, 1))
        bench = Bench([Path(folder)], state_dir=Path(folder, "state"))
        bench.poll()
        bench.restart()
        for step, action in enumerate(actions):
            if action == "append":
                append(trace, begins(written, written + 2))
                written += 2
            elif action == "poll":
                bench.poll()
            elif action == "rename":
                trace.rename(f"{trace}.{step}")
                trace.write_bytes(header())
            elif action == "copytruncate":
                shutil.copy(trace, f"{trace}.{step}")
                trace.write_bytes(header())
            else:
                bench.restart(save=action == "restart")
        bench.drain()
        bench.tailer.close()
    assert bench.ids() == list(range(written))


def lost_records(bench):
    """As the workers count them."""
    joiner = Joiner()
    for batch in bench.batches:
        joiner.apply(batch, 0)
    return sum(window.lost for message in joiner.flush(0, True) for window in message.windows)


@pytest.mark.parametrize("restart", [False, True])
def test_a_file_rotated_away_in_an_outage_is_freed_and_counted(bench, trace, restart, monkeypatch):
    monkeypatch.setattr(files, "ROTATED_AWAY_BYTES", 100)
    append(trace, begins(3, 20))
    bench.poll()
    before = descriptors()
    append(trace, begins(20, 50))
    trace.unlink()
    trace.write_bytes(header() + begins(50, 60))
    if restart:
        bench.restart()
    bench.tailer.hold(), bench.tailer.hold()
    assert descriptors() == before
    bench.drain()
    assert bench.ids() == [*range(20), *range(50, 60)]
    assert lost_records(bench) == 2 * 30


def test_ids_that_were_never_consecutive_show_no_loss(bench, trace):
    append(trace, b"".join(begins(n, n + 1) for n in range(10, 200, 10)))
    bench.poll()
    trace.rename(f"{trace}.1")
    trace.write_bytes(header() + begins(200, 201))
    bench.drain()
    assert (bench.ids()[-1], lost_records(bench)) == (200, 0)
