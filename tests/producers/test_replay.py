import gzip
import os
import tracemalloc

import pytest

from rankwatch.errors import InputError
from rankwatch.producers.replay import batcher
from rankwatch.producers.replay.replay import Replay
from rankwatch.units import SECOND
from tests.support.records import at, beats, collectives, decode, line, meta

DAY = 86_400


@pytest.fixture
def replay(tmp_path):
    def make(*contents, **options):
        for number, data in enumerate(contents):
            (tmp_path / f"f{number}").write_bytes(data)
        return Replay([tmp_path], **options)

    return make


def chunks(slices, rank):
    return [
        (now, chunk)
        for now, batches in slices
        for batch in batches
        for chunk in batch.chunks
        if chunk.meta.rank == rank
    ]


def events(slices, rank):
    return [event for _, chunk in chunks(slices, rank) for event in chunk.events]


def test_a_quiet_process_gets_empty_chunks_up_to_the_last_event_of_the_input(replay):
    slices = list(replay(meta(0) + beats(0.5, 1.5, 2.5, 3.5), meta(1) + beats(0.25)))
    assert [now for now, _ in slices] == [at(1), at(2), at(3), at(3.5)]
    assert [(c.first, len(c.events), c.idle_ns / SECOND) for _, c in chunks(slices, 1)] == [
        (0, 1, 0.75),
        (1, 0, 1.75),
        (1, 0, 2.75),
        (1, 0, 3.25),
    ]
    assert [(batch.job, batch.host) for batch in slices[0][1]] == [("default", "unknown")]


def test_a_process_is_spoken_for_only_between_its_meta_and_its_exit(replay):
    slices = list(replay(meta(0) + beats(9), meta(1, 2.5) + line("exit", 4.5, code=0)))
    assert [now for now, _ in chunks(slices, 1)] == [at(3), at(4), at(5)]


def test_jobs_are_not_stretched_to_each_others_end(replay):
    files = [
        meta(0, job="a") + beats(1.5),
        meta(1, job="b") + beats(5),
        meta(2, DAY, job="c") + beats(DAY + 0.5),
    ]
    slices = list(replay(*files))
    assert [now for now, _ in slices] == [*map(at, range(1, 6)), at(DAY + 0.5)]
    assert [chunk.idle_ns for _, chunk in chunks(slices, 0)] == [SECOND, 0]


def test_a_gap_of_years_takes_few_slices(replay):
    slices = list(replay(meta() + beats(1, 2, 1000 * DAY)))
    assert len(slices) < 200
    assert slices[-1][0] == at(1000 * DAY)


@pytest.mark.parametrize("absurd", [-1_800_000_000, 10**9])
@pytest.mark.parametrize("place", range(5))
def test_one_absurd_time_neither_holds_up_nor_hurries_its_file(replay, absurd, place):
    seconds = [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]
    data = meta() + beats(*seconds[:place], absurd, *seconds[place:])
    slices = list(replay(data))
    assert events(slices, 0) == decode(data)[1][1:]
    assert slices[-1][0] == at(5.5)
    assert all(chunk.idle_ns <= 2 * SECOND for _, chunk in chunks(slices, 0))


@pytest.mark.parametrize("skew", [40, -1_799_990_000])
def test_skewed_hosts_are_interleaved_and_keep_their_times(replay, skew):
    def rank(number, shift):
        head = meta(number, shift, host=f"h{number}")
        head += line("group", shift, group="world", ranks=[[0, 3, 1]])
        return head + collectives([shift + second + 0.5 for second in range(5)])

    slices = list(replay(rank(0, 0), rank(1, 0), rank(2, skew)))
    true, skewed = (
        [(now, len(c.events), c.idle_ns) for now, c in chunks(slices, r)] for r in (0, 2)
    )
    assert true == skewed
    assert events(slices, 2)[-1].ts == at(skew + 4.5)


