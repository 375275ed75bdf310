"""A rank that works is not hung."""

import pytest

from benchmarks import pauses
from lab.sim import grade, judge
from rankwatch.activities import Activity, activity_of
from rankwatch.events import Note
from tests.support.timeline import Timeline, running

LIB = "/venv/lib/python3.11/site-packages/"
MAIN = "/app/train.py:90 in <module>"
UNKNOWN = ["/app/train.py:12 in helper", MAIN]
FORWARD = ["/app/model.py:7 in attend", f"{LIB}torch/nn/modules/module.py:1 in _call_impl", MAIN]
SAVING = ["/app/io.py:3 in write", f"{LIB}transformers/trainer.py:1 in _save_checkpoint", MAIN]
BATCH = [f"{LIB}torch/utils/data/dataloader.py:1 in _next_data", MAIN]


def at(job, rank, frames, kind="stack"):
    text = next(frame for frame in frames if frame.startswith("/app/")).removeprefix("/app/")
    job.ranks[rank].write(Note(job.now, kind, text, frames))


def hold(job, rank, frames, seconds, working_s=0):
    """The others wait while `rank` stays at `frames`, and works for the first `working_s`."""
    job.stall(rank)
    for second in range(1, seconds + 1):
        job.wait(1)
        if second == 2:
            at(job, rank, frames)
        if 2 <= second <= working_s:
            job.ranks[rank].write(Note(job.now, "work", "CPU time"))


def go_on(job, rank):
    job.enter([rank])
    job.finish_step()
    job.steps(8)


def kinds(job):
    return [(i.kind, i.cause, i.culprits) for i in job.status.incidents]


@pytest.mark.parametrize(
    ("frames", "working_s", "pause", "hang_s", "cause"),
    [
        (FORWARD, 0, None, 6, "never_entered"),
        (BATCH, 0, None, 6, "never_entered"),
        (FORWARD, 20, "working", 26, "never_entered"),
        (UNKNOWN, 0, "unknown", 36, "never_entered"),
        (UNKNOWN, 50, "unknown", 86, "never_entered"),
        (UNKNOWN, 200, "working", 101, "phase_overrun"),
        (SAVING, 0, "recognised", 101, "phase_overrun"),
    ],
)
def test_each_row_of_the_table_turns_into_a_hang_at_its_time(
    frames, working_s, pause, hang_s, cause
):
    job = running(phase_budget_s=100)
    hold(job, 1, frames, hang_s - 2, working_s)
    if pause:
        assert [(kind, who) for kind, _, who in kinds(job)] == [("pause", [1])]
    assert (job.status.state, job.announced) == ("running", [])
    job.wait(2)
    assert (kinds(job), job.announced) == ([("hang", cause, [1])], ["open"])
    assert len({change.incident.id for change in job.changes}) == 1


def test_a_pause_names_its_line_counts_its_cost_and_is_no_straggler_however_often_it_comes():
    job = running()
    for _ in range(8):
        hold(job, 0, SAVING, 10)
        go_on(job, 0)
    assert (kinds(job), job.announced) == ([("pause", "recognised", [0])] * 8, [])
    pause = job.status.incidents[0]
    assert pause.summary.startswith("Rank 0 on node-0 is saving, at io.py:3 in write; 3 ranks")
    assert (pause.outcome, pause.gpu_seconds_lost) == ("recovered", 40)


def test_a_pause_is_learned_by_its_stack_and_outlasts_a_restart():
    job = running()
    hold(job, 0, UNKNOWN, 50)
    go_on(job, 0)
    job.exit(code=None, signal=15)
    job.wait(1)
    job.launch(step=30)
    job.steps(12)
    hold(job, 2, UNKNOWN, 60)
    go_on(job, 2)
    hold(job, 2, ["/app/train.py:13 in helper", MAIN], 40)
    assert [kind[:2] for kind in kinds(job)] == [
        ("hang", "never_entered"),
        ("pause", "learned"),
        ("hang", "never_entered"),
    ]


def test_a_hang_in_the_first_step_is_named_in_two_minutes():
    job = Timeline()
    hold(job, 1, FORWARD, 118)
    assert (kinds(job), job.status.state) == ([("pause", "unknown", [1])], "starting")
    job.wait(3)
    assert job.verdicts == [("hang", "never_entered", [1], None)]


def test_a_rank_that_preprocesses_for_twenty_minutes_stays_a_pause():
    job = Timeline(2)
    hold(job, 0, UNKNOWN, 1200, working_s=1200)
    assert kinds(job) == [("pause", "working", [0])]


def test_a_rank_that_holds_the_gil_and_works_is_not_frozen():
    job = running()
    job.freeze(1)
    hold(job, 1, UNKNOWN, 20, working_s=20)
    assert job.verdicts == []
    job.wait(5)
    assert job.verdicts == [("hang", "unresponsive", [1], None)]


def test_a_busy_background_thread_does_not_hide_a_step_that_is_blocked():
    job = running()
    hold(job, 1, FORWARD, 3)
    for _ in range(33):
        job.ranks[1].write(Note(job.now, "work", "bytes written, CPU time of other threads"))
        job.wait(1)
    assert job.verdicts == [("hang", "never_entered", [1], None)]


