"""The thread that finds the ends of calls. No other thread of the capture queries the device.

A query may block for good, so other threads ask for a round and wait for it only briefly.
"""

from __future__ import annotations

import threading
from time import monotonic, sleep, time_ns
from typing import Any

from . import outcomes
from .cuda import Gpu, GpuFault
from .flights import Flight, Flights
from .trace import Trace

_POLL_S, _SLOWEST_POLL_S = 0.002, 0.05
"""Calls that events time lose no precision at the slowest rate."""
_LOOKAHEAD = 8
"""How many calls that the device has not started a round looks past, for other streams."""
_OLD_NS = 2_000_000_000
"""A call that has run this long may be stuck, so torch's watchdog is asked about it."""
_BLOCKED_S = 1.0
_ANSWER_S = 0.1


class Poller:
    def __init__(self, trace: Trace, flights: Flights, gpus: dict[int, Gpu]) -> None:
        self._trace, self._flights, self._gpus = trace, flights, gpus
        self._selected: Gpu | None = None
        self._querying = threading.Lock()
        self._round_began: float | None = None
        self._graph_captures = 0
        self._requests: list[threading.Event] = []
        self._wants_busy = self._busy = False
        self._polls_work = False
        self._timed_out = False

    def run(self) -> None:
        """Polls while there are flights, until the trace is closed and `stop` is called."""
        trace, flights = self._trace, self._flights
        while trace.on:
            flights.wake.wait()
            ends, since = trace.ends, monotonic()
            while trace.on:
                if not (self._polls_work or flights.on_host):
                    flights.hurry.wait(_SLOWEST_POLL_S)
                sleep(min(max((monotonic() - since) / 100, _POLL_S), _SLOWEST_POLL_S))
                flights.hurry.clear()
                self._round()
                if ends != trace.ends:
                    ends, since = trace.ends, monotonic()
                if not flights.unfinished:
                    flights.wake.clear()
                    if not (flights.unfinished or self._requests):
                        break
        for gpu in list(self._gpus.values())[:1]:
            self._select(gpu)  # Before torch 2.6, freeing a Work uses the thread's device.
        flights.clear()

    def stop(self) -> None:
        self._flights.hurry.set()
        self._flights.wake.set()

    def reached(self) -> int | None:
        """The device has started every call up to this id. None while we cannot ask it."""
        began = self._round_began
        if self._graph_captures or (began is not None and monotonic() - began > _BLOCKED_S):
            return None
        flights = self._flights.on_device.copy()
        unstarted = (span for span, flight in flights.items() if not flight.start_ns)
        return min(unstarted, default=self._trace.last_id + 1) - 1

    def settle(self, timeout_s: float) -> None:
        """Writes the ends of the calls that are over by now."""
        flights, deadline = self._flights, monotonic() + timeout_s
        flights.sweep_host()
        while flights.on_device and self._trace.on and self._ask(deadline - monotonic()):
            # Without its Work, a call's end is known only at the watchdog's next round.
            late = (f.work is None and f.end is None for f in flights.on_device.copy().values())
            if not any(late):
                break

    def device_is_busy(self) -> bool:
        """True also where the device does not answer."""
        if not self._gpus:
            return False
        self._wants_busy = True
        return not self._ask(_ANSWER_S + _SLOWEST_POLL_S) or self._busy

    def graph_capture(self, begins: bool) -> None:
        """HIP refuses to query an event whose stream is being captured, so polling pauses."""
        self._graph_captures = max(self._graph_captures + (1 if begins else -1), 0)
        if begins and self._querying.acquire(timeout=_BLOCKED_S):
            self._querying.release()

    def _ask(self, timeout_s: float) -> bool:
        """Whether a round that began after this call has ended in time."""
        began = self._round_began
        if timeout_s <= 0 or (began is not None and monotonic() - began > _BLOCKED_S):
            return False
        answered = threading.Event()
        self._requests.append(answered)
        self._flights.hurry.set()
        self._flights.wake.set()
        return answered.wait(timeout_s)

    def _round(self) -> None:
        requests = [self._requests.pop() for _ in range(len(self._requests))]
        self._polls_work = False
        self._flights.sweep_host()
        self._round_began = monotonic()
        try:
            with self._querying:
                if not self._graph_captures:
                    self._sweep_devices()
                if self._wants_busy:
                    self._wants_busy = False
                    self._busy = not self._graph_captures and self._any_is_busy()
        except Exception as error:
            self._trace.fail(error)
        self._round_began = None
        for answered in requests:
            answered.set()

    def _any_is_busy(self) -> bool:
        return any(self._select(gpu).is_busy() for gpu in list(self._gpus.values()))

    def _select(self, gpu: Gpu) -> Gpu:
        if gpu is not self._selected:
            gpu.select()
            self._selected = gpu
        return gpu

    def _sweep_devices(self) -> None:
        flights = list(self._flights.on_device.values())
        self._look_ahead(flights)
        over, lookahead = [], _LOOKAHEAD
        for flight in flights:
            if flight.gpu is not self._selected:
                self._select(flight.gpu)
            try:
                if times := self._times(flight):
                    over.append((flight, times))
                elif not flight.start_ns and not (lookahead := lookahead - 1):
                    break
            except (GpuFault, outcomes.NcclError) as failure:
                self._flights.finish(flight, failure)
        self._end(over)

    def _look_ahead(self, flights: list[Flight]) -> None:
        """One query of a recent call answers for all the earlier ones on its stream."""
        for flight in flights[-2:-1]:
            try:
                self._select(flight.gpu).has_reached(flight.end or flight.start)
            except GpuFault:
                return

    def _times(self, flight: Flight) -> tuple[int, int] | None:
        """The end and the duration of a call that is over."""
        gpu, end = flight.gpu, flight.end
        if end is not None and gpu.has_reached(end):
            return gpu.time_ns(end), gpu.between_ns(flight.waits or flight.start, end)
        if not flight.start_ns:
            if not gpu.has_reached(flight.start):
                self._polls_work |= flight.work is not None
                return None
            # Placed at first sight: by the call's end, the clock would be late by its length.
            flight.start_ns = gpu.time_ns(flight.start)
        is_old = time_ns() - flight.start_ns > _OLD_NS
        if is_old:
            self._ask_watchdog(flight)
        if end is None:
            if self._is_completed(flight, is_old):
                now_ns = time_ns()
                return now_ns, now_ns - flight.start_ns
        elif is_old and self._ended_before_its_wait(flight):
            return time_ns(), 0
        return None

    def _is_completed(self, flight: Flight, is_old: bool) -> bool:
        work = flight.work
        if is_old and work is not None and flight.result is None:  # A barrier, still in its wait.
            flight.result = outcomes.result_of(work)
        result = flight.result
        if work is None or (is_old and result is not None):
            return result is not None and bool(result.done())
        self._polls_work = True
        # `is_completed` holds the GIL. If queries block, this one does so first, without the GIL.
        flight.gpu.query(flight.start)
        try:
            return bool(work.is_completed())
        except RuntimeError as error:
            raise GpuFault(str(error)) from None

    def _ended_before_its_wait(self, flight: Flight) -> bool:
        """Something else then holds the stream that waits, and must not be taken for this call."""
        waits, result = flight.waits, flight.result
        return bool(waits and result is not None and result.done() and not flight.gpu.query(waits))

    def _ask_watchdog(self, flight: Flight) -> None:
        """It marks a timeout or an error, and may complete the call only a minute later."""
        if flight.group is not None:
            outcome = outcomes.device_outcome(flight.result, flight.group, flight.gpu.device)
            if outcome == outcomes.TIMEOUT:
                self._note_timeout(time_ns() - flight.start_ns)
            elif outcome:
                raise outcomes.NcclError(outcome)

    def _note_timeout(self, waited_ns: int) -> None:
        if not self._timed_out:
            self._timed_out = True
            self._trace.record("timeout", waited_ns=max(waited_ns, 0))

    def _end(self, over: list[tuple[Flight, tuple[int, int]]]) -> None:
        flights, ends = self._flights, []
        by_group: dict[Any, int | None] = {None: outcomes.SUCCESS}  # A graph's replay has none.
        for flight, (ts, dur_ns) in over:
            group, device = flight.group, flight.gpu.device
            if flight.result is not None:
                outcome = outcomes.device_outcome(flight.result, group, device)
            elif group in by_group:
                outcome = by_group[group]
            else:
                outcome = by_group[group] = outcomes.device_outcome(None, group, device)
            if outcome == outcomes.SUCCESS:
                if flights.take(flight):
                    ends += [(span, ts, max(dur_ns, 0)) for span in flight.spans]
                continue
            self._write(ends)
            if outcome is None:
                flights.cancel(flight)
                continue
            if outcome == outcomes.TIMEOUT:
                self._note_timeout(dur_ns)
            flights.finish(flight, outcomes.NcclError(outcome))
        self._write(ends)

    def _write(self, ends: list[tuple[int, int, int]]) -> None:
        if ends:
            self._trace.end_on_device(ends)
            self._timed_out = False
            ends.clear()
