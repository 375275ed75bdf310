"""Tensor activity and xpu_timer's hang gauge, in the text format of Prometheus."""

import math
import re
from typing import NamedTuple

from rankwatch.errors import InputError
from rankwatch.events import TRACE_VERSION, Gauge, Meta
from rankwatch.producers.formats.base.bounded import keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.telemetry.records import LineReader, name, plain, time_ns

SOURCE = "gpu-metrics"
NO_METRIC = (
    "no reading of tensor activity or hangs: have the exporter give "
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE, gpu_prof_tensor_active_percent or XPU_TIMER_COMMON_HANG"
)

_METRIC = re.compile(
    r"(?:(?P<nvidia>DCGM_FI_PROF_PIPE_TENSOR_ACTIVE)|(?P<amd>\w*gpu_prof_tensor_active_percent)"
    r"|XPU_TIMER_COMMON_HANG)(?![\w:])",
    re.IGNORECASE,
)
_SAMPLE = re.compile(r"\s*(?:\{(.*)\})?\s*([^\s{}]+)(?:\s+(\d{1,16}))?")
_LABEL = re.compile(r'\b(\w+)\s*=\s*"([^"\\]*(?:\\.[^"\\]*)*)"')
_EXPORTER = re.compile(r'(?:DCGM_FI_\w+|XPU_TIMER_\w+)\{\w+="|\w+\{.*\bgpu_id="', re.IGNORECASE)
_NO_READING = 2e9  # The exporters' marks for it lie just under 2**31, 2**47, 2**63 and 2**64.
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
    if not metric:
        return None
    sample = _SAMPLE.fullmatch(line, metric.end())
    try:
        value = float(sample[2] if sample else "")
    except ValueError:
        sample = None
    if not sample:
        raise ValueError(f"{metric[0]} is not followed by labels and a number such as 0.5")
    if math.isnan(value) or not 0 <= value < _NO_READING:
        return None
    share = value / 100 if metric["amd"] else value
    if share > _MOST:
        raise ValueError(f"{metric[0]} cannot be {value:g}")
    pairs = _LABEL.findall(sample[1] or "")
    labels = {key.lower(): name(text) for key, text in pairs if text not in ("", "NOT_SET")}
    return Reading(
        "tensor_active" if metric["nvidia"] or metric["amd"] else "kernel_hang",
        _device(labels),
        min(share, 1.0),
        labels.get("hostname") or labels.get("pod_name"),
        labels.get("pod") or labels.get("pod_name"),
        labels.get("namespace"),
        time_ns(int(sample[3]) * 1_000_000) if sample[3] else None,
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
        self._hosts: dict[str | None, Meta] = {}

    @staticmethod
    def recognises(line: bytes) -> bool:
        return b'="' in line and _EXPORTER.match(plain(line).strip()) is not None

    def finish(self) -> None:
        if not self._hosts and not self._out.skipped:
            raise InputError(NO_METRIC)

    def _read_line(self, text: str) -> None:
        if reading := parse(text):
            ts = reading.ts or self._out.read_ns or 0
            host = reading.host
            meta = self._hosts.get(host) or keep(self._hosts, host, self._meta(reading, ts))
            self._out.emit(meta, [reading.gauge(ts)])

    def _meta(self, reading: Reading, ts: int) -> Meta:
        return Meta(
            ts,
            TRACE_VERSION,
            proc=reading.host or name(self._out.path.name),
            host=reading.host,
            source=SOURCE,
            gaps=() if reading.ts else ("times",),
        )
