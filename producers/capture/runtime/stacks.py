"""Tells where a rank is, once it has made no progress for a while."""

from __future__ import annotations

import os
import sys
from types import FrameType

from .trace import Trace, clean

_FIRST_AFTER_S = 3.0
_LONGEST_GAP_S = 30.0
_MAX_FRAMES = 32
_OURS = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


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
        places = _walk(sys._current_frames().get(self._thread))
        detail = [clean(f"{path}:{line} in {name}") for path, line, name in places[:_MAX_FRAMES]]
        if detail and detail != self._written:
            self._written = detail
            path, line, name = min(places, key=lambda place: _foreignness(place[0]))
            text = clean(f"{os.path.basename(path)}:{line} in {name}")
            self._trace.record("note", kind="stack", text=text, detail=detail)


def _walk(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """File, line and function of each frame, innermost first."""
    places = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            places.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return places


def _foreignness(path: str) -> int:
    """0 for the user's code. A trainer that is itself installed comes next, before torch."""
    if "-packages/torch/" in path or "/torchinductor_" in path or path.startswith("<"):
        return 2
    if "/site-packages/" in path or "/dist-packages/" in path:
        return 1
    return 2 if path.startswith(_STANDARD_LIBRARY) else 0
