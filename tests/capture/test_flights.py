"""The rules for open calls that no job on the simulated GPU reaches (tests/heavy/test_gpu.py)."""

from types import SimpleNamespace

import pytest

from rankwatch.producers.capture.runtime import flights, identity, outcomes
from rankwatch.producers.capture.runtime.cuda import DeviceClock
from rankwatch.producers.capture.runtime.flights import Flight, Flights
from rankwatch.producers.capture.runtime.holding import MAX_HELD_BYTES, Holding
from rankwatch.producers.capture.runtime.poller import Poller
from rankwatch.producers.capture.runtime.trace import Trace
from tests.support.torch_jobs import only, records

MS = 1_000_000


@pytest.fixture
def trace(tmp_path):
    trace = Trace(str(tmp_path / "rank0.jsonl"), 2**20, {"rank": 0}, lambda path: None)
    yield trace
    trace.release()


@pytest.mark.parametrize("blocking", [True, False])
def test_only_a_blocking_host_call_leaves_the_poller_asleep(trace, blocking):
    open_calls, flight = Flights(trace), Flight(0)
    flight.blocking = blocking
    open_calls.launched(flight, object())
    assert open_calls.wake.is_set() != blocking


def test_calls_past_the_limit_cancel_the_oldest_and_warn_once(trace, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(flights, "MAX_FLIGHTS", 2)
    open_calls = Flights(trace)
    for span in range(4):
        open_calls.launched(Flight(span), object())
    assert [record["id"] for record in only(records(tmp_path / "rank0.jsonl"), "cancel")] == [0, 1]
    assert capsys.readouterr().err.count("no longer traced") == 1


def test_a_blocking_call_that_lasts_is_not_polled_under_the_gil(trace):
    open_calls, flight = Flights(trace), Flight(0, on_device=True)
    flight.gpu = SimpleNamespace(select=lambda: None)
    flight.blocking, flight.start_ns = True, 1
    pending = SimpleNamespace(done=lambda: False)
    # Without `is_completed`, a use of it would fail.
    open_calls.launched(flight, SimpleNamespace(get_future_result=lambda: pending))
    assert flight.result is None
    Poller(trace, open_calls, {})._round()
    assert (trace.on, flight.result, open_calls.unfinished) == (True, pending, True)


def test_only_storages_that_the_program_may_free_count_against_the_bound():
    class Storage:
        def nbytes(self):
            return MAX_HELD_BYTES

    holding, bucket = Holding(), Storage()
    assert holding.admit(0, holding.cost([bucket]))
    assert not holding.admit(1, holding.cost([Storage()]))
    holding.backward()
    assert holding.admit(2, holding.cost([bucket]))
    holding.release(0)
    assert holding.admit(3, holding.cost([Storage()]))


@pytest.mark.parametrize(
    ("result", "backend_error", "outcome"),
    [(2, 0, 2), ("pending", 1, 1), (None, 1, 1), ("pending", None, 0), (None, None, None)],
)
def test_a_call_fails_by_its_result_or_with_its_group(result, backend_error, outcome):
    future = SimpleNamespace(done=lambda: result != "pending", value=lambda: result)
    backend = (
        object() if backend_error is None else SimpleNamespace(get_error=lambda: backend_error)
    )
    group = SimpleNamespace(_get_backend=lambda device: backend)
    assert outcomes.device_outcome(None if result is None else future, group, None) == outcome


def test_the_device_clock_keeps_the_earliest_sighting():
    clock, errors, previous = DeviceClock(), [], None
    for at, late in [(0, 9), (100, 1), (200, 40), (150, 95)]:
        gap_ns = None if previous is None else (at - previous) * MS
        errors.append(clock.place(gap_ns, (at + late) * MS) / MS - at)
        previous = at
    assert errors == pytest.approx([9, 1, 1, 1], abs=0.05)


def test_meta_has_slurms_name_for_the_node(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "gpu-017")
    assert identity.meta(0, 1, None, False)["node"] == "gpu-017"
