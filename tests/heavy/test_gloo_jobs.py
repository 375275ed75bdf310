"""Real gloo jobs, in a Python where rankwatch is not installed."""

import re

import orjson
import pytest

from lab.processes import wait_until
from rankwatch.producers.capture import install
from tests.support.torch_jobs import (
    EXAMPLE,
    PROGRAMS,
    QUIET,
    TIMEOUT_S,
    only,
    python,
    records,
    torchrun,
)


def forked(script, *args):
    """A torchrun that imports torch once, and then forks its workers."""
    main = "import torch._dynamo, torch.distributed.fsdp, torch.distributed.run as r; r.main()"
    launcher, _, _, *flags = torchrun("--start-method", "fork", "--run-path", script, *args)
    return [launcher, "-c", main, *flags]


def part(trace, name):
    """The spans that begin inside the phase of this name."""
    (begin,) = only(trace, "B", name=name)
    (end,) = only(trace, "E", id=begin["id"])
    return only(trace[trace.index(begin) + 1 : trace.index(end)], "B")


def names(spans, cat):
    return [span["name"] for span in only(spans, "B", cat=cat)]


def incidents(watch, kind):
    changes = map(orjson.loads, watch.out.split("\n")[:-1])
    return [incident for incident in changes if incident["kind"] == kind]


def check_calls(trace, rank):
    assert [(span["name"], span.get("bytes")) for span in part(trace, "collectives")] == [
        ("all_reduce", 8),
        ("broadcast", 8),
        ("reduce", 8),
        ("all_gather", None),
        ("all_gather_into_tensor", 8),
        ("reduce_scatter", 32),
        ("reduce_scatter_tensor", 32),
        ("all_to_all", None),
        ("gather", None),
        ("scatter", None),
        ("barrier", None),
        ("barrier", None),
        ("all_reduce", None),
    ]
    peers, other = part(trace, "peers"), (rank + 2) % 4
    assert names(peers, "phase") == ["init", "init"]
    (half,) = only(peers, "B", cat="coll")
    assert only(trace, "group", group=half["group"], ranks=sorted([rank, other]))
    from_any_source = {0: [("recv", 3)], 3: [("send", 0)]}.get(rank, [])
    assert [(span["name"], span["peer"]) for span in only(peers, "B", cat="p2p")] == [
        ("send", other),
        ("recv", other),
        *from_any_source,
    ]
    compiled = part(trace, "compiled")
    assert names(compiled, "coll") == ["all_reduce", "barrier", "reduce_scatter_tensor"]
    assert set(names(compiled, "phase")) == {"compile"}
    assert names(part(trace, "helpers"), "phase") == ["data"] * 4 + ["checkpoint"] * 2
    assert names(part(trace, "ddp"), "coll").count("all_reduce") == 8
    assert names(part(trace, "fsdp"), "coll").count("reduce_scatter_tensor") == 8


def check_form(trace, rank):
    assert only(trace[:1], "meta", rank=rank, world=4, job="patterns")
    assert only(trace, "group", group="world", ranks=[[0, 4, 1]])
    ids = [span["id"] for span in only(trace, "B")]
    assert ids == list(range(len(ids)))
    assert sorted(end["id"] for end in only(trace, "E") + only(trace, "cancel")) == ids
    assert len(only(trace, "cancel")) == 1
    assert not any("error" in end for end in only(trace, "E"))
    assert [span["step"] for span in only(trace, "B", cat="step")] == list(range(1, 17))
    assert only(trace, "exit") == only(trace[-1:], "exit", code=0) != []


def test_a_healthy_job_is_seen_whole_is_quiet_and_trains_the_same_weights(tmp_path, spawn):
    script, traces = PROGRAMS / "patterns.py", tmp_path / "traces"
    command = torchrun(script, tmp_path)
    watch = spawn("watch", traces, "--json")
    job = spawn("run", "--dir", traces, "--job", "patterns", "--", *command, env=QUIET)
    assert job.wait(TIMEOUT_S) == 0
    plain = spawn(program=forked(script), env=QUIET)
    assert plain.wait(TIMEOUT_S) == 0

    assert re.fullmatch(r"weights \w{64}\n", job.out)
    assert job.out == plain.out
    assert "rankwatch:" not in job.err
    paths = sorted((traces / "patterns").glob("[!.]*"))
    assert [path.name for path in paths] == [f"rank{rank}.jsonl" for rank in range(4)]
    for rank, path in enumerate(paths):
        check_form(records(path), rank)
        check_calls(records(path), rank)
    assert watch.stop() == 0
    # On a busy machine, one rank's compilation can take long enough to be a pause.
    assert {orjson.loads(line)["kind"] for line in watch.out.splitlines()} <= {"pause"}
    analyze = spawn("analyze", traces, "--json")
    assert analyze.wait(TIMEOUT_S) == 0
    (status,) = orjson.loads(analyze.out)["jobs"]
    assert (status["state"], status["skipped_lines"]) == ("finished", 0)
    assert {incident["kind"] for incident in status["incidents"]} <= {"pause"}


