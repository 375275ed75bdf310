"""The logic for NCCL, against a stand-in."""

from types import SimpleNamespace

import pytest

from rankwatch.producers.capture.runtime import flights, operators, session
from rankwatch.producers.capture.runtime.calls import Calls, Operator
from rankwatch.producers.capture.runtime.flights import DeviceClock, Flights
from rankwatch.producers.capture.runtime.trace import Trace
from tests.support.torch_jobs import only, records
from tests.support.torch_stand_in import COMM_ERROR, TIMEOUT, Keys, Tensor, Work, make_torch

MS = 1_000_000


class Rank:
    def __init__(self, path):
        self.path, torch = path, make_torch()
        self.torch = torch
        self.cuda, self.world = torch.cuda, torch.distributed.group.WORLD
        self.trace = Trace(str(path), 2**20, {"rank": 0}, lambda path: None)
        self.flights = Flights(self.trace, torch.cuda)
        self.calls = Calls(self.trace, self.flights, torch)
        operators.patch_batches(torch.distributed.ProcessGroup)
        operators.patch_graphs(torch.cuda.CUDAGraph)

    def dispatch(self, result, operator="allreduce_", backend="CUDA", async_op=True):
        """Calls an operator as torch's dispatcher does. The backend returns `result`."""
        args, passed = ([Tensor()], self.world, 1, async_op), []

        def redispatch(*arguments):
            passed.append(arguments)
            return result

        overload = SimpleNamespace(redispatch=redispatch)
        kernel = operators._kernel(self.torch, overload, Operator(operator, 1, 3))
        assert kernel(Keys({"BackendSelect", backend}), *args) is result
        assert passed == [({backend}, *args)]

    def call(self, work=None, operator="allreduce_"):
        self.dispatch(([], SimpleNamespace(work=work)), operator)
        return self.flights.by_work.get(id(work))

    def errors(self):
        self.ends()
        return [end.get("error") for end in only(records(self.path), "E")]

    def ends(self):
        self.flights.sweep()
        assert self.trace.on
        return [(end["id"], end.get("dur_ns")) for end in only(records(self.path), "E")]


@pytest.fixture
def rank(tmp_path, monkeypatch):
    rank = Rank(tmp_path / "rank0.jsonl")
    monkeypatch.setattr(session, "current", rank)
    yield rank
    rank.trace.release()


def test_calls_end_on_the_device_and_heartbeats_can_tell_how_far_it_is(rank):
    rank.call()
    rank.call()
    assert (rank.ends(), rank.flights.reached()) == ([], -1)
    rank.cuda.run(100)
    assert (rank.ends(), rank.flights.reached()) == ([], 0)
    rank.cuda.run(7, 50, 3)
    assert (rank.ends(), rank.flights.reached()) == ([(0, 7 * MS), (1, 3 * MS)], 1)


def test_wait_ends_nothing_and_only_the_time_that_it_holds_the_stream_counts(rank):
    work = Work()
    assert rank.flights.wait(rank.call(work), work.wait) is True
    assert not rank.flights.by_work, "the Work would keep its tensors alive"
    rank.cuda.run(1, 40)
    assert rank.ends() == []
    rank.cuda.run(5)
    assert rank.ends() == [(0, 5 * MS)]


@pytest.mark.parametrize("result", [None, ([], None), SimpleNamespace(work=None)])
def test_without_a_work_a_gpu_call_ends_by_its_event_and_a_host_call_at_once(rank, result):
    rank.dispatch(result)
    rank.dispatch(result, backend="CPU")
    assert rank.ends() == [(1, None)]
    rank.cuda.run(1, 6)
    assert rank.ends() == [(1, None), (0, 6 * MS)]


@pytest.mark.parametrize(
    ("backend", "async_op", "polled"),
    [("CPU", False, False), ("CPU", True, True), ("CUDA", False, True)],
)
def test_only_a_blocking_host_call_leaves_the_poller_asleep(rank, backend, async_op, polled):
    rank.dispatch(SimpleNamespace(work=Work()), backend=backend, async_op=async_op)
    assert rank.flights._wake.is_set() == polled


def test_fake_tensors_are_no_call_and_another_accelerator_turns_tracing_off(rank):
    rank.dispatch(None, backend="Meta")
    assert rank.trace.on
    rank.dispatch(None, backend="XPU")
    _, off = records(rank.path)
    assert "XPU" in off["reason"]


