"""Sources that know less than the native trace, alone and beside it."""

from rankwatch.batches import Batch, Chunk
from rankwatch.events import Begin, End, Gauge, Group, Meta, Note, Timeout
from rankwatch.units import SECOND
from tests.support.timeline import Timeline, running


class Feed:
    """One process of another source, published into a timeline's job."""

    def __init__(self, job, source, host, rank=None, gaps=()):
        self.job, self.sent = job, 0
        self.meta = Meta(job.now, 1, rank, proc=host, host=host, source=source, gaps=gaps)
        self.last = job.now

    def send(self, *events):
        self.last = events[-1].ts if events else self.last
        chunk = Chunk(self.meta, "file", self.sent, list(events), idle_ns=self.job.now - self.last)
        self.sent += len(events)
        self.job.joiner.apply(Batch("job", self.meta.host, [chunk]), self.job.now)


def follow(job, feeds, seconds):
    for _ in range(seconds):
        for feed in feeds:
            feed.send()
        job.wait(1)


def without_traces(**rules):
    job = Timeline(**rules)
    job.ranks.clear()
    return job


def scrape(job, feed, seconds, value):
    for _ in range(seconds):
        feed.send(*([] if value is None else [Gauge(job.now, "tensor_active", "0", value)]))
        job.wait(1)


def timeouts(job, ranks, waited_ns):
    feeds = [Feed(job, "torch-log", f"host-{r // 2}", r, ("history",)) for r in ranks]
    for feed in feeds:
        call = Begin(job.now, 0, "coll", "all_reduce", group="world", seq=12)
        feed.send(Group(job.now, "world", []), call, Timeout(job.now, waited_ns))
    return feeds


def test_idle_tensor_cores_are_a_hang_only_after_they_were_active():
    job = without_traces(gpu_idle_s=20)
    feed = Feed(job, "gpu-metrics", "gpu-host")
    scrape(job, feed, 30, 0.0)
    scrape(job, feed, 2, 0.6)
    scrape(job, feed, 15, 0.0)
    assert job.verdicts == []
    scrape(job, feed, 10, 0.0)
    scrape(job, feed, 130, None)
    assert job.verdicts == [("hang", "gpu_idle", [], None)]
    scrape(job, feed, 2, 0.6)
    assert job.verdicts == [("hang", "gpu_idle", [], "recovered")]


def test_beside_a_trace_idle_tensor_cores_are_only_evidence():
    job = running(gpu_idle_s=5)
    feed = Feed(job, "gpu-metrics", "host-0")
    scrape(job, feed, 1, 0.6)
    job.stall(0)
    job.begin("phase", "checkpoint", [0])
    scrape(job, feed, 20, 0.0)
    assert job.verdicts == []
    job.end([0])
    scrape(job, feed, 6, 0.0)
    assert job.verdicts == [("hang", "never_entered", [0], None)]
    assert any("Tensor cores have been idle" in line for line in job.status.incidents[0].evidence)


def test_a_timeout_names_the_silent_rank_once_the_others_have_had_time_to_speak():
    job = without_traces()
    feeds = timeouts(job, [0, 3], 600 * SECOND)
    follow(job, feeds, 4)
    feeds += timeouts(job, [1], 600 * SECOND)
    follow(job, feeds, 10)
    assert (job.verdicts, job.announced) == ([("hang", "never_entered", [2], None)], ["open"])


def test_timeouts_after_a_hang_add_no_incident_and_no_spans():
    job = running()
    job.stall(2)
    job.wait(7)
    spans = job.status.spans
    follow(job, timeouts(job, [0, 1, 3], 600 * SECOND), 12)
    assert (job.verdicts, job.announced) == ([("hang", "never_entered", [2], None)], ["open"])
    assert job.status.spans == spans
    sources = {source.name: source for source in job.status.sources}
    assert (sources["native"].cannot, sources["torch-log"].ranks) == ([], 3)
    assert "straggler" in sources["torch-log"].cannot


def test_an_old_timeout_does_not_accuse_a_job_that_moves():
    job = running()
    timeouts(job, [0, 1, 3], 600 * SECOND)
    job.steps(15)
    assert job.verdicts == []


def test_a_stuck_send_turns_a_hang_of_all_into_one_of_the_network():
    job = running()
    feeds = [Feed(job, "ofi", f"host-{host}", gaps=("records",)) for host in (0, 1)]
    job.stall()
    feeds[0].send(Begin(job.now, 0, "net", "recv dev 0"))
    done = (Begin(job.now, 0, "net", "send dev 1"), End(job.now + 500, 0))
    feeds[1].send(*done, Begin(job.now + 600, 1, "net", "send dev 1"))
    follow(job, feeds, 7)
    (incident,) = job.status.incidents
    assert (incident.cause, incident.culprits, len(incident.hosts)) == ("network", [], 1)
    assert [(link.name, link.total_ns) for link in job.status.transfers] == [("send dev 1", 500)]


def test_the_culprits_own_stack_is_shown():
    job = running()
    job.stall(1)
    job.wait(3)
    job.ranks[1].write(Note(job.now, "stack", "train.py:42 in load"))
    job.wait(34)
    assert "Rank 1 is at train.py:42 in load." in job.status.incidents[0].evidence


def test_steps_alone_name_the_rank_that_is_behind():
    job = without_traces()
    feeds = [Feed(job, "dlrover", "host", rank, ("calls",)) for rank in range(4)]
    for step in range(9):
        for feed in feeds[: 4 if step < 8 else 3]:
            feed.send(Begin(job.now, step, "step", "step", step=step))
        job.wait(1)
        for feed in feeds if step < 8 else ():
            feed.send(End(job.now, step))
    follow(job, feeds, 7)
    assert job.verdicts == [("hang", "never_entered", [3], None)]


def test_an_old_timeout_does_not_accuse_a_job_that_finished():
    job = running()
    job.exit()
    follow(job, timeouts(job, [0, 1, 3], 600 * SECOND), 12)
    assert (job.status.state, job.verdicts) == ("finished", [])
