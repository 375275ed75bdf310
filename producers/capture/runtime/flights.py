"""Calls that have returned to the program and are not over, and how their ends are found.

On the host, a call is over when `wait()` returns or its Work is completed. On a GPU both the call
and `wait()` only enqueue, so the end is read from CUDA events, by queries that never block.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic, sleep, time_ns
from typing import Any

from . import outcomes
from .trace import Trace, say

MAX_FLIGHTS = 8192
_POLL_S = 0.002
_SLOWEST_POLL_S = 0.05
_LOOKAHEAD = 8
"""How many calls that the device has not started a sweep looks past, for other streams."""
_DRIFT = 2e-4
"""More than the host's clock can gain on a device's."""


class Flight:
    """One call, or a batch of them that is launched as one."""

    __slots__ = (
        "blocking", "device", "end", "group", "result", "spans", "start", "start_ns", "started",
        "storages", "then", "waits", "work",
    )  # fmt: skip

    def __init__(self, span: int, start: Any = None, device: Any = None) -> None:
        self.spans = [span]
        self.start, self.device = start, device
        """The CUDA event before the call, and its device. None for a call on the host."""
        self.started = start is None
        self.blocking = False
        """A call on the host that the program waits for at once, which needs no poller."""
        self.start_ns = 0
        """When the device reached `start`, on the host's clock."""
        self.group: Any = None
        self.result: Any = None
        """With the process group, what knows whether a call on the device has failed."""
        self.waits: Any = None
        """The CUDA event before the program's `wait()`: up to there, the stream did other work."""
        self.end: Any = None
        self.work: Any = None
        self.storages: Collection[int] = ()
        self.then: Callable[[Any], None] | None = None
        """Is given the Work after a call on the host has succeeded."""


class DeviceClock:
    """Places a device's events on the host's clock without synchronising.

    Each is placed by its distance from the one before, and never after the moment at which it is
    seen to be over. So the estimate approaches the truth from above.
    """

    def __init__(self) -> None:
        self._event: Any = None
        self._ns = 0

    def place(self, event: Any, now_ns: int) -> int:
        if self._event is not None:
            gap_ns = self._event.elapsed_time(event) * 1e6
            now_ns = min(now_ns, self._ns + int(gap_ns + abs(gap_ns) * _DRIFT))
        self._event, self._ns = event, now_ns
        return now_ns