@pytest.mark.parametrize(
    ("launch", "flags"), [(torchrun, []), (forked, ["--fsdp"])], ids=["ddp", "fsdp2"]
)
def test_a_slow_rank_is_named_and_then_a_stuck_one_with_its_line(tmp_path, spawn, launch, flags):
    faults = ["--slow-rank", 1, "--slow-from", 8, "--stuck-rank", 2, "--stuck-at", 36]
    command = launch(EXAMPLE, *flags, *faults)
    watch = spawn("watch", tmp_path, "--json")
    job = spawn("run", "--dir", tmp_path, "--", *command, env=QUIET)
    try:
        hang, *_ = wait_until(lambda: incidents(watch, "hang"), TIMEOUT_S, "the hang")
    finally:
        job.stop()  # torchrun's workers are in sessions of their own, which only it ends.

    line = EXAMPLE.read_text().splitlines().index("        time.sleep(3600)") + 1
    assert re.fullmatch(r"train_ddp-\w{8}", hang["job"])
    assert (hang["culprits"], hang["cause"]) == ([2], "never_entered")
    assert f"train_ddp.py:{line} in load_batch" in " ".join(hang["evidence"])
    assert incidents(watch, "straggler")[0]["culprits"] == [1]
    paths = list(tmp_path.glob("*/rank*.jsonl"))
    assert len(paths) == 4
    wait_until(lambda: all(only(records(path), "exit", signal=15) for path in paths))


@pytest.fixture
def by_variables(tmp_path):
    """What a sidecar gives a training container."""
    install(tmp_path / "capture")
    return {**QUIET, "PYTHONPATH": tmp_path / "capture", "RANKWATCH_TRACE_DIR": tmp_path / "traces"}


def test_marks_a_failed_call_a_second_initialisation_and_a_full_disk(tmp_path, spawn, by_variables):
    job = spawn(program=[python(), PROGRAMS / "alone.py"], env=by_variables)
    assert job.wait(TIMEOUT_S) == 0

    assert job.out == "refused\ntrained 1.0\n"
    assert job.err.count("rankwatch: tracing is off") == 1
    first = records(tmp_path / "traces/default/rank0.jsonl.1")
    second = records(tmp_path / "traces/default/rank0.jsonl")
    assert [span["step"] for span in only(first, "B", cat="step")] == [0, 1]
    assert names(part(first, "eval"), "coll") == ["barrier"]
    (refused,) = only(first, "B", name="broadcast")
    assert "root" in only(first, "E", id=refused["id"])[0]["error"]
    assert first[0]["proc"] != second[0]["proc"]
    assert second[-1]["ev"] == "off"


@pytest.mark.parametrize("installed", [True, False])
def test_only_an_installation_replaces_the_captures_api(tmp_path, spawn, by_variables, installed):
    (tmp_path / "rankwatch").mkdir()
    if installed:
        (tmp_path / "rankwatch" / "__init__.py").write_text("__all__ = ['installed']")
    code = "import rankwatch; print(*rankwatch.__all__)"
    job = spawn(program=[python(), "-c", code], env=by_variables, cwd=tmp_path)
    assert job.wait(TIMEOUT_S) == 0
    assert job.out == ("installed\n" if installed else "phase step\n")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_blocked_loader_shows_its_workers_line(tmp_path, spawn, by_variables, method):
    spawn(program=[python(), PROGRAMS / "blocked_loader.py", method], env=by_variables)
    path = tmp_path / "traces/default/rank0.jsonl"

    def last_wait():
        trace = records(path) if path.exists() else []
        waits = only(trace, "B", name="data")  # One for the iterator, and one for each batch.
        return trace[trace.index(waits[6]) :] if len(waits) > 6 else []

    worker, *_ = wait_until(lambda: only(last_wait(), "note", kind="loader"), TIMEOUT_S, "the note")
    assert worker["text"] == "blocked_loader.py:15 in __getitem__"
    assert worker["detail"][-1].endswith(" in _worker_loop")
    first, *_, last = only(
        records(path), "note", kind="stack", text="blocked_loader.py:21 in <module>"
    )
    assert first["detail"][0] == "rankwatch:0 in first_batch" != last["detail"][0]


def test_an_unknown_torch_reads_as_unobserved(tmp_path, spawn, by_variables):
    code = (
        "import torch, torch.distributed as d; torch.__version__ = '3.1.0';"
        "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1); d.barrier()"
    )
    job = spawn(program=[python(), "-c", code], env=by_variables)
    assert job.wait(TIMEOUT_S) == 0
    assert job.err.count("rankwatch: tracing is off") == 1
    assert (
        "torch 3.1.0 is unknown" in records(tmp_path / "traces/default/rank0.jsonl")[-1]["reason"]
    )
