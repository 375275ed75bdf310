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


def test_facts_outlast_a_folder_that_cannot_be_written_and_each_trouble_is_said_once(
    tmp_path, monkeypatch
):
    said = []
    monkeypatch.setattr(relay, "say", said.append)
    log = tmp_path / "kernel.log"
    stamp = f"2026-01-01T00:00:00+0000 {socket.gethostname()}"
    log.write_text(f"{stamp} kernel: NVRM: Xid (PCI:0000:3b:00): 79, lost\n")
    run = Run(tmp_path, {}, folder_time(tmp_path) - 1)
    facts, judge = relay._folder(run, LAUNCH), relay.Receiver(run, LAUNCH)
    assert (judge.read(), said) == ([], [])
    facts.touch()
    sender = relay.Sender(run, LAUNCH, Settings(kernel_log=str(log)))
    try:
        wait_until(lambda: said)
        assert judge.read() == judge.read() == []
        facts.unlink()
        wait_until(lambda: any(path.stat().st_size for path in facts.glob("*")))
        monkeypatch.setattr(relay, "_this_host", lambda: "the judge's")
        (facts / "torn").write_bytes(b"AAAA\nA\n")
        (batch,) = wait_until(judge.read)
        assert [event.code for event in batch.chunks[0].events] == ["xid-79"]
    finally:
        sender.close()
    assert [text.rpartition(": ")[2] for text in said] == [
        "File exists",
        "Not a directory",
        "a line is damaged, or from another release of rankwatch",
    ]
