"""The trace formats, one module each."""

from rankwatch.producers.formats.base import Reader
from rankwatch.producers.formats.native import NativeReader
from rankwatch.producers.formats.rocprofv3 import RocprofCsvReader

READERS: tuple[type[Reader], ...] = (NativeReader, RocprofCsvReader)
"""The first that recognises a file reads it."""
