"""The capture under PyTorch's real NCCL backends, on the simulated GPU of lab/gpu.

By default each test runs on the releases in its `on` mark, which keeps CI within its time.
GPU_TORCH=2.11.0,2.16.0 runs every test on those releases, and GPU_TORCH=real on real GPUs, with
the torch of the Python in GPU_PYTHON.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import orjson
import pytest

from lab.gpu.__main__ import NEWEST_TORCH
from lab.gpu.build import simulated
from lab.gpu.job import Job, Machine
from lab.processes import wait_until
from tests.support.torch_jobs import only

OLD, NEW = "2.11.0", NEWEST_TORCH
CHOSEN = os.environ.get("GPU_TORCH")
TIMEOUT_S = 300
SECOND = 1e9


def on(*releases):
    return pytest.mark.parametrize("torch", CHOSEN.split(",") if CHOSEN else releases)


def cases(**releases):
    """For each scenario, the releases that it runs on by default."""
    pairs = [
        (name, release)
        for name, default in releases.items()
        for release in (CHOSEN.split(",") if CHOSEN else default)
    ]
    return pytest.mark.parametrize(("name", "torch"), pairs)


@pytest.fixture
def start(tmp_path, torch):
    real = Machine(os.environ.get("GPU_PYTHON", sys.executable))
    machine = real if torch == "real" else simulated(torch)

    def start(name, ranks=3, traced=True):
        return Job(machine, name, ranks, tmp_path / ("traced" if traced else "plain"), traced)

    return start


def ended(job):
    with job:
        assert not job.run(TIMEOUT_S)
    return job


def verdict(job):
    """The job as `analyze` sees it now, but for slowdowns, which a busy machine does cause."""
    command = [sys.executable, "-m", "rankwatch", "analyze", job.traces, "--json"]
    (status,) = orjson.loads(subprocess.check_output(command))["jobs"]
    incidents = status["incidents"]
    status["alerts"] = [i for i in incidents if i["severity"] != "info" and i["kind"] != "slowdown"]
    return status


def first_alert(job):
    with job:
        assert job.run(TIMEOUT_S)
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(4)
            if alerts := verdict(job)["alerts"]:
                assert not any(only(job.records(rank), "off") for rank in range(2))
                return alerts[0]
    pytest.fail("no alert")


def calls(job, rank=0):
    """Each call's begin, with the keys of its end, if it has one, under `end`."""
    trace = job.records(rank)
    assert not only(trace, "off")
    ends = {end["id"]: end for end in only(trace, "E")}
    begins = (begin for begin in only(trace, "B") if begin["cat"] not in ("step", "phase"))
    return [{**begin, "end": ends.get(begin["id"])} for begin in begins]


def assert_all_succeeded(job):
    for rank in range(job.ranks):
        assert [call for call in calls(job, rank) if "dur_ns" not in (call["end"] or {})] == []
        assert job.report(f"rank{rank}")["contexts_on_other_gpus"] == []


def assert_same_memory(job, plain):
    for rank in range(job.ranks):
        peak, usual = (run.report(f"rank{rank}")["peak_mib"] for run in (job, plain))
        assert peak <= usual + max(0.02 * usual, 64)


@cases(
    ddp=[NEW],
    fsdp1=[OLD],
    fsdp2=[],
    no_sync=[OLD],
    grad_scaler=[NEW],
    pipeline=[NEW],
    experts=[OLD],
    graphed=[NEW],
    graphed_compute=[],
)
def test_healthy_training_is_quiet_and_has_its_steps(start, name):
    job = ended(start(name))
    status = verdict(job)
    assert (status["state"], status["alerts"]) == ("finished", [])
    assert_all_succeeded(job)
    # The first iteration has no span, and GradScaler calls no optimizer in four.
    assert status["step"] == {"grad_scaler": 10, "graphed": 16}.get(name, 14)
    if CHOSEN:
        assert_same_memory(job, ended(start(name, traced=False)))


@cases(
    ddp_start=[OLD, NEW],
    futures=[],
    backend_calls=[],
    large_ddp=[],
    large_fsdp1=[],
    large_fsdp2=[],
)
def test_healthy_calls_on_large_tensors_take_no_more_memory(start, name):
    with ThreadPoolExecutor() as pool:
        job, plain = pool.map(ended, [start(name, 2, traced) for traced in (True, False)])
    assert_same_memory(job, plain)
    assert_all_succeeded(job)


