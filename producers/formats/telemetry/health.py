"""Turns an exporter's readings of GPUs and ports into node facts: faults, clocks and heat."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankwatch import hardware
from rankwatch.events import Event, Fault, Gauge
from rankwatch.producers.formats.base.bounded import keep
from rankwatch.producers.formats.telemetry import counters
from rankwatch.producers.formats.telemetry.counters import Counter, History
from rankwatch.producers.formats.telemetry.records import name
from rankwatch.producers.formats.telemetry.samples import Sample, sample_after
from rankwatch.units import SECOND
from rankwatch.xids import xid_fault

_COLLECTED_EVERY_NS = 30 * SECOND
"""An exporter of GPUs repeats its values for this long."""
_ONE_SCRAPE_NS = SECOND // 10
"""The lines of one answer may be stamped this far apart."""
_REPEAT_NS = 20 * SECOND
_BY_HEAT, _BY_HARDWARE = 0x20 | 0x40, 0x8 | 0x80
"""NVML's reasons for a lower clock. The power cap is not among them: it is normal under load."""
_HOTTEST_C = 200


class Fact(NamedTuple):
    source: str
    host: str | None
    event: Event


class _Reading(NamedTuple):
    metric: str
    labels: dict[str, str]
    value: float
    ts: int

    @property
    def host(self) -> str | None:
        return self.labels.get("hostname")

    @property
    def uuid(self) -> str | None:
        return self.labels.get("uuid") or self.labels.get("gpu_uuid")

    @property
    def gpu(self) -> tuple[str | None, ...]:
        return self.host, self.uuid, self.labels.get("gpu") or self.labels.get("gpu_id")

    @property
    def series(self) -> tuple[str | None, ...]:
        """Other labels, such as a pod's name or an error's code, come and go."""
        return self.metric, *self.gpu, *map(self.labels.get, _PARTS)


_NAMES = ("uuid", "gpu_uuid", "pci_bus_id", "port")
_PARTS = ("gpu_i_id", "gpu_partition_id", "nvlink", "device", "port")


class Health:
    """Of one exporter, or one file of saved answers."""

    def __init__(self) -> None:
        self.readings = 0
        """How many have named their GPU or port."""
        self._history = History()
        self._scraped_ns: dict[tuple[str | None, ...], tuple[int | None, int]] = {}
        """The times of each GPU's last two scrapes."""
        self._throttled_ns: dict[tuple[str | None, ...], int] = {}
        """Until when a GPU counts as throttled, by gauge."""
        self._sent: dict[tuple[str | None, ...], Gauge] = {}

    def read(self, line: str, ts: int) -> list[Fact]:
        """`ts` serves for a line without a time. Raises ValueError for a damaged one."""
        metric = _METRIC.match(line)
        sample: Sample | None = sample_after(metric) if metric else None
        if metric is None or sample is None:
            return []
        reading = _Reading(metric[0], sample.labels, sample.value, sample.ts or ts)
        self.readings += not sample.labels.keys().isdisjoint(_NAMES)
        _, last_ns = self._scraped_ns.get(reading.gpu, (None, None))
        if last_ns is None or reading.ts - last_ns > _ONE_SCRAPE_NS:
            keep(self._scraped_ns, reading.gpu, (last_ns, reading.ts))
        source = hardware.PORTS if metric[0].startswith("node_") else hardware.GPU_HEALTH
        events = _READERS[(metric.lastindex or 1) - 1](self, reading)
        return [Fact(source, reading.host, event) for event in events]

    def _clock(self, reading: _Reading) -> Iterator[Event]:
        labels = reading.labels
        if labels.get("clock_type", "system").lower().endswith("system"):
            mhz = reading.value / 1e6 if reading.metric.endswith("HERTZ") else reading.value
            if labels.get("clock_index", "0") == "0":
                yield from self._gauge(reading, hardware.CLOCK_MHZ, mhz)

    def _heat(self, reading: _Reading) -> Iterator[Event]:
        if reading.value < _HOTTEST_C:
            yield from self._gauge(reading, hardware.HEAT_C, reading.value)

    def _reasons(self, reading: _Reading) -> Iterator[Event]:
        mask = int(reading.value)
        yield from self._throttle(reading, hardware.THROTTLED_BY_HEAT, 1 if mask & _BY_HEAT else 0)
        yield from self._gauge(reading, hardware.THROTTLED_BY_HARDWARE, mask & _BY_HARDWARE != 0)

    def _time_too_hot(self, reading: _Reading) -> Iterator[Event]:
        before = self._history.note(reading.series, reading.value, reading.ts)
        rose = before is not None and reading.value > before[0]
        yield from self._throttle(
            reading, hardware.THROTTLED_BY_HEAT, rose * 2 * _COLLECTED_EVERY_NS
        )

    def _throttle(self, reading: _Reading, gauge: str, for_ns: int) -> Iterator[Event]:
        """Several metrics may tell of one gauge, and any of them sets it."""
        key = (gauge, *reading.gpu)
        if for_ns:
            until_ns = max(reading.ts + for_ns, self._throttled_ns.pop(key, 0))
            keep(self._throttled_ns, key, until_ns)
        yield from self._gauge(reading, gauge, reading.ts < self._throttled_ns.get(key, 0))

    def _xid(self, reading: _Reading) -> Iterator[Event]:
        """The gauge is the last code, and some exporters leave it out until there is one."""
        before = self._history.note(reading.series, reading.value, reading.ts)
        earlier_ns, _ = self._scraped_ns[reading.gpu]
        if before is None and earlier_ns is not None:
            before = 0, max(reading.ts - earlier_ns, 0)
        if before and reading.value not in (0, before[0]):
            yield _of_gpu(xid_fault(reading.ts, int(reading.value)), reading, before[1])

    def _health(self, reading: _Reading) -> Iterator[Event]:
        unread_ns = self._history.fall(reading.series, reading.value == 1, reading.ts)
        if unread_ns is not None:
            yield _of_gpu(_fault(reading.ts, counters.UNHEALTHY), reading, unread_ns)

    def _gpu_counter(self, reading: _Reading, counter: Counter) -> Iterator[Event]:
        unread_ns = self._history.rise(reading.series, counter, reading.value, reading.ts)
        if unread_ns is not None:
            yield _of_gpu(_fault(reading.ts, counter), reading, unread_ns)

    def _port(self, reading: _Reading) -> Iterator[Event]:
        labels = reading.labels
        port = name(f"{labels.get('device', '?')}/{labels.get('port', '1')}")
        counter = counters.PORT_METRICS.get(reading.metric)
        yield from port_faults(
            self._history, reading.host, port, counter, reading.value, reading.ts
        )

    def _gauge(self, reading: _Reading, gauge: str, value: float) -> Iterator[Event]:
        """An index names no GPU, so a reading with neither UUID nor address is of no use."""
        if device := reading.uuid or reading.labels.get("pci_bus_id"):
            last = self._sent.get(key := (gauge, *reading.gpu))
            if last is None or last.value != value or reading.ts - last.ts >= _REPEAT_NS:
                self._sent.pop(key, None)
                yield keep(self._sent, key, Gauge(reading.ts, gauge, device, float(value)))


