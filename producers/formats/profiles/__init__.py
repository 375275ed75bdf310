"""Files that a profiler or a dump writes whole."""

from rankwatch.producers.formats.base.format import Reader
from rankwatch.producers.formats.profiles.flight_recorder import DumpJsonReader, DumpPickleReader
from rankwatch.producers.formats.profiles.rocprofv3_csv import RocprofCsvReader
from rankwatch.producers.formats.profiles.rocprofv3_json import RocprofJsonReader
from rankwatch.producers.formats.profiles.rocprofv3_sqlite import RocpdReader
from rankwatch.producers.formats.profiles.torch_profiler import TorchProfilerReader

READERS: tuple[type[Reader], ...] = (
    RocprofCsvReader,
    RocprofJsonReader,
    RocpdReader,
    DumpPickleReader,
    DumpJsonReader,
    TorchProfilerReader,
)
