"""Files that a profiler or a dump writes whole."""

from rankwatch.producers.formats.base import Reader
from rankwatch.producers.formats.profiles.rocprofv3 import RocprofCsvReader

READERS: tuple[type[Reader], ...] = (RocprofCsvReader,)
