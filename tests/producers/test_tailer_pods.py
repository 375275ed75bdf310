"""The tailer as a pod's sidecar and as a node's producer, with the real stages behind it."""

import os
import shutil

import pytest

from rankwatch.batches import Origin
from rankwatch.cli.render.report import print_reports
from rankwatch.producers.identity import Identity
from rankwatch.producers.tailer import volume as volumes
from rankwatch.producers.tailer.volume import KEPT_BYTES, Volume, prepare
from rankwatch.rules import Rules
from rankwatch.streams.detect.judge import Judge
from rankwatch.streams.join.joiner import Joiner
from rankwatch.windows import Pulse
from tests.support.logs import call, info, init
from tests.support.tailing import Bench, append, begins, header

CAP = KEPT_BYTES + (256 << 10)


class Pipeline(Bench):
    def __init__(self, paths, **options):
        super().__init__(paths, **options)
        self.joiner, self.judge = Joiner(), Judge(lambda _: Rules())
        self.changes = []

    def take(self, batches):
        messages = [m for batch in batches for m in self.joiner.apply(batch, self.now_ns)]
        for message in [*messages, *self.joiner.flush(self.now_ns, force=True), Pulse([0])]:
            self.judge.apply(message, self.now_ns)
        self.changes += self.judge.tick(self.now_ns)
        return super().take(batches)

    def run(self, seconds=3):
        for _ in range(seconds):
            self.drain()

    def status(self, job="ml/llama"):
        return {r.status.job: r.status for r in self.judge.reports(self.now_ns, force=True)}[job]

    def rank_states(self):
        return [r.state for report in self.judge.reports(self.now_ns, True) for r in report.ranks]


@pytest.fixture
def volume(tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "MAX_LOG_BYTES", CAP)
    return Volume([tmp_path])


@pytest.fixture
def sidecar(tmp_path, volume):
    identity = Identity(Origin("gpu-7", "llama-worker-0", "ml"))
    return Pipeline([tmp_path], identity=identity, volume=volume, state_dir=tmp_path / "state")


def test_a_pod_without_ranks_shows_and_raises_no_alarm(sidecar, tmp_path):
    for _ in range(100):
        sidecar.poll(after_s=50)
    status = sidecar.status()
    assert (status.state, status.ranks_seen, status.sources) == ("starting", 0, [])
    assert status.pods_without_ranks == ["llama-worker-0"]
    assert "PYTHONPATH" in status.summary
    (tmp_path / "trace").write_bytes(header(job=None, host=None) + begins(0, 1))
    sidecar.run()
    status = sidecar.status()
    assert (status.ranks_seen, status.pods_without_ranks, sidecar.changes) == (1, [], [])
    assert [source.name for source in status.sources] == ["native"]
    assert {batch.host for batch in sidecar.batches} == {"llama-worker-0"}


def test_status_names_the_pod_beside_those_with_ranks(sidecar, tmp_path_factory, capsys):
    trace = tmp_path_factory.mktemp("other") / "trace"
    trace.write_bytes(header(job="ml/llama", world=4) + begins(0, 1))
    sidecar.take(Bench([trace]).poll())
    sidecar.run()
    print_reports(sidecar.judge.reports(sidecar.now_ns, force=True))
    assert "Pods without ranks: llama-worker-0" in capsys.readouterr().out
    assert "1 of 4 ranks seen. No ranks yet from 1 pod." in sidecar.status().summary


@pytest.mark.parametrize("goodbye", [True, False])
def test_a_pod_without_ranks_goes_with_its_sidecar(sidecar, goodbye):
    sidecar.run()
    sidecar.now_ns += 0 if goodbye else 100 * 10**9
    sidecar.take(sidecar.tailer.goodbye() if goodbye else [])
    status = sidecar.status()
    assert (status.state, status.pods_without_ranks, sidecar.changes) == ("stopped", [], [])


