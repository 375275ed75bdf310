"""The pipeline that is broken, and the account of what it got right."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

from lab.chaos.jobs import HOSTS, Job, Jobs
from lab.cluster import Cluster
from lab.processes import wait_until
from lab.slack import FakeSlack
from rankwatch.sinks.redis.queries import Queries
from scripts.localservices import Kafka, Redis
from scripts.localservices.server import HOST, free_port

PATIENCE_S = 150
SETTINGS = {
    "partitions": 4,
    "snapshot_s": 2,
    "stall_min_s": 4,
    "silence_s": 6,
    # These two set the threshold of a job whose pace was lost with Redis.
    "stall_max_s": 8,
    "startup_budget_s": 16,
    # Hangs stay open through all later faults, and must cause no second message.
    "critical_after_s": 7200,
}
# A killed broker cannot register again until its former session has lapsed.
_QUICK_RETURN = {"broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500"}
_POLL_S = 0.25


@dataclass
class Audit:
    """What went wrong. All is well if it equals `Audit()`."""

    spans_lost: int = 0
    spans_repeated: int = 0
    false_alarms: list[str] = field(default_factory=list)
    hangs_missed: list[str] = field(default_factory=list)
    hangs_repeated: list[str] = field(default_factory=list)
    unplanned_exits: list[str] = field(default_factory=list)


class Trial:
    """Some faults at once. One job streams through them, and one hangs when all have struck."""

    def __init__(self, jobs):
        self.healthy, self.doomed = jobs.start("healthy"), jobs.start("doomed")
        self.jobs = [self.healthy, self.doomed]
        self.unstruck = 1
        self._lock = threading.Lock()

    def struck(self):
        """Each fault calls this once, while its part is broken."""
        with self._lock:
            self.unstruck -= 1
            if not self.unstruck:
                self.doomed.hang()


class Rig:
    """Its own Kafka, Redis and Slack, two workers, and a tailer for each of two hosts.

    Entering it starts the tailers and workers while all three services are absent. `start_services`
    comes next. The job `steady` streams through every trial.
    """

    def __init__(self, folder):
        self._folder = folder
        self._expected_spans = {}
        self._unplanned_exits = []
        self._alarms = {}
        self.no_signal_warnings = set()

    def __enter__(self):
        with ExitStack() as stack:
            self.kafka, self.redis = Kafka(properties=_QUICK_RETURN), Redis()
            stack.callback(self.kafka.close)
            stack.callback(self.redis.close)
            self.slack = stack.enter_context(FakeSlack())
            self.slack.outage = True
            self.jobs = stack.enter_context(Jobs(self._folder / "traces"))
            services = {"kafka": self.kafka.address, "redis": self.redis.url}
            self.cluster = stack.enter_context(
                Cluster(self._folder, **services, **self.slack.bot_settings, **SETTINGS)
            )
            self.steady = self.jobs.start("steady")
            self._next_trial = Trial(self.jobs)
            self.tailers = self.cluster.start_tails(self.jobs.folders)
            self.add_worker()
            self.add_worker()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        return self._stack.__exit__(*failure)

    def start_services(self):
        for worker in self.cluster.workers:
            wait_until(lambda w=worker: "waiting" in w.err, PATIENCE_S, "a worker to miss Redis")
        self.redis.start()
        self.kafka.start()
        self.cluster.await_balance()
        self.slack.outage = False

    def add_worker(self):
        """With probes, as in the chart, so that it waits for a missing service."""
        worker = self.cluster.start(
            "worker", env={"RANKWATCH_HEALTH_LISTEN": f"{HOST}:{free_port()}"}
        )
        self.cluster.workers.append(worker)
        return worker

    def remove_worker(self, worker, kill=False):
        self.cluster.workers.remove(worker)
        if kill:
            worker.reap()
        else:
            assert worker.stop() == 0, worker.err

    def restart_tailer(self, index):
        (self.tailers[index],) = self.cluster.start_tails([self.jobs.folders[index]])

    def run(self, *faults, delays_s=None):
        """Lets the faults overlap. Returns the trial once the pipeline has caught up with it."""
        trial, self._next_trial = self._next_trial, Trial(self.jobs)
        trial.unstruck = len(faults)
        self._settle(lambda: all(map(self.status, trial.jobs)))

        def strike(fault, delay_s):
            time.sleep(delay_s)
            fault(self, trial)

        with ThreadPoolExecutor(len(faults)) as pool:
            list(pool.map(strike, faults, delays_s or [0] * len(faults)))
        for job in trial.jobs:
            if job is not trial.doomed:
                job.finish()
        self._count_spans(trial.jobs)
        self._settle(lambda: self.announcements(trial.doomed))
        self._settle(lambda: all(map(self._is_whole, trial.jobs)) and self._hangs(trial.doomed))
        return trial

    def finish(self, jobs):
        """Lets the jobs run to their end, and waits for the pipeline to see it."""
        for job in jobs:
            job.finish()
        self._count_spans(jobs)
        self._settle(lambda: all(map(self._is_whole, jobs)))

    def status(self, job):
        return self.cluster.query(Queries.job, job.name)

    def counter(self, name):
        """A health counter, summed over the workers that run now."""
        pids = tuple(f":{worker.pid}" for worker in self.cluster.workers)
        alive = self.cluster.query(Queries.workers).alive
        return sum(health.counters[name] for health in alive if health.worker.endswith(pids))

    def announcements(self, job):
        """The posts that have named the job's culprit, be it in a storm's digest."""
        title = f"Hang in {job.name}: rank {Job.culprit} on {HOSTS[Job.culprit]}"
        posts = [message for message in self.slack.messages if message.thread_ts is None]
        return [post for post in posts if title in str([*post.earlier, post.payload])]

    def audit(self):
        """Covers every job so far. Spans are compared for those that have hung or finished."""
        self._supervise()
        audit = Audit(unplanned_exits=list(self._unplanned_exits))
        for job in self.jobs.all:
            status = self.status(job)
            if job.name in self._expected_spans:
                surplus = (status.spans if status else 0) - self._expected_spans[job.name]
                audit.spans_lost += max(-surplus, 0)
                audit.spans_repeated += max(surplus, 0)
            for incident in status.incidents if status else []:
                if _is_false(incident, job):
                    self._alarms[incident.id] = f"{job.name}: {incident.summary}"
                elif incident.kind == "no_signal" and incident.severity != "info":
                    self.no_signal_warnings.add(incident.id)
            if job.has_hung:
                counts = len(self.announcements(job)), len(self._hangs(job))
                audit.hangs_missed += [job.name] * (min(counts) < 1)
                audit.hangs_repeated += [job.name] * (max(counts) > 1)
        audit.false_alarms = list(self._alarms.values())
        return audit

    @property
    def spans_compared(self):
        return sum(self._expected_spans.values())

    def _hangs(self, job):
        status = self.status(job)
        return [i for i in status.incidents if i.kind == "hang"] if status else []

    def _count_spans(self, jobs):
        paths = [path for job in jobs for path in job.paths]
        for job in self.cluster.output("analyze", *paths)["jobs"]:
            self._expected_spans[job["job"]] = job["spans"]

    def _is_whole(self, job):
        status = self.status(job)
        if status is None:
            return False
        ended = status.state == "finished" or not job.finished
        return ended and (status.spans >= self._expected_spans[job.name] or status.lost_records)

    def _settle(self, condition):
        """Gives up quietly, since the audit says what is missing."""
        deadline = time.monotonic() + PATIENCE_S
        while not condition() and time.monotonic() < deadline:
            self._supervise()
            time.sleep(_POLL_S)

    def _supervise(self):
        """Restarts what has exited by itself, as Kubernetes would, and holds it against it."""
        for process in [*self.cluster.workers, *self.tailers]:
            if process.poll() is None:
                continue
            self._unplanned_exits.append(f"{process.stderr_path.stem}: {process.err[-300:]}")
            if process in self.tailers:
                self.restart_tailer(self.tailers.index(process))
            else:
                self.remove_worker(process, kill=True)
                self.add_worker()


def _is_false(incident, job):
    """`no_signal` is the right thing to say of a job that cannot be seen."""
    if incident.kind == "no_signal":
        return False
    return not (job.has_hung and (incident.kind, incident.culprits) == ("hang", [Job.culprit]))
