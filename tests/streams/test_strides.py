"""A replay that takes many seconds at once must give the very reports of one that does not."""

import random
from dataclasses import replace

import orjson
import pytest

from lab import sparse_job
from lab.sim import FAULTS, UnfitError, draw_spec, simulate
from rankwatch.producers.replay.replay import Replay
from rankwatch.rules import Rules
from rankwatch.streams.offline import Offline
from rankwatch.units import SECOND
from tests.support.records import EPOCH

RULES = [Rules(), Rules(), Rules(stall_min_s=1, straggler_steps=3, slowdown_steps=5)]


def played(folder, rules, in_strides):
    """The changes with their times, the reports, and the number of strides."""
    offline, changes, strides = Offline(lambda job: rules), [], 0
    for now_ns, batches in Replay([folder]).slices(offline if in_strides else None):
        strides += not batches
        changes += [(now_ns, change) for change in offline.feed(now_ns, batches)]
    return changes, offline.finish(), strides


def judged_alike(folder, rules):
    *expected, _ = played(folder, rules, in_strides=False)
    changes, reports, strides = played(folder, rules, in_strides=True)
    assert [changes, reports] == expected
    return reports[0].status.incidents, strides


def brisk_run(fault, rng):
    """Of a job whose steps are short enough for strides, and long enough to fill some."""
    for _ in range(1000):
        spec = replace(draw_spec(rng, rng.choice((8,) * 9 + (32,))), step_s=rng.uniform(0.5, 1.5))
        try:
            return simulate(spec, fault, rng.getrandbits(32))
        except UnfitError:
            continue
    raise UnfitError(fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_every_fault_is_judged_alike(fault, tmp_path):
    rng = random.Random(f"strides {fault}")
    brisk_run(fault, rng).write(tmp_path)
    judged_alike(tmp_path, rng.choice(RULES))


@pytest.mark.parametrize(
    ("seed", "fault"), [(0, "slowdown_communication"), (2, "heavy_stage"), (3, "straggler")]
)
def test_marks_that_are_lost_or_do_not_line_up_are_judged_alike(seed, fault, tmp_path):
    rng = random.Random(f"{seed}{fault}")
    brisk_run(fault, rng).write(tmp_path)
    judged_alike(tmp_path, rng.choice(RULES))


def test_a_steady_job_goes_in_strides_before_and_after_it_gets_a_straggler(tmp_path):
    sparse_job.write_job(tmp_path, 16, 240, EPOCH, slow_rank=5)
    (incident,), strides = judged_alike(tmp_path, Rules())
    assert (incident.kind, incident.culprits) == ("straggler", [5])
    assert strides >= 7


def rewrite(folder, change):
    """`change(rank, seconds since the start, record)` edits each record in place."""
    for path in folder.iterdir():
        records = [*map(orjson.loads, path.read_bytes().splitlines())]
        for record in records:
            change(records[0]["rank"], (record["ts"] - EPOCH) / SECOND, record)
        path.write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in records))


def wrong_dtype(rank, _, record):
    if rank == 2 and record.get("seq") == 290:
        record["dtype"] = "float16"


def passing_straggler(rank, seconds, record):
    record["ts"] += int(0.4 * SECOND * min(max(seconds - 40, 0), 10))
    if rank != 2 and record.get("cat") == "coll" and 40 < seconds < 50:
        record["ts"] -= SECOND // 11


def stepped_clock(rank, seconds, record):
    wrong_dtype(rank, seconds, record)
    if rank == 1 and seconds > 20:
        record["ts"] -= 4 * SECOND


def absurd_durations(rank, seconds, record):
    wrong_dtype(rank, seconds, record)
    if rank == 1 and record["ev"] == "E" and seconds > 20:
        record["dur_ns"] = 2**62


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (wrong_dtype, "mismatch"),
        (passing_straggler, "straggler"),
        (stepped_clock, "mismatch"),
        (absurd_durations, "mismatch"),
    ],
)
def test_what_passes_while_all_ranks_move_is_seen_at_its_time(change, kind, tmp_path):
    sparse_job.write_job(tmp_path, 8, 150, EPOCH)
    rewrite(tmp_path, change)
    incidents, strides = judged_alike(tmp_path, Rules(straggler_steps=3))
    assert kind in [incident.kind for incident in incidents]
    assert strides
