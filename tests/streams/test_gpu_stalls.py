"""Stalls of ranks that enqueue their calls on a GPU."""

import pytest

from rankwatch.batches import Origin
from rankwatch.events import Heartbeat, Meta, Note
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.windows import Window
from tests.support.timeline import Timeline


def on_gpus(steps=8):
    job = Timeline()
    for number, process in job.ranks.items():
        meta = process.meta
        meta.enqueues, meta.device = True, 0
        meta.gpu_uuid = f"GPU-{number}"
    job.steps(steps)
    return job


def wait_with_stuck_devices(job, ranks, seconds):
    """Those ranks have enqueued their last call, and their devices have not reached it."""
    job.freeze(*ranks)
    for _ in range(2 * seconds):
        for process in job.each(ranks):
            process.write(Heartbeat(job.now + 1, process.ids - 1, process.ids - 2))
        job.wait(0.5)


@pytest.mark.parametrize(("notes", "device"), [([], "GPU-2"), (["GPU-other"], "GPU-other")])
def test_an_incident_names_the_gpu(notes, device):
    job = on_gpus()
    for text in notes:
        job.ranks[2].write(Note(job.now, "gpu", text))
    job.stall(2)
    job.wait(7)
    (incident,) = job.status.incidents
    assert incident.devices == [device]


@pytest.mark.parametrize(("producers", "node"), [(None, "slurm-1"), ("node-1", "node-1")])
def test_slurms_name_for_a_node_counts_where_its_producer_has_none(producers, node):
    window = Window(Meta(0, 1, host="host-1", node="slurm-1"), 0, 0, 0)
    assert Rank(window, "host-1", Origin(producers), 0, 0).node == node


def test_ranks_that_all_fall_silent_in_a_call_wait_for_the_one_outside():
    job = on_gpus()
    job.stall(2)
    job.freeze(0, 1, 3)
    job.wait(8)
    assert job.verdicts == [("hang", "never_entered", [2], None)]


def test_a_rank_that_falls_silent_in_a_call_that_all_have_entered_is_still_named():
    job = on_gpus()
    job.stall()
    job.freeze(1)
    job.wait(8)
    assert job.verdicts == [("hang", "unresponsive", [1], None)]


def test_a_stuck_device_is_not_blamed_beside_a_stuck_host():
    job = on_gpus()
    job.stall(2)
    wait_with_stuck_devices(job, [3], 8)
    assert job.verdicts == [("hang", "never_entered", [2], None)]


@pytest.mark.parametrize(
    ("libraries", "cause", "culprits"), [([], "never_entered", [3]), (["DeepEP"], "opaque", [])]
)
def test_a_stuck_device_is_blamed_only_without_untraced_libraries(libraries, cause, culprits):
    job = on_gpus()
    for text in libraries:
        job.ranks[3].write(Note(job.now, "communicators", text))
    job.stall()
    wait_with_stuck_devices(job, [3], 8)
    assert job.verdicts == [("hang", cause, culprits, None)]


def test_graph_replays_end_start_up_in_a_job_without_steps():
    job = on_gpus(steps=0)
    for _ in range(20):
        job.begin("opaque", "cuda_graph")
        job.wait(0.5)
        job.end()
    job.begin("opaque", "cuda_graph", [0, 1, 3])
    job.wait(8)
    assert job.verdicts == [("hang", "never_entered", [2], None)]
