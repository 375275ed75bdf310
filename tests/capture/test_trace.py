"""The trace file, steps, stacks and names: the parts that need no torch."""

import errno
import os
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.producers.capture.runtime import identity
from rankwatch.producers.capture.runtime.flights import Flights
from rankwatch.producers.capture.runtime.poller import Poller
from rankwatch.producers.capture.runtime.quiet import QuietWatch
from rankwatch.producers.capture.runtime.stacks import stack_note
from rankwatch.producers.capture.runtime.steps import Steps
from rankwatch.producers.capture.runtime.trace import Trace, as_ranges
from rankwatch.ranks import expand
from tests.support.torch_jobs import only, records

SPAN = '"cat":"phase","name":"data"'


def start(path, max_bytes=2**20):
    return Trace(str(path), max_bytes, {"rank": 0}, lambda path: None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rank0.jsonl"


@given(st.sets(st.integers(0, 40)))
def test_ranges_hold_exactly_the_members(ranks):
    items = [item if isinstance(item, int) else tuple(item) for item in as_ranges(ranks)]
    assert list(expand(items)) == sorted(ranks)


def test_the_cap_holds_across_restarts_and_each_segment_stands_alone(path):
    for _ in range(3):
        trace = start(path, 20_000)
        trace.group("world", range(16384))
        for _ in range(150):
            trace.end(trace.begin(SPAN))
        trace.close("exit", code=0)
    segments = list(path.parent.iterdir())
    assert 10_000 < sum(segment.stat().st_size for segment in segments) <= 20_000
    for segment in segments:
        meta, group, *_ = records(segment)
        assert (meta["ev"], group["ranks"]) == ("meta", [[0, 16384, 1]])


def test_a_disk_that_fills_in_mid_line_leaves_whole_lines_and_an_off(path, monkeypatch, capsys):
    trace, real = start(path), os.write
    room = [10]

    def write(fd, data):
        if trace._reserve.closed:
            return real(fd, data)
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(fd, data[: room.pop()])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        for _ in range(3):
            trace.end(trace.begin(SPAN))
    assert [record["ev"] for record in records(path)] == ["meta", "B", "off"]
    assert capsys.readouterr().err.count("No space left") == 1


def test_an_unwritable_folder_warns_once(path, capsys):
    path.touch()
    trace = start(path / "job" / "rank0.jsonl")
    trace.end(trace.begin(SPAN))
    trace.close("exit", code=0)
    assert capsys.readouterr().err.count("tracing is off") == 1


@pytest.mark.parametrize(
    ("program", "steps"),
    [
        (".a" * 5, 5),
        (".aaaa" * 5, 5),
        (".a.b" * 5, 5),
        ("...ab" * 5, 5),
        ("a" * 5, 5),
        (".a" + ".b" * 20, 5),
    ],
    ids=["plain", "zero3", "gan", "accumulation", "no backward", "new optimizer"],
)
def test_one_step_an_iteration(path, program, steps):
    """A dot is a backward pass, and a letter the call of an optimizer."""
    marker, optimizers = Steps(start(path)), {"a": set(), "b": set()}
    for letter in program:
        if letter == ".":
            marker.backward()
        else:
            marker.optimizer_called(optimizers[letter])
    assert [begin["step"] for begin in only(records(path), "B")] == list(range(1, steps + 1))


@pytest.mark.parametrize("iteration", [".d" * 5 + ".g", ".g" + ".d" * 5])
def test_a_gan_with_several_critic_updates_counts_iterations(path, iteration):
    marker, optimizers = Steps(start(path)), {"d": set(), "g": set()}
    for letter in iteration * 30:
        marker.backward() if letter == "." else marker.optimizer_called(optimizers[letter])
    assert [begin["step"] for begin in only(records(path), "B")] == list(range(1, 31))


@pytest.mark.parametrize(
    ("file", "function", "counter"),
    [
        ("transformers/trainer.py", "train", "self.state.global_step"),
        ("lightning/pytorch/trainer/trainer.py", "fit", "self.global_step"),
        ("deepspeed/runtime/engine.py", "step", "self.global_steps"),
        ("megatron/training/training.py", "pretrain", "args.curr_iteration"),
        ("torchtitan/train.py", "train", "self.step"),
    ],
)
def test_a_resumed_framework_keeps_its_step_numbers(path, file, function, counter):
    source = f"def {function}(self, args, step):\n for {counter} in (70, 70, 71, 73): step()"
    scope, marker, optimizer = {}, Steps(start(path)), set()
    exec(compile(source, f"/site-packages/{file}", "exec"), scope)
    owner = SimpleNamespace(state=SimpleNamespace())
    scope[function](owner, owner, lambda: marker.optimizer_called(optimizer))
    assert [begin["step"] for begin in only(records(path), "B")] == [71, 72, 74]


def test_a_deep_stack_keeps_both_ends():
    wrapper = ("/site-packages/torch/nn/modules/module.py", 1, "_call_impl")
    layers = [place for line in range(100) for place in (("/model.py", line, "forward"), wrapper)]
    outer = [("/" + "long/" * 100 + "trainer.py", 5, "evaluate"), ("/train.py", 9, "<module>")]
    detail = stack_note([*layers, *[("/tree.py", 3, "visit")] * 500, *outer])["detail"]
    assert len(detail) == 47
    assert detail[:2] == ["/model.py:0 in forward", "/model.py:1 in forward"]
    assert detail[-4:-2] == ["/model.py:99 in forward", "/tree.py:3 in visit"]
    assert detail[-2].endswith("/trainer.py:5 in evaluate")


def test_a_stack_is_written_once_for_each_stall(path):
    trace, release, waiting = start(path), threading.Lock(), threading.Event()

    def load_batch():
        return waiting.set() or release.acquire()

    release.acquire()
    thread = threading.Thread(target=load_batch, daemon=True)
    thread.start()
    waiting.wait()
    flights, counts = Flights(trace), []
    stacks = QuietWatch(trace, flights, Poller(trace, flights, {}), thread.ident, lambda **_: None)
    for times in ([0, 1.5], [2, 10, 100], [101, 102], [103]):
        if times[0] == 101:
            trace.begin(SPAN)
        for now in times:
            stacks.tick(now)
        counts.append(len(only(records(path), "note")))
    release.release()
    assert counts == [0, 1, 1, 2]
    line = load_batch.__code__.co_firstlineno + 1
    assert records(path)[-1]["text"] == f"test_trace.py:{line} in load_batch"


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({"RANKWATCH_JOB": "llama", "SLURM_JOB_ID": "7"}, "llama"),
        ({"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "sft", "TORCHELASTIC_RUN_ID": "x"}, "sft-7"),
        ({"TORCHELASTIC_RUN_ID": "exp4"}, "exp4"),
        ({"TORCHELASTIC_RUN_ID": "none"}, "train"),
        ({"TORCHELASTIC_RUN_ID": "1d514b40-eba8-4772-aab0-7e43f2c9500e"}, "train-1d514b40"),
    ],
)
def test_job_names(env, name):
    assert identity.job_name({"RANKWATCH_DEFAULT_JOB": "train", **env}) == name


def test_a_job_name_cannot_leave_the_folder():
    env = {"RANKWATCH_TRACE_DIR": "/traces", "RANKWATCH_JOB": "../team/a"}
    assert identity.trace_path(env, 3) == "/traces/_._team_a/rank3.jsonl"


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "64M"])
def test_a_bad_cap_is_named(text):
    with pytest.raises(ValueError, match="RANKWATCH_TRACE_MAX_MB"):
        identity.max_bytes({"RANKWATCH_TRACE_MAX_MB": text})
