import pytest

from rankwatch.events import Gauge
from rankwatch.producers.formats.telemetry.metrics import parse
from tests.support.records import decode
from tests.support.telemetry import of, tensor
from tests.support.verdicts import analyze


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{gpu="1", x="a \\"} b",GPU_I_ID="7",hostname="h"} 5e-1',
            ("tensor_active", "1/7", 0.5, "h"),
        ),
        (
            'my_gpu_prof_tensor_active_percent{gpu_id="2",gpu_partition_id="0"} 25',
            ("tensor_active", "2", 0.25, None),
        ),
        (
            'XPU_TIMER_COMMON_HANG{local_rank="3",pod_name="NOT_SET",rank="11"} 1',
            ("kernel_hang", "3", 1, None),
        ),
    ],
)
def test_each_exporter(line, expected):
    assert parse(line)[:4] == expected


@pytest.mark.parametrize("value", ["NaN", "+Inf", "9223372036854775794", "140737488355328", "-1"])
def test_no_reading_is_not_zero(value):
    assert parse(tensor(value).decode().strip()) is None


@pytest.mark.parametrize("value", ["0,5", "", "58.3"])
def test_a_value_in_doubt_is_a_counted_skip(value):
    decoder, events = decode(tensor(0.5) + tensor(value, gpu=1))
    assert (decoder.skipped, len(of(Gauge, events))) == (1, 1)


def test_a_file_without_the_metric_says_so():
    decoder, _ = decode(b'DCGM_FI_DEV_SM_CLOCK{gpu="0"} 139\n')
    assert "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE" in decoder.rejected


def test_readings_with_times_are_replayed(tmp_path):
    lines = (tensor(f"{0.5 * (n < 5)} {1_800_000_000_000 + n * 30_000}") for n in range(30))
    (tmp_path / "saved.prom").write_bytes(b"".join(lines))
    assert [i["cause"] for i in analyze(tmp_path)["incidents"]] == ["gpu_idle"]


@pytest.mark.parametrize(
    ("name", "count", "total", "hangs"),
    [
        ("dcgm/dcgm_a100_mig", 2, 0.929260 + 0.930433, 0),
        ("dcgm/constructed_current", 4, 0.583 + 0.415, 0),
        ("dlrover/xpu_timer_hang_all", 8, 8, 1),
        ("dlrover/xpu_timer_hang_some", 8, 3, 0),
        ("dlrover/xpu_timer_normal", 8, 0, 0),
        ("dlrover/xpu_timer_readme_2gpu", 2, 0, 0),
    ],
)
def test_samples(shared, name, count, total, hangs):
    path = shared / f"samples/{name}.prom"
    gauges = of(Gauge, decode(path.read_bytes())[1])
    gauges = [gauge for gauge in gauges if gauge.name in ("tensor_active", "kernel_hang")]
    assert (len(gauges), sum(g.value for g in gauges)) == (count, pytest.approx(total))
    assert len(analyze(path)["incidents"]) == hangs
