"""`attach` and `watch` against the RAS of the real libnccl."""

import threading
from contextlib import contextmanager

import orjson

from lab.nccl.job import Job
from lab.processes import wait_until

FAST = {"RANKWATCH_STALL_MIN_S": 3, "RANKWATCH_PAUSE_GRACE_S": 1, "RANKWATCH_RAS_S": 0.5}


@contextmanager
def running_ahead(job, counts):
    """All ranks go on launching, and no two ever have the same count."""
    stop = threading.Event()

    def run():
        while not stop.wait(0.4):
            counts[:] = [count + 1 for count in counts]
            job.launch(counts)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_attach_and_watch_name_a_late_and_a_killed_rank_and_not_run_ahead(spawn, tmp_path):
    job = Job(spawn, tmp_path, world=3)
    ras = "--ras", job.addresses[0]
    pids = [word for rank in job.ranks for word in ("--pid", rank.pid)]

    def attach(*options):
        process = spawn("attach", *options, "--wait", 3, "--json", env=FAST)
        assert process.wait(120) == 0
        [status] = orjson.loads(process.out)["jobs"]
        return status

    def faults():
        lines = map(orjson.loads, watch.out.split("\n")[:-1])
        return [incident for incident in lines if incident["severity"] != "info"]

    counts = [7, 1, 4]
    with running_ahead(job, counts):
        watch = spawn("watch", *ras, "--json", env=FAST)
        wait_until(lambda: "asking RAS" in watch.err, what="watch to start")
        status = attach(*ras, *pids)
        assert (status["state"], status["incidents"]) == ("running", [])
        assert not faults()

    # Without --ras, it takes the address from the first rank's own NCCL_RAS_ADDR.
    [hang] = attach(*pids)["incidents"]
    assert (hang["kind"], hang["cause"]) == ("hang", "never_entered")
    assert (hang["culprits"], hang["waiting"]) == ([1], [0, 2])
    assert f"process {job.ranks[1].pid}" in hang["summary"]
    assert f"AllReduce #{counts[1]} " in hang["summary"]
    assert "in wait_for_orders" in hang["summary"]
    [hang] = wait_until(faults, what="the hang")
    assert (hang["kind"], hang["cause"], hang["culprits"]) == ("hang", "never_entered", [1])

    job.launch([counts[0] + 1] * 3)
    wait_until(lambda: faults()[-1]["outcome"] == "recovered", what="the recovery")

    job.ranks[2].reap()
    [lost] = attach(*ras, *pids[:4])["incidents"]
    assert (lost["kind"], lost["cause"], lost["culprits"]) == ("hang", "unresponsive", [2])
    wait_until(lambda: faults()[-1]["culprits"] == [2], what="the killed rank")
    assert len({incident["id"] for incident in faults()}) == 2
