"""What `import rankwatch` gives a job that has the capture and no installed rankwatch."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["phase", "step"]
_capture = sys.modules["rankwatch_capture"]


@contextmanager
def step() -> Iterator[None]:
    """Marks one training step, as a context manager or a decorator."""
    with _capture.step():
        yield


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Marks a phase, as a context manager or a decorator."""
    with _capture.phase(name):
        yield
