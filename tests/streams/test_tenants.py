"""What a job costs follows from what it has shown, and not from what it claims."""

import random

from rankwatch.batches import Batch, Chunk
from rankwatch.events import Begin, Group, Heartbeat, Meta
from rankwatch.limits import MAX_JOB_GROUP_ITEMS, MAX_WORLD
from rankwatch.streams.join.joiner import Joiner
from rankwatch.units import SECOND
from tests.support.timeline import Timeline


def test_a_million_ranks_that_never_started_are_counted_and_not_listed():
    job = Timeline(1, startup_budget_s=10)
    job.ranks[0].meta.world = MAX_WORLD
    job.begin("phase", "init")
    job.wait(12)
    assert job.verdicts == [("hang", "never_started", [], None)]
    assert job.status.summary.startswith("1,048,575 ranks never started")


def test_scattered_groups_fill_no_more_than_a_job_s_share():
    joiner, dice = Joiner(), random.Random(0)
    for n in range(4):
        members = sorted(dice.sample(range(MAX_WORLD), MAX_JOB_GROUP_ITEMS // 3))
        events = [Group(0, "scattered", members), Group(0, "world", [(0, MAX_WORLD, 1)])]
        chunk = Chunk(Meta(0, 1, 0, proc=str(n)), "file", 0, events)
        joiner.apply(Batch("job", f"host-{n}", [chunk]), 0)
    messages = joiner.flush(0, force=True)
    assert [(len(m.groups), m.windows[0].dropped) for m in messages] == [(2, 0)] * 3 + [(1, 1)]


def test_a_process_that_is_taken_up_in_mid_run_has_lost_no_begin_once_its_open_ones_are_known():
    joiner, meta = Joiner(), Meta(0, 1, 0, proc="p")
    beats = [Heartbeat(n * SECOND // 2, id=90) for n in range(1, 4)]
    joiner.apply(Batch("job", "host", [Chunk(meta, "file", 500, beats[:2])]), SECOND)
    assert joiner.flush(SECOND, force=True)[0].windows[0].unseen_begin
    standing = [Begin(0, 85, "step", "step")]
    joiner.apply(Batch("job", "host", [Chunk(meta, "file", 502, beats[2:], standing)]), 2 * SECOND)
    (window,) = joiner.flush(2 * SECOND, force=True)[0].windows
    assert (window.unseen_begin, window.in_step) == (False, True)