def test_a_source_on_another_clock_adds_no_idleness(replay):
    rccl = b"Domain,Function,Process_Id,Start_Timestamp,End_Timestamp\nRCCL_API,ncclSend,1,50,90\n"
    slices = list(replay(meta(job="a") + beats(1, 2, 3), rccl))
    assert [now for now, _ in slices] == [at(1), at(2), at(3)]
    assert [(len(chunk.events), chunk.idle_ns) for _, chunk in chunks(slices, None)] == [(2, 0)]
    assert {batch.job for _, batches in slices for batch in batches} == {"a"}


def test_rotated_files_come_oldest_first(replay):
    head = meta(proc="p") + line("group", group="world", ranks=[0])
    parts = [head + collectives([n + 0.2, n + 0.4], first=2 * n) for n in (2, 0, 1)]
    slices = list(replay(parts[0], gzip.compress(parts[1]), parts[2]))
    assert [event.seq for event in events(slices, 0) if hasattr(event, "seq")] == list(range(6))
    assert len({chunk.file for _, chunk in chunks(slices, 0)}) == 3


def test_a_rotated_file_alone_starts_at_its_own_records(replay):
    slices = list(replay(meta(proc="p") + collectives([7200, 7200.5], first=900)))
    assert [now for now, _ in slices] == [at(7200.5)]


def test_each_process_of_a_file_counts_its_own_events(replay):
    slices = list(replay(meta(0) + beats(0.5, 1.5) + meta(1, 2) + beats(2.5, 3.5)))
    assert [(c.first, len(c.events)) for _, c in chunks(slices, 1)] == [(0, 0), (0, 1), (1, 1)]


def test_an_overfull_slice_comes_in_rounds(replay, monkeypatch):
    monkeypatch.setattr(batcher, "_SLICE_EVENTS", 100)
    slices = list(replay(meta() + beats(0) * 9000))
    assert len(events(slices, 0)) == 9000
    assert [chunk.behind for _, chunk in chunks(slices, 0)][-2:] == [True, False]


def test_job_and_world_size_options(replay):
    [(_, [batch])] = replay(meta(0, job="a", world=2), meta(3, job="b"), job="x", world_size=4)
    assert (batch.job, [chunk.meta.world for chunk in batch.chunks]) == ("x", [2, 4])
    with pytest.raises(InputError, match="raise --world-size"):
        replay(world_size=2)


def test_skips_are_sent_when_they_change(replay):
    slices = replay(meta() + beats(1, 2, 3) + b'{"ev":')
    [skips] = [skips for _, batches in slices for batch in batches for skips in batch.skips]
    assert skips.lines == 1
    assert skips.problems[0].endswith("f0:5: not a complete JSON record")


def test_folders_are_walked_and_each_trace_is_read_once(tmp_path):
    data = meta() + beats(*range(20))
    for name, content in {
        "deep/a": data,
        "deep/a.gz": gzip.compress(data),
        ".hidden/b": meta(1),
        "notes": b"hello",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    replay = Replay([tmp_path, tmp_path / "deep/a"])
    slices = list(replay)
    assert (len(events(slices, 0)), chunks(slices, 1)) == (20, [])
    assert replay.read_bytes == replay.total_bytes == len(data)
    ignored = sorted(os.path.basename(note.split(": ")[0]) for note in replay.ignored)
    assert ignored == ["a.gz", "notes", "pipe"]


def test_unusable_input_is_an_error_with_the_reason(replay, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        Replay([tmp_path / "absent"])
    with pytest.raises(InputError, match="no files in"):
        replay()
    with pytest.raises(InputError, match="f0: no usable record; line 1: no valid meta"):
        replay(beats(1))


def test_no_file_stays_open(replay):
    before = len(os.listdir("/dev/fd"))
    slices = iter(replay(*(meta(rank) + beats(1, 2, 3) for rank in range(200))))
    assert len(next(slices)[1][0].chunks) == 200
    assert len(os.listdir("/dev/fd")) < before + 50


def test_memory_does_not_grow_with_the_length_of_a_file(replay):
    def peak(count):
        slices = replay(meta() + beats(*(n / 100 for n in range(count))))
        tracemalloc.start()
        assert sum(len(batches[0].chunks[0].events) for _, batches in slices) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(50_000) < 1.5 * peak(10_000)
