"""rankwatch names the rank that hangs or slows a distributed training job.

Importing this package needs only the standard library.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

__version__ = "0.1.0"
__all__ = ["__version__", "phase", "step"]

# The capture is loaded under this name from its own folder, which may be of another release.
_CAPTURE = "rankwatch_capture"


@contextmanager
def step() -> Iterator[None]:
    """Marks one training step, as `with rankwatch.step():` or `@rankwatch.step()`.

    From its first use, the optimizer no longer marks steps. Without the capture it does nothing.
    """
    if capture := sys.modules.get(_CAPTURE):
        with capture.step():
            yield
    else:
        yield


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Marks a phase: `checkpoint`, `eval`, `compile`, `init`, `data`, or a name of your own.

    It is a context manager and a decorator. Without the capture it does nothing.
    """
    if capture := sys.modules.get(_CAPTURE):
        with capture.phase(name):
            yield
    else:
        yield