def test_a_long_hang_inside_a_step_that_recovered_does_not_hide_the_next():
    job = running()
    hold(job, 1, FORWARD, 170)
    go_on(job, 1)
    hold(job, 2, FORWARD, 37)
    assert job.verdicts[-1] == ("hang", "never_entered", [2], None)


def test_a_call_that_all_have_entered_is_a_hang_in_an_evaluation_too():
    job = running()
    job.stall()
    job.wait(3)
    for rank in job.ranks:
        at(job, rank, ["/app/train.py:5 in evaluate", MAIN])
    job.wait(34)
    assert job.verdicts == [("hang", "all_entered", [], None)]


@pytest.mark.parametrize(("frames", "hung"), [(FORWARD, True), (UNKNOWN, False)])
def test_the_last_rank_is_still_judged_once_the_others_have_finished(frames, hung):
    job = running()
    job.exit(but=[0])
    job.wait(3)
    at(job, 0, frames)
    job.wait(100)
    assert (job.status.state == "hung", job.status.incidents[0].culprits) == (hung, [0])
    job.exit([0])
    job.wait(1)
    assert (job.status.state, job.status.incidents[0].outcome) == ("finished", "recovered")


def test_a_rank_stuck_in_a_step_is_named_beside_one_that_saves():
    job = running()
    job.stall(0, 1, 2)
    job.wait(3)
    for rank, frames in enumerate([SAVING, UNKNOWN, FORWARD]):
        at(job, rank, frames)
    job.wait(40)
    assert job.verdicts == [("hang", "never_entered", [2], None)]


def test_an_incident_groups_the_stacks_and_shows_the_loader_s_worker():
    job = running()
    job.stall(2)
    job.wait(3)
    for rank in job.ranks:
        at(job, rank, BATCH if rank == 2 else UNKNOWN)
    at(job, 2, ["/app/data.py:5 in __getitem__"], kind="loader")
    job.wait(3)
    (hang,) = job.status.incidents
    assert hang.summary.endswith("at data.py:5 in __getitem__, in a loader worker.")
    assert [(stack.ranks, stack.frames) for stack in hang.stacks] == [
        ([2], ["/app/data.py:5 in __getitem__", *BATCH]),
        ([0, 1, 3], UNKNOWN),
    ]


def test_a_mismatch_shows_the_line_of_each_side():
    job = running(2)
    job.stall(1)
    job.enter([1], name="barrier")
    job.wait(3)
    at(job, 0, FORWARD)
    at(job, 1, UNKNOWN)
    job.wait(1)
    evidence = " ".join(job.status.incidents[0].evidence)
    assert "at model.py:7 in attend" in evidence
    assert "at train.py:12 in helper" in evidence


@pytest.mark.parametrize(
    ("calls", "activity"),
    [
        ("torch/nn/modules/module.py _call_impl < transformers/trainer.py evaluate", "EVALUATING"),
        ("transformers/generation/utils.py generate < trl/x.py training_step", "GENERATING"),
        ("torch/serialization.py load < torch/utils/data/dataloader.py __next__", "FETCHING"),
        ("torch/utils/checkpoint.py checkpoint < my/model.py forward", "STEPPING"),
        ("torch/_dynamo/eval_frame.py _fn < my/model.py forward", "STEPPING"),
        ("torch/_dynamo/convert_frame.py _compile < my/model.py forward", "COMPILING"),
        ("deepspeed/runtime/engine.py DeepSpeedEngine.save_checkpoint", "SAVING"),
        ("megatron/core/dist_checkpointing/serialization.py save", "SAVING"),
        ("torchtitan/components/checkpoint.py save", "SAVING"),
        ("safetensors/torch.py save_file", "SAVING"),
        ("datasets/arrow_dataset.py map", "PREPROCESSING"),
        ("huggingface_hub/hf_api.py upload_folder", "UPLOADING"),
        ("my/checks.py validate < my/model.py forward", "STEPPING"),
        ("my/io.py save_checkpoint < lightning/pytorch/loops/fit_loop.py on_run_end", "SAVING"),
        ("my/model.py forward < lightning/pytorch/loops/fit_loop.py on_run_end", "ENDING_EPOCH"),
        ("torch/_dynamo/convert_frame.py <module>", None),
        ("my/datasets.py map < my/tools.py save", None),
    ],
)
def test_what_a_stack_shows(calls, activity):
    frames = [LIB + call.replace(" ", ":1 in ") for call in calls.split(" < ")]
    assert activity_of(frames) is (activity and Activity[activity])


def test_the_first_batch_is_a_loader_s_start():
    assert activity_of(["rankwatch:0 in first_batch", *BATCH]) is Activity.STARTING_LOADER


@pytest.mark.parametrize("row", pauses.PAUSES)
def test_simulated_pauses_raise_no_alert(row):
    run = pauses.pause_run(row, seed="test")
    assert {incident.kind for incident in judge(run).status.incidents} == {"pause"}


@pytest.mark.parametrize("row", pauses.HANGS)
def test_simulated_hangs_are_still_named(row):
    run = pauses.hang_run(row, seed="test")
    marks = grade(run, judge(run))
    assert (marks.found, marks.innocent, marks.extra) == (True, set(), 0)