class Flights:
    def __init__(self, trace: Trace, cuda: Any) -> None:
        """`cuda` is `torch.cuda`."""
        self._trace, self._cuda = trace, cuda
        self._open: dict[int, Flight] = {}
        """By first span. Whichever thread removes a flight writes its end."""
        self.by_work: dict[int, Flight] = {}
        """By `id` of the Work, whose Python object is the same for as long as we hold it."""
        self.by_storage: dict[int, Flight] = {}
        self._clocks: dict[Any, DeviceClock] = defaultdict(DeviceClock)
        self._sweeping = threading.Lock()
        self._graph_captures = 0
        self._last_stream: tuple[Any, Any] | None = None
        """The device and the stream of the newest call."""
        self._overflowed = False
        self._wake = threading.Event()

    def event(self, device: Any) -> Any:
        event = self._cuda.Event(enable_timing=True)
        stream = self._cuda.current_stream(device)
        event.record(stream)
        self._last_stream = device, stream
        return event

    def launched(self, flight: Flight, work: Any) -> None:
        """The call has returned. Without a Work it is over, or lies on the current stream."""
        if work is not None:
            flight.work = work
            if flight.start is not None:
                flight.result = outcomes.result_of(work)
            self.by_work[id(work)] = flight
            for storage in flight.storages:
                self.by_storage[storage] = flight
        elif flight.start is not None:
            flight.end = self.event(flight.device)
        else:
            self._trace.end(flight.spans[0])
            return
        self._open[flight.spans[0]] = flight
        if len(self._open) > MAX_FLIGHTS:
            self._give_up_oldest()
        # Each round of the poller takes the GIL from the program.
        if not (flight.blocking or self._wake.is_set()):
            self._wake.set()

    def wait(self, flight: Flight, wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs the program's own wait for this flight."""
        if flight.start is not None:
            flight.waits = self._mark(flight)
        try:
            result = wait(*args, **kwargs)
        except Exception as error:
            self.finish(flight, error)
            raise
        if flight.start is None:
            self.finish(flight)
        elif flight.waits is not None:
            flight.end = self._mark(flight)
            # The Work holds the call's tensors, which the program may now want to free.
            self._drop_work(flight)
        return result

    def finish(self, flight: Flight, error: BaseException | None = None) -> None:
        work = flight.work
        if self._take(flight):
            for span in flight.spans:
                self._trace.end(span, error)
            if flight.then is not None and error is None:
                flight.then(work)

    def reached(self) -> int:
        """The device has started every call up to this id."""
        unstarted = (span for span, flight in self._open.copy().items() if not flight.started)
        return min(unstarted, default=self._trace.last_id + 1) - 1

    @property
    def unfinished(self) -> bool:
        return bool(self._open)

    def device_is_busy(self) -> bool:
        """Whether the default stream, or that of the newest call, has work left."""
        if self._last_stream is None:
            return False
        device, stream = self._last_stream
        with self._sweeping, suppress(RuntimeError, AttributeError):
            if not self._graph_captures:
                return not (stream.query() and self._cuda.default_stream(device).query())
        return False

    def graph_capture(self, begins: bool) -> None:
        """A query from any thread would invalidate a CUDA graph that is being captured."""
        with self._sweeping:
            self._graph_captures = max(self._graph_captures + (1 if begins else -1), 0)

    def poll(self) -> None:
        """Sweeps while there are flights, until the trace is closed and `stop` is called."""
        while self._trace.on:
            self._wake.wait()
            ends, since = self._trace.ends, monotonic()
            while self._trace.on:
                sleep(min(max((monotonic() - since) / 100, _POLL_S), _SLOWEST_POLL_S))
                self.sweep()
                if ends != self._trace.ends:
                    ends, since = self._trace.ends, monotonic()
                if not self._open:
                    self._wake.clear()
                    if not self._open:
                        break
        for held in (self._open, self.by_work, self.by_storage):
            held.clear()

    def stop(self) -> None:
        self._wake.set()

    def sweep(self, devices: bool = True) -> None:
        if not self._open or not self._sweeping.acquire(blocking=False):
            return
        try:
            lookahead = _LOOKAHEAD if devices and not self._graph_captures else 0
            for flight in self._open.copy().values():
                if flight.start is None:
                    self._check_host(flight)
                elif lookahead:
                    self._check_device(flight)
                    lookahead -= not flight.started
        except Exception as error:
            self._trace.fail(error)
        finally:
            self._sweeping.release()

    def _check_host(self, flight: Flight) -> None:
        work = flight.work
        if work is not None and work.is_completed():
            self.finish(flight, outcomes.host_failure(work))

    def _check_device(self, flight: Flight) -> None:
        try:
            if not (flight.started or self._starts(flight)):
                return
            work, end = flight.work, flight.end
            if not (end.query() if end is not None else work is not None and work.is_completed()):
                return
        except RuntimeError as error:  # The GPU has failed, which is the job's fault and not ours.
            flight.started = True
            self.finish(flight, error)
            return
        outcome: int | None = outcomes.SUCCESS
        if work is not None or flight.group is not None:  # Else it is a graph's replay.
            outcome = outcomes.device_outcome(flight.result, flight.group, flight.device)
        if outcome is None:
            self._cancel(flight)
        elif outcome != outcomes.SUCCESS:
            self.finish(flight, outcomes.device_failure(outcome))
        else:
            self._end_on_device(flight, end)

    def _starts(self, flight: Flight) -> bool:
        if flight.start.query():
            # Placed at first sight: by the call's end, the clock would be late by its length.
            flight.start_ns = self._place(flight, flight.start)
            flight.started = True
        return flight.started

    def _end_on_device(self, flight: Flight, end: Any) -> None:
        if end is not None:
            start = flight.start if flight.waits is None else flight.waits
            ts, dur_ns = self._place(flight, end), int(start.elapsed_time(end) * 1e6)
        else:
            ts = time_ns()
            dur_ns = ts - flight.start_ns
        if self._take(flight):
            for span in flight.spans:
                self._trace.end_on_device(span, ts, max(dur_ns, 0))

    def _place(self, flight: Flight, event: Any) -> int:
        return self._clocks[flight.device].place(event, time_ns())

    def _give_up_oldest(self) -> None:
        if not self._overflowed:
            self._overflowed = True
            say(f"over {MAX_FLIGHTS} calls are unfinished, so the oldest are no longer traced")
        oldest = self._open.get(min(self._open.copy()))
        if oldest is not None:
            self._cancel(oldest)

    def _cancel(self, flight: Flight) -> None:
        if self._take(flight):
            for span in flight.spans:
                self._trace.record("cancel", id=span)

    def _mark(self, flight: Flight) -> Any:
        try:
            return None if self._cuda.is_current_stream_capturing() else self.event(flight.device)
        except Exception as error:
            self._trace.fail(error)
            return None

    def _take(self, flight: Flight) -> bool:
        self._drop_work(flight)
        return self._open.pop(flight.spans[0], None) is not None

    def _drop_work(self, flight: Flight) -> None:
        self.by_work.pop(id(flight.work), None)
        for storage in flight.storages:
            if self.by_storage.get(storage) is flight:
                self.by_storage.pop(storage, None)
        flight.work = None
