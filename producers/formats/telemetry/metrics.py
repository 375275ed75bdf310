"""Tensor activity and xpu_timer's hang gauge, and files of an exporter's saved answers."""

import re
from typing import NamedTuple

from rankwatch.errors import InputError
from rankwatch.events import TRACE_VERSION, Event, Gauge, Meta
from rankwatch.producers.formats.base.bounded import keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.telemetry.health import Health
from rankwatch.producers.formats.telemetry.records import LineReader, name, plain
from rankwatch.producers.formats.telemetry.samples import sample_after

SOURCE = "gpu-metrics"
NO_METRIC = (
    "no reading of tensor activity, hangs, GPU health or ports: have the exporter give its default "
    "metrics, or DCGM_FI_PROF_PIPE_TENSOR_ACTIVE, gpu_prof_tensor_active_percent or "
    "XPU_TIMER_COMMON_HANG"
)

_METRIC = re.compile(
    r"(?:(?P<nvidia>DCGM_FI_PROF_(?:PIPE_TENSOR_ACTIVE|TENSOR_UTIL_RATIO))"
    r"|(?P<amd>\w*gpu_prof_tensor_active_percent)"
    r"|XPU_TIMER_COMMON_HANG)(?![\w:])",
    re.IGNORECASE,
)
_EXPORTER = re.compile(
    r'(?:DCGM_FI_\w+|XPU_TIMER_\w+)\{\w+="|\w+\{.*\bgpu_id="|node_infiniband_\w+\{', re.IGNORECASE
)
_NO_READING = 2e9
_MOST = 1.05  # Counters that are sampled apart can add up to a little more than the whole.


class Reading(NamedTuple):
    name: str
    device: str
    value: float
    host: str | None
    pod: str | None
    namespace: str | None
    ts: int | None

    def gauge(self, ts: int) -> Gauge:
        return Gauge(ts, self.name, self.device, self.value)


def parse(line: str) -> Reading | None:
    """None for any other line, and for "no reading". Raises ValueError for a damaged one."""
    metric = _METRIC.match(line)
    sample = sample_after(metric) if metric else None
    if not metric or not sample or sample.value >= _NO_READING:
        return None
    labels, share = sample.labels, sample.value / 100 if metric["amd"] else sample.value
    if share > _MOST:
        raise ValueError(f"{metric[0]} cannot be {sample.value:g}")
    return Reading(
        "tensor_active" if metric["nvidia"] or metric["amd"] else "kernel_hang",
        _device(labels),
        min(share, 1.0),
        labels.get("hostname") or labels.get("pod_name"),
        labels.get("pod") or labels.get("pod_name"),
        labels.get("namespace"),
        sample.ts,
    )


def _device(labels: dict[str, str]) -> str:
    """Such as `3`, or `3/13` for a MIG instance or a partition."""
    keys = ("gpu", "gpu_id", "local_rank", "rank", "uuid")
    device = next((labels[key] for key in keys if key in labels), "0")
    partition = labels.get("gpu_partition_id", "")
    part = labels.get("gpu_i_id") or (partition.lstrip("0") if partition.isdecimal() else "")
    return name(f"{device}/{part}") if part else device


class MetricsReader(LineReader):
    """Scrapes that were saved to a file."""

    name = SOURCE

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._metas: dict[tuple[str, str | None], Meta] = {}
        self._health = Health()

    @staticmethod
    def recognises(line: bytes) -> bool:
        return b'="' in line and _EXPORTER.match(plain(line).strip()) is not None

    def finish(self) -> None:
        if not (self._metas or self._health.readings or self._out.skipped):
            raise InputError(NO_METRIC)

    def _read_line(self, text: str) -> None:
        if reading := parse(text):
            ts = reading.ts or self._out.read_ns or 0
            self._emit(SOURCE, reading.host, reading.gauge(ts), timed=bool(reading.ts))
        for source, host, event in self._health.read(text, self._out.read_ns or 0):
            self._emit(source, host, event, timed=bool(event.ts))

    def _emit(self, source: str, host: str | None, event: Event, timed: bool) -> None:
        if (source, host) not in self._metas:
            proc = host or name(self._out.path.name)
            meta = Meta(event.ts, TRACE_VERSION, proc=proc, host=host, source=source)
            meta.gaps = () if timed else ("times",)
            keep(self._metas, (source, host), meta)
        self._out.emit(self._metas[source, host], [event])
