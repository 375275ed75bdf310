"""Kernel logs: their forms, their messages, and following one live."""

import errno
import os
import time
from datetime import datetime
from pathlib import Path

import orjson
import pytest

from rankwatch.batches import Origin
from rankwatch.producers.formats.decoder import Decoder
from rankwatch.producers.identity import Identity
from rankwatch.producers.node.feed import Feed
from rankwatch.producers.node.kernel import KernelLog
from rankwatch.units import SECOND
from tests.support import logs

NOW = 1_800_000_000 * SECOND
LOCAL = datetime.fromtimestamp(NOW // SECOND)
XID = "NVRM: Xid (PCI:0000:5d:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
UUID = "GPU-0a1b2c3d-0000-4000-8000-000000000003"
NAMED = f"NVRM: GPU at PCI:0000:5d:00: {UUID}"
PREFIX = "2027-01-15T08:00:00+0000 n1 kernel: "
JOURNAL = {"__REALTIME_TIMESTAMP": str(NOW // 1000), "_TRANSPORT": "kernel", "_HOSTNAME": "n1"}

MESSAGES = {
    XID: ("xid-79", "stops", "reboot the node"),
    "NVRM: Xid (0000:01:00): 31, pid=7, name=python, Ch 08": ("xid-31", "program", ""),
    "NVRM: Xid (PCI:0000:01:00 GPU-I:05): 94, pid=7": ("xid-94", "stops", "restart the job"),
    "NVRM: Xid (PCI:0018:01:00): 149, NETIR  Fatal   XC0": ("xid-149", "stops", "reset the GPU"),
    "NVRM: Xid (PCI:0018:01:00): 145, RLW Nonfatal XC0": ("xid-145", "none", ""),
    "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node "
    "Reboot Required)": ("xid-154", "stops", "reboot the node"),
    "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) "
    "to 0x0 (None)": ("xid-154", "none", ""),
    "NVRM: GPU 0000:01:00.0: GPU has fallen off the bus.": ("off_the_bus", "stops"),
    "nvidia-nvswitch0: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 3": ("sxid-20034", "stops"),
    "nvidia-nvswitch0: SXid (PCI:0000:06:00.0): 12028, Non-fatal, Link 3": ("sxid-12028", "none"),
    "Memory cgroup out of memory: Killed process 77 (python) total-vm:9kB": ("oom_kill",),
    "mlx5_core 0000:0c:00.0: poll_health:1:(pid 0): device's health compromised": (
        "adapter_failed",
    ),
    "mlx5_core 0000:0c:00.0: poll_health:8:(pid 0): Fatal error 1 detected": ("adapter_failed",),
    "amdgpu 0000:c3:00.0: amdgpu: device lost from bus!": ("off_the_bus", "stops"),
    "mlx5_core 0000:0c:00.0 ib0: Link down": ("link_down",),
    "infiniband rdmap16s27: Wait for completion (polling) timeout": ("adapter_failed",),
    "amdgpu 0000:c3:00.0: amdgpu: GPU reset begin!": ("amdgpu_reset",),
    "amdgpu 0000:c3:00.0: amdgpu: 2 uncorrectable hardware errors detected": ("ecc_uncorrectable",),
    "amdgpu 0000:c3:00.0: amdgpu: 0 uncorrectable hardware errors detected": None,
}
SAMPLE = "".join(f"{PREFIX}{text}\n" for text in (NAMED, *MESSAGES)).encode()


def read(text, piece=1 << 20):
    decoder, data, segments = Decoder(Path("kern.log")), f"{text}\n".encode(), []
    for at in range(0, len(data), piece):
        segments += decoder.feed(data[at : at + piece], NOW + 86_400 * SECOND)
    segments += decoder.finish()
    return decoder, [(meta.host, event) for meta, events in segments for event in events]


@pytest.mark.parametrize(
    ("line", "host"),
    [
        (PREFIX + XID, "n1"),
        (f"2027-01-15T09:00:00.000000+01:00 n1.example kernel: [ 12.5] {XID}", "n1.example"),
        (f"Fri 2027-01-15 08:00:00 UTC n1 kernel: {XID}", "n1"),
        (f"1800000000.000000 n1 kernel: {XID}", "n1"),
        (f"<3>1 2027-01-15T08:00:00Z n1 kernel - - - {XID}", "n1"),
        (orjson.dumps(JOURNAL | {"MESSAGE": XID}).decode(), "n1"),
        (f"{LOCAL:%b %d %H:%M:%S} n1 sshd[1]: hi\n{LOCAL:%b %d %H:%M:%S} n1 kernel: {XID}", "n1"),
        (f"{LOCAL:%b %d %H:%M:%S}.000000 n1 kernel: {XID}", "n1"),
        (f"{LOCAL:%b %d %Y %H:%M:%S} n1 kernel: {XID}", "n1"),
        (f"[{LOCAL:%a %b %d %H:%M:%S %Y}] {XID}", None),
        (f"n1: [{LOCAL:%a %b %d %H:%M:%S %Y}] {XID}", "n1"),
        (f"alias: {PREFIX}{XID}", "n1"),
        (f"kern  :warn  : 2027-01-15T08:00:00,000000+00:00 {XID}", None),
        (f"[   10.000000] audit: type=1400 audit(1799999990.000:5): x\n[   20.0] {XID}", None),
    ],
)
def test_each_form_gives_the_time_and_the_host(line, host):
    decoder, [(found, fault)] = read(line)
    assert (decoder.format, decoder.skipped) == ("kernel-log", 0)
    assert (found, fault.ts, fault.code, fault.pci) == (host, NOW, "xid-79", "0000:5d:00")


@pytest.mark.parametrize("text", MESSAGES)
def test_each_message(text):
    found = [(f.code, f.effect, f.remedy) for _, f in read(PREFIX + text)[1]]
    expected = MESSAGES[text]
    assert [each[: len(expected or ())] for each in found] == ([expected] if expected else [])


def test_a_message_over_several_lines_and_the_uuid_of_each_hosts_gpu():
    lines = [NAMED, "NVRM: The NVIDIA GPU 0000:5D:00.0", "NVRM: fallen off the bus and is not"]
    text = "\n".join(PREFIX + line for line in lines) + f"\n{PREFIX.replace('n1', 'n2')}{XID}"
    found = [(host, fault.code, fault.gpu_uuid) for host, fault in read(text, piece=7)[1]]
    assert found == [("n1", "off_the_bus", UUID), ("n2", "xid-79", None)]


@pytest.mark.parametrize(
    "stamp",
    [
        "[  20.5] ",
        "3,90,20500000,-;",
        "[  20.5] n1 kernel: ",
        "",
        "[Jan15 08:00] ",
        "[  +0.000012] ",
    ],
)
def test_a_time_that_cannot_be_placed_is_a_counted_skip(stamp):
    decoder, faults = read(stamp + XID)
    assert not faults
    assert "kern.log:1: xid-79: its time cannot be placed" in decoder.problems[0]


@pytest.mark.parametrize("piece", [5, 1 << 20])
@pytest.mark.parametrize("quote", [f"[  20.5] {XID}", PREFIX + XID])
def test_a_jobs_log_that_quotes_the_kernel_is_still_a_jobs_log(quote, piece):
    for text in (f"{quote}\n{logs.timed_out(1)}", f"{logs.timed_out(1)}{quote}"):
        decoder, events = read(text, piece)
        assert (decoder.format, decoder.skipped) == ("nccl or torch log", 0)
        assert "Timeout" in {type(event).__name__ for _, event in events}


def follow(path):
    feed = Feed()
    kernel = KernelLog(path, Identity(Origin(node="n1")), feed)

    def news():
        kernel.read()
        return [event for batch in feed.take() for event in batch.chunks[0].events]

    return kernel, news


def test_old_records_of_a_pipe_are_no_news_and_an_overrun_is_survived(tmp_path, monkeypatch):
    os.mkfifo(path := tmp_path / "kmsg")
    with open(os.open(path, os.O_RDWR), "wb", 0) as pipe:
        pipe.write(f"4,1,5,-;{NAMED}\n3,2,9,-;{XID}\n SUBSYSTEM=pci\n".encode())
        kernel, news = follow(path)
        assert not news()
        errors, real = [BrokenPipeError(errno.EPIPE, "")], os.read

        def overrun(*arguments):
            if errors:
                raise errors.pop()
            return real(*arguments)

        pipe.write(f"3,9,12,-;{XID}\n".encode())
        before = time.time_ns()
        with monkeypatch.context() as patch:
            patch.setattr(os, "read", overrun)
            [fault] = news()
        assert fault.gpu_uuid == UUID
        assert fault.ts >= before
        kernel.close()


def test_a_file_is_followed_from_its_creation_through_a_rotation(tmp_path):
    kernel, news = follow(path := tmp_path / "kern.log")
    assert not news()
    path.write_text(f"{XID}\n")
    assert len(news()) == 1
    path.rename(tmp_path / "kern.log.1")
    path.write_text(f"{PREFIX}{XID}\n")
    assert [fault.ts for fault in news() + news()] == [NOW]
    kernel.close()


def test_without_the_right_it_says_once_what_it_needs(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    _, news = follow(tmp_path / "kmsg")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        assert not news() + news()
    assert caplog.text.count("CAP_SYSLOG") == 1


@pytest.mark.parametrize(
    ("label", "stamp", "host"),
    [("", PREFIX, "n1"), ("", f"[{LOCAL:%c}] ", None), ("n2: ", f"[{LOCAL:%c}] ", "n2")],
)
def test_the_later_lines_of_a_message_have_the_time_and_host_of_its_first(label, stamp, host):
    lines = [
        f"{stamp}NVRM: The NVIDIA GPU 0000:b3:00.0",
        "    NVRM: (PCI ID: 10de:26b5) installed in this system has",
        "    NVRM: fallen off the bus and is not responding to commands.",
    ]
    _, [(found, fault)] = read("\n".join(label + line for line in lines))
    assert (found, fault.ts, fault.code, fault.pci) == (host, NOW, "off_the_bus", "0000:b3:00.0")


@pytest.mark.parametrize("form", ["[%c]", "[ %s.5]"])
def test_a_log_that_is_written_anew_does_not_renew_its_faults(tmp_path, form):
    def line(ago_s):
        seconds = int(now) - ago_s
        stamp = form.replace("%s", str(seconds % 10**8))
        return f"{datetime.fromtimestamp(seconds):{stamp}} {XID}\n"

    now = time.time()
    (path := tmp_path / "dmesg").write_text(line(3000))
    kernel, news = follow(path)
    news()
    path.write_text("")
    assert not news()
    path.write_text(line(3000))
    assert not news()
    path.write_text(line(3000) + line(0))
    assert len(news()) == 1
    kernel.close()


def test_last_weeks_line_in_a_new_file_keeps_its_date(tmp_path):
    kernel, news = follow(path := tmp_path / "dmesg")
    assert not news()
    then = int(time.time()) - 7 * 86_400
    path.write_text(f"[{datetime.fromtimestamp(then):%c}] {XID}\n")
    assert [fault.ts for fault in news()] == [then * SECOND]
    kernel.close()