def port_faults(
    history: History, host: str | None, port: str, counter: Counter | None, value: float, ts: int
) -> Iterator[Fault]:
    """Of one reading of a counter or, without one, of the port's state."""
    if counter:
        unread_ns = history.rise((host, port, counter.code), counter, value, ts)
    else:
        unread_ns = history.fall((host, port), value == counters.PORT_ACTIVE, ts)
    if unread_ns is not None:
        fault = _fault(ts, counter or counters.PORT_DOWN)
        fault.text += f" ({counter.code})" if counter else ""
        fault.part, fault.port, fault.within_ns = "port", port, unread_ns
        yield fault


def _fault(ts: int, counter: Counter) -> Fault:
    return Fault(ts, counter.code, "gpu", counter.effect, counter.text, counter.remedy)


def _of_gpu(fault: Fault, reading: _Reading, unread_ns: int) -> Fault:
    fault.gpu_uuid, fault.pci = reading.uuid, reading.labels.get("pci_bus_id")
    fault.within_ns = unread_ns + _COLLECTED_EVERY_NS
    return fault


_Read = Callable[[Health, _Reading], Iterator[Event]]


def _counting(counter: Counter) -> _Read:
    return lambda health, reading: health._gpu_counter(reading, counter)


_BY_METRIC: dict[str, _Read] = {
    r"DCGM_FI_DEV_SM_CLOCK(?:_HERTZ)?|\w*gpu_clock": Health._clock,
    r"DCGM_FI_DEV_GPU_TEMP(?:_CELSIUS)?|\w*gpu_junction_temperature": Health._heat,
    r"DCGM_FI_DEV_(?:CLOCKS_EVENT|CLOCK_THROTTLE)_REASONS": Health._reasons,
    r"DCGM_FI_DEV_(?:THERMAL_VIOLATION|GPU_THERMAL_THROTTLE_SECONDS_TOTAL)"
    r"|\w*gpu_violation_(?:socket|hbm|vr)_thermal_residency_accumulated": Health._time_too_hot,
    r"DCGM_FI_DEV_XID_ERRORS?": Health._xid,
    r"\w*gpu_health": Health._health,
    "|".join([*counters.PORT_METRICS, "node_infiniband_state_id"]): Health._port,
    **{metric: _counting(counter) for metric, counter in counters.GPU_COUNTERS.items()},
}
_READERS = list(_BY_METRIC.values())
_METRIC = re.compile(f"(?:{'|'.join(f'({metric})' for metric in _BY_METRIC)})(?![\\w:])")
