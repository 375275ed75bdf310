"""The trace formats, one module each."""

from rankwatch.producers.formats import logs, node, profiles, ras, telemetry
from rankwatch.producers.formats.base.format import Reader
from rankwatch.producers.formats.native import NativeReader

READERS: tuple[type[Reader], ...] = (
    NativeReader,
    *profiles.READERS,
    *telemetry.READERS,
    *ras.READERS,
    *logs.READERS,
    *node.READERS,
)
"""The first that recognises a file reads it."""
