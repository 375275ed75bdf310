"""The CUDA or HIP runtime that torch has loaded, called through ctypes.

A query can block for as long as another thread waits for the device, which in a hang is for good.
torch's own queries would hold the GIL meanwhile, and so stop every Python thread. ctypes releases
it. Only the poller's thread may query, after `Gpu.select`.
"""

from __future__ import annotations

import ctypes
import uuid
from ctypes import byref, c_float, c_int, c_void_p
from itertools import count
from time import time_ns
from typing import Any

_NOT_READY = 600
_OUR_MISTAKES = frozenset({1, 2, 400, 401, *range(900, 911)})
"""A bad argument or handle, no memory for an event, or a call that a graph capture forbids."""
_CAPTURE_MODE_THREAD_LOCAL = 1
_PROPERTIES_BYTES, _UUID_AT = 4096, 256
"""Room for any release's `cudaDeviceProp`, which begins with a name and then the UUID."""
_DRIFT = 2e-4
"""More than the host's clock can gain on a device's."""


class GpuFault(Exception):
    """The GPU has failed, as after an illegal access. That is the job's fault and not ours."""


class Runtime:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self._prefix = "hip" if torch.version.hip else "cuda"
        # Looking a function up in torch's library also searches the libraries that it needs.
        self._library = ctypes.CDLL(torch._C.__file__)
        self.record = self.function("EventRecord")
        self.query = self.function("EventQuery")
        self.elapsed = self.function("EventElapsedTime")
        self.is_capturing = self.function("StreamIsCapturing")

    def function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + name)

    def check(self, code: int) -> None:
        if code:
            self.function("GetLastError")()  # Or the program's next launch would report ours.
            describe = self.function("GetErrorString")
            describe.restype = ctypes.c_char_p
            text = f"{self._prefix.upper()} error: {describe(code).decode(errors='replace')}"
            raise RuntimeError(text) if code in _OUR_MISTAKES else GpuFault(text)

    def is_done(self, code: int) -> bool:
        """Reads the result of a query."""
        if code and code != _NOT_READY:
            self.check(code)
        return not code

    def identify(self, index: int, is_mig: bool) -> dict[str, str]:
        """A device's `gpu_uuid` and `pci`, as NVML spells them. Neither call creates a context."""
        found, text = {}, ctypes.create_string_buffer(_PROPERTIES_BYTES)
        if not self.function("DeviceGetPCIBusId")(text, len(text), index):
            found["pci"] = text.value.decode().upper().rjust(len("00000000:00:00.0"), "0")
        if self._prefix == "cuda" and not self.function("GetDeviceProperties")(text, index):
            identifier = uuid.UUID(bytes=text.raw[_UUID_AT : _UUID_AT + 16])
            found["gpu_uuid"] = f"{'MIG' if is_mig else 'GPU'}-{identifier}"
        self.function("GetLastError")()
        return found


class Stream:
    __slots__ = ("handle", "is_torchs", "passed")

    def __init__(self, handle: int, is_torchs: bool) -> None:
        self.handle = c_void_p(handle)
        self.is_torchs = is_torchs
        """torch never destroys its own streams. Another library's handle may dangle."""
        self.passed = -1
        """The `order` of the newest event that it is known to have reached."""


class Event:
    """A place in a stream. Its CUDA event is used again once nothing refers to it."""

    __slots__ = ("handle", "order", "spares", "stream")

    def __init__(self, handle: c_void_p, spares: list[c_void_p], stream: Stream, order: int):
        self.handle, self.spares, self.stream, self.order = handle, spares, stream, order

    def __del__(self) -> None:
        self.spares.append(self.handle)


class Gpu:
    """One device, on which the program already has a context."""

    def __init__(self, runtime: Runtime, index: int) -> None:
        self.index, self.device = index, runtime.torch.device("cuda", index)
        self._runtime = runtime
        self._current_device = runtime.torch._C._cuda_getDevice
        self._current_stream = runtime.torch._C._cuda_getCurrentRawStream
        self._default_stream = self._last_stream = Stream(0, is_torchs=True)
        self._streams = {0: self._default_stream}
        self._spares: list[c_void_p] = []
        self._order = count()
        self._clock = DeviceClock()
        self._placed: Event | None = None
        self._ms = c_float()
        self._ms_pointer = byref(self._ms)

    def mark(self) -> Event | None:
        """Records an event on the current stream. None if that is being captured into a graph."""
        runtime = self._runtime
        if self._current_device() != self.index:
            with runtime.torch.cuda.device(self.index):
                return self.mark()
        raw = self._current_stream(self.index)
        stream = self._streams.get(raw) or self._new_stream(raw)
        if raw and self._is_capturing(stream):
            return None
        try:
            handle = self._spares.pop()
        except IndexError:
            handle = c_void_p()
            runtime.check(runtime.function("EventCreateWithFlags")(byref(handle), 0))
        event = Event(handle, self._spares, stream, next(self._order))
        if code := runtime.record(handle, stream.handle):
            runtime.check(code)
        self._last_stream = stream
        return event

    def select(self) -> None:
        """Keeps this thread from creating a context on GPU 0, and from spoiling graph captures."""
        runtime, mode = self._runtime, c_int(_CAPTURE_MODE_THREAD_LOCAL)
        runtime.function("ThreadExchangeStreamCaptureMode")(byref(mode))
        runtime.function("SetDevice")(self.index)

    def has_reached(self, event: Event) -> bool:
        if event.order > event.stream.passed:
            if not self.query(event):
                return False
            event.stream.passed = event.order
        return True

    def query(self, event: Event) -> bool:
        return self._runtime.is_done(self._runtime.query(event.handle))

    def between_ns(self, first: Event, second: Event) -> int:
        if code := self._runtime.elapsed(self._ms_pointer, first.handle, second.handle):
            # Not ready: two threads recorded on one stream at once, against their `order`.
            self._runtime.is_done(code)
            return 0
        return int(self._ms.value * 1e6)

    def time_ns(self, event: Event) -> int:
        """When the device reached an event, on the host's clock."""
        gap_ns = None if self._placed is None else self.between_ns(self._placed, event)
        self._placed = event
        return self._clock.place(gap_ns, time_ns())

    def is_busy(self) -> bool:
        """Whether the default stream, or that of the newest call, has work left."""
        query = self._runtime.function("StreamQuery")
        # In any capture mode, a query of the very stream that is captured spoils the capture.
        return any(
            stream.is_torchs
            and not self._is_capturing(stream)
            and query(stream.handle) == _NOT_READY
            for stream in {self._default_stream, self._last_stream}
        )

    def _is_capturing(self, stream: Stream) -> bool:
        status = c_int()
        code = self._runtime.is_capturing(stream.handle, byref(status))
        return code in _OUR_MISTAKES or bool(status.value)

    def _new_stream(self, raw: int) -> Stream:
        # torch numbers its own streams, and identifies any other by its address.
        is_torchs = self._runtime.torch.cuda.current_stream(self.index).stream_id != raw
        return self._streams.setdefault(raw, Stream(raw, is_torchs))


class DeviceClock:
    """Places a device's events on the host's clock without synchronising.

    Each is placed by its distance from the one before, and never after the moment at which it is
    seen to be over. So the estimate approaches the truth from above.
    """

    def __init__(self) -> None:
        self._ns = 0

    def place(self, gap_ns: int | None, now_ns: int) -> int:
        if gap_ns is not None:
            now_ns = min(now_ns, self._ns + gap_ns + int(abs(gap_ns) * _DRIFT))
        self._ns = now_ns
        return now_ns
