"""rocprofv3's JSON output."""

import re

import msgspec

from rankwatch.events import Int64
from rankwatch.producers.formats.profiles.document import JsonDocument
from rankwatch.producers.formats.profiles.rocprofv3 import SOURCE, Record, Run, emit, matters


class _Handle(msgspec.Struct, frozen=True, gc=False):
    handle: int = 0


class _Correlation(msgspec.Struct, frozen=True, gc=False):
    internal: int | None = None


class _Dispatch(msgspec.Struct, frozen=True, gc=False):
    kernel_id: int = -1
    agent_id: _Handle = _Handle()


class _Record(msgspec.Struct, gc=False):
    start_timestamp: int
    end_timestamp: int
    kind: int = -1
    operation: int = -1
    thread_id: int | None = None
    correlation_id: _Correlation = _Correlation()
    dispatch_info: _Dispatch = _Dispatch()
    stream_id: _Handle = _Handle()


class _Records(msgspec.Struct):
    rccl_api: list[_Record] = []
    hip_api: list[_Record] = []
    kernel_dispatch: list[_Record] = []


class _Kind(msgspec.Struct):
    operations: list[str] = []


class _Strings(msgspec.Struct):
    buffer_records: list[_Kind] = []


class _Symbol(msgspec.Struct):
    kernel_id: int = -1
    formatted_kernel_name: str = ""


class _Node(msgspec.Struct):
    hostname: str | None = None


class _Metadata(msgspec.Struct):
    pid: Int64 | None = None
    node: _Node = msgspec.field(default_factory=_Node)


class _ToolOutput(msgspec.Struct):
    """What the profiler recorded in one process."""

    buffer_records: _Records
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    strings: _Strings = msgspec.field(default_factory=_Strings)
    kernel_symbols: list[_Symbol] = []


class _Results(msgspec.Struct):
    processes: list[_ToolOutput] = msgspec.field(name="rocprofiler-sdk-tool")


class RocprofJsonReader(JsonDocument):
    name = SOURCE
    signature = re.compile(rb'"rocprofiler-sdk-tool"\s*:')

    def _parse(self, data: bytearray) -> None:
        emit([self._run(process) for process in self._json(data, _Results).processes], self._out)

    def _run(self, process: _ToolOutput) -> Run:
        run = Run(process.metadata.pid, process.metadata.node.hostname)
        symbols = {s.kernel_id: s.formatted_kernel_name for s in process.kernel_symbols}
        functions = {
            (kind, operation): name
            for kind, table in enumerate(process.strings.buffer_records)
            for operation, name in enumerate(table.operations)
        }
        for key in _Records.__struct_fields__:
            for number, record in enumerate(getattr(process.buffer_records, key), 1):
                if key == "kernel_dispatch":
                    name = symbols.get(record.dispatch_info.kernel_id)
                else:
                    name = functions.get((record.kind, record.operation))
                try:
                    _add(run, key.upper(), name, record)
                except ValueError as error:
                    self._out.skip(1, f"{key} record {number}: {error}")
        return run


def _add(run: Run, domain: str, name: str | None, record: _Record) -> None:
    if name is None:
        raise ValueError("the file does not list its name")
    if matters(domain, name):
        times = record.start_timestamp, record.end_timestamp
        stream = record.dispatch_info.agent_id, record.stream_id
        correlation = record.correlation_id.internal
        run.add(domain, Record(*times, name, record.thread_id, correlation, stream))
