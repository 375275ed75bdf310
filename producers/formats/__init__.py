"""The trace formats, one module each."""

from rankwatch.producers.formats import logs, profiles, ras, telemetry
from rankwatch.producers.formats.base.format import Reader
from rankwatch.producers.formats.native import NativeReader

READERS: tuple[type[Reader], ...] = (
    NativeReader,
    *profiles.READERS,
    *telemetry.READERS,
    *ras.READERS,
    *logs.READERS,
)
"""The first that recognises a file reads it."""
