"""A node's hardware facts reach the judge through the shared folder."""

import socket

from lab.processes import wait_until
from rankwatch.cli.supervise import relay
from rankwatch.cli.supervise.traces import Run, folder_time
from rankwatch.settings import Settings

LAUNCH = "llama", "a"


def test_one_task_of_a_node_sends_and_only_the_same_attempt_elsewhere_hears(tmp_path, monkeypatch):
    log, folder = tmp_path / "kernel.log", tmp_path / "traces"
    stamp = f"2026-01-01T00:00:00+0000 {socket.gethostname()}"
    log.write_text(f"{stamp} kernel: NVRM: Xid (PCI:0000:3b:00): 79, lost\n")
    folder.mkdir()
    run = Run(folder, {}, folder_time(folder) - 1)
    senders = [relay.Sender(run, LAUNCH, Settings(kernel_log=str(log))) for _ in range(2)]
    try:
        wait_until(lambda: any(path.stat().st_size for path in folder.glob(".facts-*/*")))
        assert relay.Receiver(run, LAUNCH).read() == []
        monkeypatch.setattr(relay, "_this_host", lambda: "the judge's")
        judge = relay.Receiver(run, LAUNCH)
        (batch,) = judge.read()
        assert [event.code for event in batch.chunks[0].events] == ["xid-79"]
        assert judge.read() == []
        assert relay.Receiver(run, ("llama", "b")).read() == []
        assert relay.Receiver(Run(folder, {}, folder_time(folder)), LAUNCH).read() == []
    finally:
        for sender in senders:
            sender.close()
    wait_until(lambda: not list(folder.iterdir()))
