"""Calls that have returned to the program and are not over.

On the host, a call is over when `wait()` returns or its Work is completed. On a GPU both the call
and `wait()` only enqueue, so they are marked with CUDA events, which `poller.py` reads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from typing import Any

from . import outcomes
from .cuda import Event, Gpu, GpuFault
from .holding import Holding
from .trace import Trace, say

MAX_FLIGHTS = 8192


class Flight:
    """One call, or a batch of them that is launched as one."""

    blocking = False
    """The program waits for it at once. On the host it then needs no poller."""
    then: Callable[[Any], None] | None = None
    """Is given the Work after a call on the host has succeeded."""
    work: Any = None
    held_bytes = 0
    """What holding the Work may cost in GPU memory."""
    storages: Collection[int] = ()
    group: Any = None
    result: Any = None
    """With the process group, what knows whether a call on the device has failed."""
    start_ns = 0
    """When the device reached `start`, on the host's clock. 0 until it is seen there."""
    waits: Event | None = None
    """The event before the program's `wait()`: up to there, the stream did other work."""
    end: Event | None = None
    gpu: Gpu
    start: Event
    """The event before the call. Only a call on the device has it, and a `gpu`."""

    def __init__(self, span: int, on_device: bool = False) -> None:
        self.spans, self.on_device = [span], on_device


class Flights:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.on_host: dict[int, Flight] = {}
        self.on_device: dict[int, Flight] = {}
        """Both by first span. Whichever thread removes a flight writes its end."""
        self.by_work: dict[int, Flight] = {}
        """By `id` of the Work, whose Python object is the same for as long as we hold it."""
        self.by_storage: dict[int, Flight] = {}
        self.holding = Holding()
        self.wake, self.hurry = threading.Event(), threading.Event()
        """For the poller: there are flights, and there is one that only polling can time."""
        self._overflowed = False

    def launched(self, flight: Flight, work: Any, to_python: bool = True) -> None:
        """The call has returned. Without a Work it is over, or lies on the current stream.

        `to_python` says that the Work goes to Python code, whose wait we will see.
        """
        if work is not None:
            # A blocking call is awaited at once, and its group then tells whether it has failed.
            if flight.on_device and not (flight.blocking and to_python):
                flight.result = outcomes.result_of(work)
            if not flight.held_bytes or self.holding.admit(flight.spans[0], flight.held_bytes):
                flight.work = work
                self.by_work[id(work)] = flight
        elif not flight.on_device:
            self._trace.end(flight.spans[0])
            return
        else:
            try:
                flight.end = flight.gpu.mark()
            except GpuFault as fault:
                self.write_ends(flight, fault)
                return
        self.add(flight)
        if work is not None and flight.work is None and flight.result is None:
            self.cancel(flight)  # This torch has no other way to tell its end.
        polled = not to_python if flight.on_device else not flight.blocking
        if polled and flight.work is not None and not self.hurry.is_set():
            self.hurry.set()

    def add(self, flight: Flight) -> None:
        for storage in flight.storages:
            self.by_storage[storage] = flight
        flights = self.on_device if flight.on_device else self.on_host
        flights[flight.spans[0]] = flight
        if len(flights) > MAX_FLIGHTS:
            self._give_up_oldest(flights)
        # Each round of the poller takes the GIL from the program.
        if (flight.on_device or not flight.blocking) and not self.wake.is_set():
            self.wake.set()

    def before_wait(self, flight: Flight) -> Event | None:
        """The program is about to wait for a flight. The result is for `after_wait`."""
        if not flight.on_device:
            return None
        # A blocking call may lie on this very stream, so its time counts from its `start`.
        return flight.start if flight.blocking else self._mark(flight)

    def after_wait(self, flight: Flight, before: Event | None) -> None:
        if not flight.on_device:
            self.finish(flight)
        elif before is not None:
            flight.waits = before
            flight.end = self._mark(flight)
            # The Work holds the call's tensors, which the program may now want to free.
            self._forget(flight)

    def finish(self, flight: Flight, error: BaseException | None = None) -> None:
        work = flight.work
        if self.take(flight):
            self.write_ends(flight, error)
            if flight.then is not None and error is None:
                flight.then(work)

    def write_ends(self, flight: Flight, error: BaseException | None) -> None:
        for span in flight.spans:
            self._trace.end(span, error)

    def cancel(self, flight: Flight) -> None:
        if self.take(flight):
            for span in flight.spans:
                self._trace.record("cancel", id=span)

    def abort(self, owner: Any) -> None:
        """Fails the calls of a process group or backend, which torch may show as successes."""
        for flight in list(self.on_device.values()):
            group = flight.group
            if group is not None and (
                owner is group or owner is outcomes.backend_of(group, flight.gpu.device)
            ):
                self.finish(flight, RuntimeError("its process group was aborted"))

    def sweep_host(self) -> None:
        try:
            for flight in list(self.on_host.values()):
                work = flight.work
                if work is not None and work.is_completed():
                    self.finish(flight, outcomes.host_failure(work))
        except Exception as error:
            self._trace.fail(error)

    @property
    def unfinished(self) -> bool:
        return bool(self.on_device or self.on_host)

    def take(self, flight: Flight) -> bool:
        """Removes a flight. False if another thread has done so."""
        if flight.work is not None or flight.storages:
            self._forget(flight)
        flights = self.on_device if flight.on_device else self.on_host
        return flights.pop(flight.spans[0], None) is not None

    def clear(self) -> None:
        for held in (self.on_host, self.on_device, self.by_work, self.by_storage):
            held.clear()

    def _give_up_oldest(self, flights: dict[int, Flight]) -> None:
        if not self._overflowed:
            self._overflowed = True
            say(f"over {MAX_FLIGHTS} calls are unfinished, so the oldest are no longer traced")
        oldest = flights.get(min(flights.copy()))
        if oldest is not None:
            self.cancel(oldest)

    def _mark(self, flight: Flight) -> Event | None:
        try:
            return flight.gpu.mark()
        except GpuFault as fault:
            self.finish(flight, fault)
        except Exception as error:
            self._trace.fail(error)
        return None

    def _forget(self, flight: Flight) -> None:
        self.by_work.pop(id(flight.work), None)
        for storage in flight.storages:
            if self.by_storage.get(storage) is flight:
                self.by_storage.pop(storage, None)
        if flight.held_bytes:
            self.holding.release(flight.spans[0])
        flight.work, flight.storages = None, ()