def test_a_work_that_is_awaited_in_cpp_counts_from_when_the_device_reached_it(rank, monkeypatch):
    monkeypatch.setattr(flights, "time_ns", lambda: int(rank.cuda.now_ms * MS))
    work = Work()
    rank.call(work)
    rank.cuda.run(500)  # The host is this far ahead.
    assert rank.ends() == []
    rank.cuda.now_ms += 20
    work.completed = True
    assert rank.ends() == [(0, 20 * MS)]


def test_a_work_that_an_error_completed_has_failed(rank):
    work = Work()
    rank.call(work)
    rank.cuda.run(1)
    work.completed = True
    work.marks.append(COMM_ERROR)
    assert rank.errors() == ["RuntimeError: NCCL had a communication error"]


def test_events_behind_an_aborted_kernel_are_no_success(rank):
    work = Work()
    rank.flights.wait(rank.call(work), work.wait)
    work.marks.append(TIMEOUT)
    rank.cuda.run(1, 1, 600_000)
    assert rank.errors() == ["RuntimeError: NCCL timed out"]


@pytest.mark.parametrize("has_work", [False, True])
def test_a_call_without_a_result_of_its_own_fails_with_its_group(rank, has_work):
    work = Work()
    rank.call(work if has_work else None)
    rank.world.error, work.completed = TIMEOUT, True
    rank.cuda.run(*[1] * len(rank.cuda.queued))
    assert rank.errors() == ["RuntimeError: NCCL timed out"]


@pytest.mark.parametrize("has_result", [False, True])
def test_a_call_is_cancelled_only_where_torch_has_no_way_to_tell(rank, has_result):
    rank.world._get_backend = lambda device: object()
    work = Work() if has_result else SimpleNamespace(is_completed=lambda: True)
    work.completed = True
    rank.call(work)
    rank.cuda.run(1)
    assert rank.errors() == ([None] if has_result else [])
    assert len(only(records(rank.path), "cancel", id=0)) == (not has_result)


def test_a_batch_ends_as_one_after_its_launch(rank):
    rank.world._start_coalescing()
    rank.call(operator="send")
    rank.call(operator="recv_")
    rank.cuda.run(1, 1)
    assert rank.ends() == []
    work = rank.world._end_coalescing(Work())
    assert rank.ends() == []
    work.completed = True
    assert [span for span, _ in rank.ends()] == [0, 1]


def test_a_graph_capture_is_left_alone_and_each_replay_is_opaque(rank):
    rank.call()
    rank.cuda.run(1, 2)
    graph = rank.cuda.CUDAGraph()
    graph.capture_begin()
    rank.call()
    assert rank.ends() == []
    graph.capture_end()
    graph.replay()
    rank.call()
    rank.cuda.run(1, 30)
    assert rank.ends() == [(0, 2 * MS), (1, 30 * MS)]
    begins = only(records(rank.path), "B")
    assert [(b["cat"], b.get("seq")) for b in begins] == [
        ("coll", 0),
        ("opaque", None),
        ("coll", 1),
    ]


def test_calls_past_the_limit_cancel_the_oldest_with_one_warning(rank, monkeypatch, capsys):
    monkeypatch.setattr(flights, "MAX_FLIGHTS", 2)
    for _ in range(4):
        rank.call()
    assert [record["id"] for record in only(records(rank.path), "cancel")] == [0, 1]
    assert capsys.readouterr().err.count("no longer traced") == 1


def test_a_failed_gpu_fails_the_call_and_not_the_capture(rank):
    def query():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    rank.call(Work()).start.query = query
    assert rank.ends() == [(0, None)]
    assert "ECC" in records(rank.path)[-1]["error"]


def test_the_device_clock_keeps_the_earliest_sighting():
    def event(at_ms):
        return SimpleNamespace(at_ms=at_ms, elapsed_time=lambda later: later.at_ms - at_ms)

    clock = DeviceClock()
    sightings = [(0, 9), (100, 1), (200, 40), (150, 95)]
    errors = [clock.place(event(at), (at + late) * MS) / MS - at for at, late in sightings]
    assert errors == pytest.approx([9, 1, 1, 1], abs=0.05)