def chatter(size):
    line = info(0, "x" * 4000)
    return line * (size // len(line) + 1)


@pytest.fixture
def log(tmp_path):
    with (tmp_path / "nccl.log").open("w", buffering=1) as file:
        file.write(init(0) + call(0) + chatter(KEPT_BYTES))
        yield file


def allocated(file):
    return os.fstat(file.fileno()).st_blocks * 512


def test_what_was_read_of_a_log_is_freed_and_no_call_is_lost(sidecar, volume, log):
    for _ in range(10):
        log.write(chatter(200 << 10) + call(0))
        sidecar.drain()
        volume.trim()
        assert allocated(log) <= CAP
    assert len(sidecar.ids()) == 11
    assert (sidecar.status().skipped_lines, sidecar.rank_states()) == (0, ["starting"])


@pytest.mark.parametrize("cause", ["restart", "outage"])
def test_a_log_with_a_gap_is_unobserved_and_not_misnumbered(sidecar, volume, log, cause, caplog):
    log.write(chatter(100 << 10) + call(0))
    sidecar.drain()
    log.write(call(0) + chatter(CAP))
    if cause == "restart":
        sidecar.drain()
    volume.trim()
    assert allocated(log) <= CAP
    assert ("unread bytes" in caplog.text) == (cause == "outage")
    if cause == "restart":
        sidecar.restart()
    known = sidecar.ids()
    log.write(call(0) * 5)
    sidecar.run(20)
    assert sidecar.ids() == known
    assert sidecar.rank_states() == ["unobserved"]
    assert "freed" in sidecar.status().problems[0]
    assert not [i for i in sidecar.status().incidents if i.kind != "no_signal"]


def test_other_files_are_left_whole(volume, tmp_path):
    content = header() + b" NCCL INFO " * CAP
    (tmp_path / "trace").write_bytes(content[: 2 * CAP])
    volume.trim()
    assert (tmp_path / "trace").read_bytes() == content[: 2 * CAP]


def test_a_log_that_cannot_be_trimmed_is_removed(volume, log, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(volumes, "_punch_hole", refuse)
    log.write(chatter(CAP))
    volume.trim()
    assert not os.path.exists(log.name)
    assert "not supported" in caplog.text


def test_the_folder_lets_any_user_write_and_is_not_changed_if_it_exists(tmp_path):
    before = tmp_path.stat().st_mode
    prepare(tmp_path)
    prepare(tmp_path / "traces")
    assert tmp_path.stat().st_mode == before
    assert (tmp_path / "traces").stat().st_mode & 0o777 == 0o777


class Node(Pipeline):
    def __init__(self, root):
        self.root = root
        paths = [root / "traces", root / "logs"]
        identity = Identity(Origin("gpu-7"))
        super().__init__(paths, identity=identity, per_pod=True, state_dir=root / "state")

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        append(path, content)
        return path

    def log(self, pod, text, container="main"):
        lines = (f"2026-01-05T10:00:00.000000001Z stdout F {x}\n" for x in text.splitlines())
        return self.write(f"logs/{pod}_0a-1b/{container}/0.log", "".join(lines).encode())


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_logs_and_traces_of_a_pod_meet_and_pods_stay_apart(node):
    node.write("traces/ml/llama-worker-0/default/rank0.jsonl", header(job=None) + begins(0, 1))
    node.write("traces/ml/x-0/named/rank0.jsonl", header(job="named") + begins(0, 1))
    for pod in ("ml_llama-worker-0", "ml_x-0", "other_llama-worker-0"):
        node.log(pod, init(0) + call(0))
    node.log("ml_web-0", "GET / 200\n" * 100)
    node.log("ml_rankwatch-worker-7d9c8b6f5d-x7k2p", init(0) + call(0), "rankwatch-worker")
    node.log("ml_y-0", init(0) + call(0), container="rankwatch")
    node.run()
    assert {(batch.job, batch.origin) for batch in node.batches} == {
        ("ml/llama", Origin("gpu-7", "llama-worker-0", "ml")),
        ("ml/named", Origin("gpu-7", "x-0", "ml")),
        ("other/llama", Origin("gpu-7", "llama-worker-0", "other")),
    }
    jobs = "ml/llama", "ml/named", "other/llama"
    assert [len(node.status(job).sources) for job in jobs] == [2, 2, 1]
    node.restart()
    assert not [chunk for _ in range(3) for chunk in node.chunks() if chunk.events]


def test_calls_are_counted_on_across_rotations(node):
    path = node.log("ml_llama-0", init(0) + call(0))
    node.run()
    for turn in range(3):
        node.log("ml_llama-0", call(0))
        path.rename(f"{path}.2026010{turn}-100000")
        node.log("ml_llama-0", call(0))
        node.tailer.hold()
    node.run(6)
    assert len(node.ids()) == 7
    assert (node.status().skipped_lines, node.rank_states()) == (0, ["starting"])


def test_too_many_rotations_in_an_outage_leave_the_log_unobserved(node):
    path = node.log("ml_llama-0", init(0) + call(0))
    node.run()
    for _ in range(12):
        path.rename(f"{path}.old")
        node.log("ml_llama-0", call(0))
        node.tailer.hold()
    node.run(12)
    assert (len(node.ids()), node.rank_states()) == (1, ["unobserved"])


@pytest.mark.parametrize("folder", ["logs/ml_llama-0_0a-1b", "traces/ml/llama-0"])
def test_a_pod_that_goes_says_goodbye_once_and_for_itself(node, folder):
    for number, pod in enumerate(("llama-0", "bert-0")):
        node.write(f"traces/ml/{pod}/t", header(job=None, proc=str(number)) + begins(0, 1))
        if folder.startswith("logs"):
            node.log(f"ml_{pod}", "hello")
    node.run()
    shutil.rmtree(node.root / folder)
    node.run(30)
    assert [batch.job for batch in node.batches if batch.goodbye] == ["ml/llama"]
    assert [batch for batch in node.batches if batch.job == "ml/llama"][-1].goodbye
    assert (node.status().state, node.status().incidents) == ("stopped", [])
