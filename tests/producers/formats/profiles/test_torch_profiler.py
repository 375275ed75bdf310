import orjson
import pytest

from rankwatch.events import Group
from rankwatch.limits import MAX_GROUPS
from tests.support.profiles import begins, lengths, saved_forms
from tests.support.records import EPOCH, decode
from tests.support.verdicts import analyze, verdicts

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def span(category, name, start, length, tid=1, **args):
    pid = 0 if category == "kernel" else 77
    keys = {"cat": category, "name": name, "pid": pid, "tid": tid, "ts": start, "dur": length}
    return {"ph": "X", **keys, "args": args}


def step(number, start, length):
    return span("user_annotation", f"ProfilerStep#{number}", start, length)


def kernel(name, launched, start, length, stream=7, **args):
    return [
        span("cuda_runtime", "cudaLaunchKernel", launched, 1, correlation=launched),
        span("kernel", name, start, length, stream, correlation=launched, **args),
    ]


def trace(records, rank=1, **job):
    return {
        "schemaVersion": 1,
        "distributedInfo": {"rank": rank, "world_size": 4, **job},
        "traceEvents": [{"ph": "M", "name": "process_name", "args": {"name": "x"}}, *records],
        "baseTimeNanoseconds": EPOCH,
    }


def read(records, **job):
    return decode(orjson.dumps(trace(records, **job)))[1]


RECORDS = [
    step(2, 0, 100),
    step(3, 100, 100),
    span("user_annotation", "nccl:all_to_all", 10, 5),
    span("gpu_user_annotation", "nccl:all_to_all", 50, 20),
    span("user_annotation", "gloo:barrier", 20, 5),
    *kernel("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", 12, 50, 20),
    *kernel("gemm", 30, 70, 60),
    *kernel("__amd_rocclr_copyBuffer", 101, 130, 5),
    *kernel(ALL_REDUCE, 110, 140, 10.5),
]


@pytest.mark.parametrize("form", saved_forms({}))
def test_kernels_become_collectives_and_steps_follow_the_device(form):
    decoder, events = decode(saved_forms(trace(RECORDS))[form], 11)
    assert [(b.ts - EPOCH, b.name, b.step or b.seq) for b in begins(events)] == [
        (0, "step", 2),
        (50_000, "all_to_all", 200_000),
        (130_000, "step", 3),
        (140_000, "all_reduce", 200_001),
    ]
    assert lengths(events, "coll") == [20_000, 10_500]
    assert (events[0].rank, events[0].world, events[0].pid, decoder.skipped) == (1, 4, 77, 0)
    assert [event.ts for event in events] == sorted(event.ts for event in events)


def test_a_trace_may_be_one_line_of_any_length():
    assert read([span("cpu_op", "x" * (2 << 20), 0, 1), *RECORDS]) == read(RECORDS)


def test_unescaped_bytes_in_a_name_do_no_harm():
    for junk in (b"\xff", b"\t"):
        data = orjson.dumps(trace(RECORDS)).replace(b"gemm", b"ge" + junk)
        assert decode(data)[1] == read(RECORDS)


@pytest.mark.parametrize("world_name", ["0", 0])
def test_groups_come_from_a_kernels_arguments(world_name):
    args = {"Collective name": "allreduce", "In msg nelems": 8, "dtype": "Half"}
    pair = {"Process Group Name": "5", "Process Group Ranks": "[1, 3]", **args}
    world = {"Process Group Name": world_name, **args}
    events = read(
        kernel("ncclDevKernel_Generic", 1, 5, 1, **pair) + kernel(ALL_REDUCE, 2, 6, 1, 8, **world),
        pg_count=2,
    )
    assert [(b.group, b.seq, b.bytes) for b in begins(events)] == [("5", 0, 16), ("world", 0, 16)]
    assert events[1] == Group(events[0].ts, "5", [1, 3])


@pytest.mark.parametrize(
    "records",
    [
        kernel(ALL_REDUCE, 1, 5, 1) + kernel(ALL_REDUCE, 2, 6, 1, stream=8),
        kernel("ncclDevKernel_SendRecv", 1, 5, 1),
        [step(1, 3, 9), *kernel(ALL_REDUCE, 1, 5, 1)],
    ],
    ids=["group unknown", "peer unknown", "launched before the window"],
)
def test_kernels_that_cannot_be_paired_are_not_numbered(records):
    assert {begin.cat for begin in begins(read(records))} - {"step"} == {"opaque"}


def test_calls_in_groups_past_the_limit_are_counted():
    records = []
    for n in range(1, MAX_GROUPS + 2):
        group = {"Process Group Name": str(n), "Process Group Ranks": "[1, 3]"}
        records += kernel(ALL_REDUCE, n, n, 1, **group)
    decoder, events = decode(orjson.dumps(trace(records)))
    assert (len(begins(events, "coll")), decoder.skipped) == (MAX_GROUPS, 1)


def test_bad_events_are_counted_and_an_empty_trace_is_explained():
    decoder, _ = decode(orjson.dumps(trace([*RECORDS, step(4, 1e30, 1), step(5, None, 1), 3])))
    assert decoder.skipped == 3
    assert "without collectives" in decode(orjson.dumps(trace([])))[0].rejected


def save_window(folder, steps, slow=None):
    for rank in range(4):
        records = []
        for number in steps:
            start, work = number * 200_000, 190_000 if rank == slow or slow is None else 100_000
            records += [step(number, start, 200_000)]
            records += kernel(ALL_REDUCE, start + 10, start + work, 199_000 - work)
        (folder / f"{rank}.{steps[0]}.json").write_bytes(orjson.dumps(trace(records, rank)))


@pytest.mark.parametrize("slow", [None, 2])
def test_windows_of_one_process_add_up(tmp_path, slow):
    for first in (0, 1000, 2000):
        save_window(tmp_path, range(first, first + 20), slow)
    job = analyze(tmp_path)
    assert (job["attempt"], job["spans"]) == (0, 4 * 60 * 2)
    assert verdicts(tmp_path) == ([] if slow is None else [("straggler", [2])])


def test_windows_that_are_offset_between_ranks_raise_no_mismatch(tmp_path):
    names = [ALL_REDUCE, "ncclDevKernel_Broadcast_RING_LL"] * 9
    for rank in range(4):
        records = [r for n, name in enumerate(names) for r in kernel(name, n * 10, n * 10 + 1, 5)]
        (tmp_path / f"{rank}.json").write_bytes(
            orjson.dumps(trace(records[2 * (rank == 3) :], rank))
        )
    assert verdicts(tmp_path) == []


@pytest.mark.parametrize(
    ("folder", "collectives", "unpaired"),
    [
        ("param-dlrm-8rank", 8, 0),
        ("hta-collective-args", 21, 0),
        ("hta-2-of-128", 0, 10),
        ("hta-no-collectives", 0, 0),
    ],
)
def test_published_traces(shared, folder, collectives, unpaired):
    path = shared / "samples/kineto" / folder
    decoder, events = decode(min(path.iterdir()).read_bytes())
    counts = len(begins(events, "coll")), len(begins(events, "opaque"))
    assert (*counts, decoder.skipped) == (collectives, unpaired, 0)
    assert verdicts(path) == []


def test_a_recorded_gloo_job_shows_its_straggler(shared):
    assert verdicts(shared / "cases/profiler/gloo-ddp-slow-rank") == [("straggler", [2])]
