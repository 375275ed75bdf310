"""Exporters' readings as node facts."""

import pytest

from rankwatch.events import Fault, Gauge
from rankwatch.producers.formats.telemetry.health import Health
from rankwatch.producers.formats.telemetry.metrics import parse
from rankwatch.units import SECOND

NVIDIA = 'gpu="3",UUID="GPU-a",pci_bus_id="00000000:5D:00.0",Hostname="node-1"'
AMD = 'gpu_id="3",gpu_uuid="GPU-a",hostname="node-1"'
PORT = 'device="mlx5_0",port="1"'


def facts(metric, labels, values, every_s=5, kind=Fault):
    """The events of each reading in turn."""
    health = Health()
    lines = (f"{metric}{{{labels}}} {value}" for value in values)
    found = [health.read(line, (1 + n * every_s) * SECOND) for n, line in enumerate(lines)]
    return [[fact.event for fact in each if isinstance(fact.event, kind)] for each in found]


def codes(*arguments, **options):
    return [" ".join(fault.code for fault in each) for each in facts(*arguments, **options)]


@pytest.mark.parametrize(
    ("metric", "labels", "value", "gauge", "reads"),
    [
        ("DCGM_FI_DEV_SM_CLOCK", NVIDIA, 1980, "clock_mhz", 1980),
        ("DCGM_FI_DEV_SM_CLOCK_HERTZ", NVIDIA, "2.52e+09", "clock_mhz", 2520),
        ("amd_gpu_clock", f'{AMD},clock_type="system",clock_index="0"', 2100, "clock_mhz", 2100),
        ("DCGM_FI_DEV_GPU_TEMP", NVIDIA, 88, "heat_c", 88),
        ("DCGM_FI_DEV_GPU_TEMP_CELSIUS", NVIDIA, 88, "heat_c", 88),
        ("gpu_junction_temperature", AMD, 88, "heat_c", 88),
    ],
)
def test_clocks_and_heat_under_every_name(metric, labels, value, gauge, reads):
    assert facts(metric, labels, [value], kind=Gauge) == [[Gauge(SECOND, gauge, "GPU-a", reads)]]


@pytest.mark.parametrize(
    "line",
    [
        f'gpu_clock{{{AMD},clock_type="memory"}} 1300',
        f"DCGM_FI_DEV_SM_CLOCK_MAX{{{NVIDIA}}} 1980",
        f"DCGM_FI_DEV_SM_CLOCK{{{NVIDIA}}} 2147483632",
        f"DCGM_FI_DEV_GPU_TEMP{{{NVIDIA}}} 9223372036854775794",
        'DCGM_FI_DEV_SM_CLOCK{gpu="0"} 1980',
    ],
)
def test_other_clocks_blanks_and_nameless_gpus_give_nothing(line):
    assert Health().read(line, SECOND) == []


def test_the_new_name_of_tensor_activity():
    assert parse(f"DCGM_FI_PROF_TENSOR_UTIL_RATIO{{{NVIDIA}}} 0.4").value == 0.4


@pytest.mark.parametrize(("mask", "values"), [(4, [0, 0]), (0x20, [1, 0]), (0x84, [0, 1])])
def test_the_power_cap_is_no_throttling(mask, values):
    (gauges,) = facts("DCGM_FI_DEV_CLOCKS_EVENT_REASONS", NVIDIA, [mask], kind=Gauge)
    assert [gauge.value for gauge in gauges] == values


def test_time_spent_too_hot_counts_while_it_grows():
    readings = facts("DCGM_FI_DEV_THERMAL_VIOLATION", NVIDIA, [7, 7, 9, 9, 9], 30, Gauge)
    assert [gauge.value for (gauge,) in readings] == [0, 0, 1, 1, 0]


@pytest.mark.parametrize("metric", ["DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_XID_ERROR"])
def test_only_a_changed_xid_is_news(metric):
    assert codes(metric, NVIDIA, [48, 48, 79, 79, 0]) == ["", "", "xid-79", "", ""]
    (fault,) = facts(metric, NVIDIA, [0, 79])[1]
    assert (fault.gpu_uuid, fault.pci, fault.effect) == ("GPU-a", "00000000:5D:00.0", "stops")
    assert fault.within_ns == 35 * SECOND


def test_an_xid_that_appears_on_a_known_gpu_is_news():
    health = Health()
    health.read(f"DCGM_FI_DEV_GPU_TEMP{{{NVIDIA}}} 60", SECOND)
    (fact,) = health.read(f'DCGM_FI_DEV_XID_ERRORS{{{NVIDIA},err_code="79"}} 79', 6 * SECOND)
    assert (fact.source, fact.host, fact.event.code) == ("gpu-health", "node-1", "xid-79")


@pytest.mark.parametrize(
    ("metric", "labels", "code"),
    [
        ("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", NVIDIA, "ecc_uncorrectable"),
        ("amd_gpu_ecc_uncorrect_total", AMD, "ecc_uncorrectable"),
        ("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", NVIDIA, "row_remapped"),
        ("DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL", NVIDIA, "row_remapped"),
        ("DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL", NVIDIA, "nvlink_recovery"),
        ("node_infiniband_link_downed_total", PORT, "link_downed"),
    ],
)
def test_an_old_unchanged_or_reset_counter_is_no_fault(metric, labels, code):
    assert codes(metric, labels, [3, 3, 4, 4, 0, 0, 1]) == ["", "", code, "", "", "", code]


def test_a_counter_with_a_rate_may_creep():
    metric = "node_infiniband_link_error_recovery_total"
    assert not any(codes(metric, PORT, range(100), every_s=20))
    assert not any(codes(metric, PORT, [0, 50], every_s=3600))
    assert codes(metric, PORT, [0, 2, 4, 6, 7]) == ["", "", "", "link_error_recovery", ""]


def test_a_port_that_was_never_up_is_not_down():
    assert codes("node_infiniband_state_id", PORT, [1, 1, 4, 1, 1]) == ["", "", "", "link_down", ""]
    assert codes("gpu_health", AMD, [0, 1, 0]) == ["", "", "gpu_unhealthy"]


@pytest.mark.parametrize(("later_ns", "within_s"), [(SECOND // 500, []), (3600 * SECOND, [3630])])
def test_an_xid_that_appears_may_date_from_any_time_since_the_last_scrape(later_ns, within_s):
    health = Health()
    health.read(f"DCGM_FI_DEV_GPU_TEMP{{{NVIDIA}}} 60", SECOND)
    health.read(f"DCGM_FI_DEV_GPU_TEMP{{{NVIDIA}}} 60", SECOND + later_ns)
    found = health.read(f"DCGM_FI_DEV_XID_ERRORS{{{NVIDIA}}} 79", SECOND + later_ns)
    assert [fact.event.within_ns // SECOND for fact in found] == within_s
