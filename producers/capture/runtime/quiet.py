"""Watches the training thread, from the heartbeat, while the rank begins and ends no span.

It writes the thread's stack, and tells the companion what only the process itself can see. The
companion adds what /proc shows, and writes the signs of work (`work.py`).
"""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from .flights import Flights
from .loaders import BatchWait
from .poller import Poller
from .stacks import Place, places_of, stack_note
from .trace import Trace

_LOOK_AFTER_S = 0.9
_FIRST_STACK_AFTER_S = 2.0
_GAP_S, _LONGEST_GAP_S = 1.4, 30.0
_SLOW_DOWN_AFTER_S = 40.0
_MAX_REMEMBERED = 4096
_FIRST_BATCH = "rankwatch:0 in first_batch"
_TORCH_WAITS = frozenset({"synchronize", "wait", "barrier"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_EFFECTS = ("STORE_", "DELETE_", "POP_TOP", "FOR_ITER", "YIELD_", "LIST_", "SET_", "MAP_")
"""Instructions that the body of a loop has, and its condition has not."""


class QuietWatch:
    def __init__(
        self, trace: Trace, flights: Flights, poller: Poller, thread: int, tell: Callable[..., None]
    ) -> None:
        """`tell` sends its keyword arguments to the companion."""
        self.batch_wait: BatchWait | None = None
        """Set while the training thread is inside a DataLoader."""
        self._trace, self._flights, self._thread, self._tell = trace, flights, thread, tell
        self._poller = poller
        self._progress: tuple[int, int] | None = None
        self._since = self._due = 0.0
        self._written: dict[str, dict[str, Any]] = {}
        self._seen: set[int] = set()
        self._last_stack: int | None = None
        self._device_was_busy = False

    def tick(self, now: float) -> None:
        progress = self._trace.last_id, self._trace.ends
        if progress != self._progress:
            self._progress, self._written, self._seen = progress, {}, set()
            self._since, self._due = now, now + _FIRST_STACK_AFTER_S
            self._last_stack, self._device_was_busy = None, False
            self._tell(progress=True)
            return
        quiet_s = now - self._since
        if quiet_s < _LOOK_AFTER_S:
            return
        frame = sys._current_frames().get(self._thread)
        places = places_of(frame)
        self._tell(view=self._view(frame, places))
        del frame  # It would keep the tensors of a function that has returned.
        self._trace.count_foreign_writes()
        if now >= self._due and places:
            slow_gap_s = min(quiet_s / 3, _LONGEST_GAP_S)
            self._due = now + (_GAP_S if quiet_s < _SLOW_DOWN_AFTER_S else slow_gap_s)
            self._write_stacks(places)

    def stands_still(self, now: float) -> bool:
        return now - self._since >= _FIRST_STACK_AFTER_S

    def _view(self, frame: FrameType | None, places: list[Place]) -> dict[str, Any]:
        stack = hash(tuple(places))
        # Only a stack that is new counts, because a polling loop repeats the same few.
        moved = bool(self._seen) and stack not in self._seen
        if len(self._seen) >= _MAX_REMEMBERED:
            self._seen.clear()
        self._seen.add(stack)
        device_busy = self._poller.device_is_busy()
        waits = (device_busy or self._flights.unfinished) and self._last_stack in (None, stack)
        threads = threading.enumerate()
        ours = [thread.native_id for thread in threads if thread.name.startswith("rankwatch-")]
        theirs = [thread.native_id for thread in threads if thread.native_id not in ours]
        view = {
            "moved": moved,
            "device": self._device_was_busy and not device_busy,
            "spins": waits or _in_torch_wait(places) or _in_empty_loop(frame),
            "capture_threads": ours,
            "python_threads": theirs[:256],  # A pipe writes up to 4,096 bytes in one piece.
        }
        self._last_stack, self._device_was_busy = stack, device_busy
        return view

    def _write_stacks(self, places: list[Place]) -> None:
        wait, note = self.batch_wait, stack_note(places)
        if wait is not None and wait.is_first:
            note["detail"].insert(0, _FIRST_BATCH)
        self._write("stack", note)
        if wait is not None and (worker := wait.worker_note()):
            self._write("loader", worker)

    def _write(self, kind: str, note: dict[str, Any]) -> None:
        if note != self._written.get(kind):
            self._written[kind] = note
            self._trace.record("note", kind=kind, **note)


def _in_torch_wait(places: list[Place]) -> bool:
    return bool(places) and "/torch/" in places[0][0] and places[0][2] in _TORCH_WAITS


def _in_empty_loop(frame: FrameType | None) -> bool:
    """Whether `frame` is in a loop that only tests its condition, as `while not done: pass`."""
    return frame is not None and _is_empty_loop(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=64)
def _is_empty_loop(function: CodeType, at: int) -> bool:
    code = list(dis.get_instructions(function))
    for jump in code:
        if jump.opcode in _JUMPS and jump.argval <= at <= jump.offset:
            loop = (op for op in code if jump.argval <= op.offset <= jump.offset)
            return not any(op.opname.startswith(_EFFECTS) for op in loop)
    return False
