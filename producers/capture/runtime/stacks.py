"""Tells where a rank is, once it has made no progress for a while or has raised."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from traceback import walk_stack, walk_tb
from types import FrameType

from .trace import Trace, clean, describe

_FIRST_AFTER_S = 3.0
_LONGEST_GAP_S = 30.0
_MAX_FRAMES = 32
_OURS = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_Place = tuple[str, int, str]
"""File, line and function."""


class Stacks:
    def __init__(self, trace: Trace, thread: int) -> None:
        self._trace, self._thread = trace, thread
        self._progress: tuple[int, int] | None = None
        self._since = self._due = 0.0
        self._written: list[str] = []

    def tick(self, now: float) -> None:
        progress = self._trace.last_id, self._trace.ends
        if progress != self._progress:
            self._progress, self._written = progress, []
            self._since, self._due = now, now + _FIRST_AFTER_S
        elif now >= self._due:
            self._due = now + min((now - self._since) / 3, _LONGEST_GAP_S)
            self._write()

    def _write(self) -> None:
        frame = sys._current_frames().get(self._thread)
        places = _places(walk_stack(frame)) if frame is not None else []
        detail = _detail(places)
        if detail and detail != self._written:
            self._written = detail
            self._trace.record("note", kind="stack", text=_own_line(places), detail=detail)


def note_error(trace: Trace, error: BaseException) -> None:
    places = _places(walk_tb(error.__traceback__))[::-1]
    try:
        text = clean(describe(error)).rstrip(": ")
    except Exception:  # Its `__str__` is the program's code.
        text = clean(type(error).__name__)
    if places:
        text += f" ({_own_line(places)})"
    trace.record("note", kind="error", text=text, detail=_detail(places))


def _places(frames: Iterable[tuple[FrameType, int]]) -> list[_Place]:
    places = ((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    return [place for place in places if not place[0].startswith(_OURS)]


def _detail(places: list[_Place]) -> list[str]:
    return [clean(f"{path}:{line} in {name}") for path, line, name in places[:_MAX_FRAMES]]


def _own_line(places: list[_Place]) -> str:
    """The first that is the user's, of places that are innermost first."""
    path, line, name = min(places, key=lambda place: _foreignness(place[0]))
    return clean(f"{os.path.basename(path)}:{line} in {name}")


def _foreignness(path: str) -> int:
    """0 for the user's code. A trainer that is itself installed comes next, before torch."""
    if "-packages/torch/" in path or "/torchinductor_" in path or path.startswith("<"):
        return 2
    if "/site-packages/" in path or "/dist-packages/" in path:
        return 1
    return 2 if path.startswith(_STANDARD_LIBRARY) else 0
