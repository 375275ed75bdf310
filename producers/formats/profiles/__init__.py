"""Files that a profiler or a dump writes whole."""

from rankwatch.producers.formats.base import Reader

READERS: tuple[type[Reader], ...] = ()
