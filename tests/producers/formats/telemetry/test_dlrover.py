import time

import pytest

from rankwatch.events import Begin, End, Exit, Meta, Note, Off
from tests.support.records import decode
from tests.support.telemetry import dlrover, of
from tests.support.verdicts import analyze


def read(*lines, path="events_3.log"):
    decoder, events = decode(b"".join(lines), path=path)
    assert decoder.skipped == 0
    return events


@pytest.mark.parametrize("json", [False, True])
def test_a_step_has_its_begin_s_number_and_the_file_s_rank(json):
    meta, begin, end = read(
        dlrover("#step", "BEGIN", json=json, global_step=9, note="a ] b [c] 训练"),
        dlrover("#step", "END", 0.25, json=json, global_step=10, loss=1.5).replace(b"1.5", b"NaN"),
    )
    assert (meta.rank, meta.pid, meta.gaps) == (3, 7, ("calls",))
    assert (begin.cat, begin.step, end.id, end.ts - begin.ts) == ("step", 9, 0, 250_000_000)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("#save", {}, ("phase", "checkpoint")),
        ("#predict", {}, ("phase", "eval")),
        ("#step", {"step_type": "train,inspect"}, ("phase", "eval")),
        ("#step", {"step_type": "train"}, ("step", "step")),
        ("#init", {}, ("phase", "init")),
        ("#init##load_ckpt", {}, ("call", "init/load_ckpt")),
        ("#train", {}, ("call", "train")),
    ],
)
def test_kinds_of_span(name, content, expected):
    _, begin = read(dlrover(name, "BEGIN", **content))
    assert (begin.cat, begin.name) == expected


def test_the_format_without_a_pid_takes_it_from_the_name():
    meta, _ = read(dlrover("#step", "BEGIN").replace(b" [7]", b""), path="events_2_41.log")
    assert (meta.rank, meta.pid) == (2, 41)


def test_agents_that_share_the_file_are_not_taken_for_the_rank():
    events = read(
        dlrover("#rendezvous", "BEGIN", pid=1, target="dlrover-agent"),
        dlrover("#step", "BEGIN"),
        dlrover("#persist_ckpt", "BEGIN", id="b2", pid=1, target="AsyncSaver"),
        dlrover("exit_sig", "INSTANT", pid=1, target="ErrorReporter", sig=15),
    )
    assert [type(event) for event in events] == [Meta, Begin]


def test_a_restart_with_the_same_pid_is_a_new_process():
    events = read(dlrover("#step", "BEGIN"), dlrover("#init", "BEGIN", 60, id="b2"))
    assert len({meta.process for meta in of(Meta, events)}) == 2


def test_only_what_ends_a_process_is_an_exit():
    def after(name, target="ErrorReporter", **content):
        return read(dlrover("#step", "BEGIN"), dlrover(name, "INSTANT", target=target, **content))

    assert after("#finish", "Trainer")[-1].code == 0
    assert after("exit_sig", sig=15)[-1].signal == 15
    assert isinstance(after("exit_sig", sig=17)[-1], Off)
    failure = after("exception", stack=["Traceback\n", "ValueError: no data\n"])
    assert (of(Note, failure)[0].text, of(Exit, failure)[0].code) == ("ValueError: no data", 1)


def test_a_clock_that_is_set_back_ages_nothing():
    times = (100, 101, 0, 1)
    events = read(*(dlrover("#step", ("BEGIN", "END")[n % 2], at) for n, at in enumerate(times)))
    assert [(event.ts - events[0].ts) / 1e9 for event in events[1:]] == [0, 1, 1, 2]


def test_the_end_of_summer_time_is_no_pause(monkeypatch):
    template = dlrover("#step", "BEGIN")
    times = (b"02:59:00", b"02:00:00", b"03:00:00")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        events = read(*(template.replace(b"01-15T12:00:00", b"10-25T" + at) for at in times))
    time.tzset()
    assert [(e.ts - events[0].ts) / 1e9 for e in of(Begin, events)] == [0, 60, 3660]


def test_a_rank_that_falls_behind_is_named(tmp_path):
    for rank in range(4):
        lines = []
        for step in range(20 if rank == 2 else 21):
            lines.append(dlrover("#step", "BEGIN", step, global_step=step))
            if step < 20:
                lines.append(dlrover("#step", "END", step + 0.9))
        lines.append(dlrover("#warning", "BEGIN", 200, id="b2") if rank == 0 else b"")
        (tmp_path / f"events_{rank}.log").write_bytes(b"".join(lines))
    (incident,) = analyze(tmp_path)["incidents"]
    assert (incident["kind"], incident["culprits"]) == ("hang", [2])


@pytest.mark.parametrize(
    ("name", "closed", "left", "longest_step_us"),
    [
        ("upstream/events_0.log", 5, 0, 1_346_521_787),
        ("recorded_log/events_0.log", 13, 0, 32_364),
        ("recorded_log/events_1.log", 11, 2, 120_171),
        ("recorded_json/events_0.log", 13, 0, 30_169),
        ("recorded_json/events_1.log", 11, 2, 120_202),
    ],
)
def test_samples(shared, name, closed, left, longest_step_us):
    path = shared / "samples/dlrover" / name
    events = read(path.read_bytes(), path=path)
    assert (len(of(End, events)), len(of(Begin, events))) == (closed, closed + left)
    job = analyze(path)
    steps = next(row for row in job["operations"] if row["name"] == "step")
    assert (job["spans"], steps["longest_ns"]) == (closed, longest_step_us * 1000)
    assert job["incidents"] == []