@on(OLD, NEW)
def test_every_way_to_call_has_an_end(start):
    job = ended(start("patterns"))
    assert_all_succeeded(job)
    names = "all_reduce broadcast reduce all_gather all_gather_into_tensor reduce_scatter_tensor"
    rest = "all_reduce send recv broadcast broadcast all_reduce all_reduce all_reduce"
    expected = f"{names} all_to_all barrier " * 2 + rest
    assert [call["name"] for call in calls(job)] == expected.split()
    assert job.records(1)[0]["gpu_uuid"] == job.report("rank1")["gpu_uuid"]
    assert verdict(job)["alerts"] == []


@on(NEW)
def test_a_call_lasts_as_long_as_it_holds_the_stream(start, torch):
    job = ended(start("durations", 2))
    took = {call.get("bytes", 0) // 4: call["end"]["dur_ns"] / SECOND for call in calls(job)}
    blocking, awaited, overlapped, in_cpp = (took[size] for size in (1, 2, 3, 4))
    assert min(blocking, awaited, in_cpp, took.get(5, 1)) > 0.4 > overlapped
    assert torch != NEW or 5 in took


@on(OLD)
def test_another_librarys_graph_capture_succeeds(start):
    job = ended(start("foreign_graph", 2))
    assert job.report("rank0")["error"] == 0
    assert_all_succeeded(job)


@on(OLD)
def test_the_gpu_is_named_without_a_context_and_corrected_at_its_first_call(start, torch):
    job = ended(start("other_gpu", 1))
    trace, result = job.records(0), job.report("rank0")
    assert result["contexts_after_init"] == result["contexts_on_other_gpus"] == []
    names = [trace[0]["gpu_uuid"], *(note["text"] for note in only(trace, "note", kind="gpu"))]
    assert names[-1] == result["gpu_uuid"]
    assert torch == "real" or trace[0]["pci"] == "00000000:8A:00.0"


@on(OLD)
def test_aborted_calls_fail(start):
    with start("abort", 2) as job:
        assert job.run(TIMEOUT_S)
        ends = [call["end"] for call in calls(job)]
    assert ["error" in end for end in ends] == [False, True, True]


@on(OLD)
def test_the_watchdogs_timeout_is_recorded(start):
    with start("watchdog", 2) as job:
        assert job.run(TIMEOUT_S)
        (timeout,) = wait_until(lambda: only(job.records(0), "timeout"), 60)
    assert timeout["waited_ns"] > 5 * SECOND


@on(OLD)
def test_only_the_call_that_blocks_the_stream_stays_open(start):
    with start("blocked_by_a_later_call", 2) as job:
        assert job.run(TIMEOUT_S)
        wait_until(lambda: [c["name"] for c in calls(job) if not c["end"]] == ["broadcast"], 60)


@cases(
    hang_gpu=[OLD],
    hang_host=[],
    hang_fsdp1=[],
    hang_fsdp2=[NEW],
    hang_no_sync=[],
    hang_grad_scaler=[],
    hang_pipeline=[],
    hang_experts=[],
    hang_graphed=[],
    hang_graphed_compute=[OLD],
    shrink=[OLD],
)
def test_a_stuck_rank_is_named_with_its_gpu(start, name):
    job = start(name)
    alert = first_alert(job)
    assert (alert["kind"], alert["culprits"]) == ("hang", [2])
    assert alert["devices"] == [job.records(2)[0]["gpu_uuid"]]


@on(NEW)
def test_heartbeats_go_on_while_queries_block(start, torch):
    with start("blocked_queries") as job:
        assert job.run(TIMEOUT_S)
        beats = len(only(job.records(0), "hb"))
        wait_until(lambda: len(only(job.records(0), "hb")) > beats + 16, 60)
        assert torch == "real" or "reached" not in only(job.records(0), "hb")[-1]


@on(NEW)
def test_a_gpu_fault_in_the_captures_own_call_is_a_crash(start):
    job = start("gpu_fault")
    alert = first_alert(job)
    assert (alert["kind"], alert["culprits"]) == ("crash", [2])
    assert not only(job.records(2), "off")


@on(OLD)
def test_a_group_built_by_hand_is_opaque(start):
    with start("weight_update") as job:
        assert job.run(TIMEOUT_S)
    assert [group["group"] for group in only(job.records(0), "group")] == ["world"]
    assert {call["cat"] for call in calls(job) if call["name"] == "broadcast"} == {"opaque"}


@on(NEW)
def test_a_device_that_may_wait_in_an_untraced_library_is_not_blamed(start):
    alert = first_alert(start("untraced_library"))
    assert (alert["kind"], alert["culprits"]) == ("hang", [])
    assert "DeepEP" in " ".join(alert["evidence"])


@cases(slow_gpu=[OLD])
def test_a_slow_gpu_is_a_straggler(start, name):
    alerts = verdict(ended(start(name)))["alerts"]
    assert [(alert["kind"], alert["culprits"]) for alert in alerts] == [("straggler", [2])]
