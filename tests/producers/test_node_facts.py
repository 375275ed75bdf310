"""Node facts from a live exporter, and from the files of network ports."""

from lab.processes import wait_until
from rankwatch.batches import Origin
from rankwatch.hardware import NO_JOB
from rankwatch.producers.node.feed import Feed
from rankwatch.producers.node.ports import Ports
from rankwatch.producers.polled.sources import Polled
from rankwatch.settings import Settings
from rankwatch.units import SECOND
from tests.support.telemetry import FakeExporter


def write(folder, **files):
    for name, text in files.items():
        path = folder / name.replace("__", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def test_only_what_changes_in_a_port_is_a_fault(tmp_path):
    port, efa, unused = (tmp_path / name / "ports" / "1" for name in ("mlx5_0", "efa_0", "mlx5_1"))
    write(port, state="4: ACTIVE", counters__link_downed=7, counters__symbol_error="N/A (no PMA)")
    write(efa, state="4: ACTIVE", hw_counters__unresponsive_remote_events=0)
    write(unused, state="1: DOWN", counters__link_downed=255)
    feed = Feed()
    ports = Ports(tmp_path, Origin("gpu-7"), feed)
    for second in (1, 6):
        ports.read(second * SECOND)
    assert feed.take() == []

    write(port, state="1: DOWN", counters__link_downed=8)
    write(efa, hw_counters__unresponsive_remote_events=2)
    ports.read(11 * SECOND)

    (batch,) = feed.take()
    assert (batch.job, batch.host, batch.chunks[0].meta.source) == (NO_JOB, "gpu-7", "ports")
    assert [(f.port, f.code, f.effect, f.within_ns) for f in batch.chunks[0].events] == [
        ("efa_0/1", "unresponsive_remote_events", "none", 5 * SECOND),
        ("mlx5_0/1", "link_down", "stops", 5 * SECOND),
        ("mlx5_0/1", "link_downed", "stops", 5 * SECOND),
    ]


def test_an_exporter_tells_of_every_gpu_before_any_job_is_known(caplog):
    line = b'DCGM_FI_DEV_XID_ERROR{gpu="0",UUID="GPU-a",hostname="exporter-x",pod="other"} %d\n'
    with FakeExporter(line % 0) as exporter:
        polled = Polled(Settings(scrape=exporter.url, scrape_s=0.01, node="gpu-7", pod="p"), True)
        polled.start()
        wait_until(lambda: len(exporter.requests) > 2)
        exporter.body = line % 79
        (batch,) = wait_until(polled.poll)
        polled.close()
    assert (batch.job, batch.origin.node) == (NO_JOB, "gpu-7")
    assert [fault.text for fault in batch.chunks[0].events] == ["fell off the bus (Xid 79)"]
    assert "no reading" not in caplog.text
