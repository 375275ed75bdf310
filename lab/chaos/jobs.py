"""Small jobs that write native traces in real time, and hang or finish when told to."""

import itertools
import threading
import time

import orjson

from rankwatch.units import SECOND, to_ns

HOSTS = ("node-0", "node-1")
_WARM_UP_STEPS = 8
_TICK_S = 0.1
_HEARTBEAT_NS = SECOND // 2


class Job:
    """Ranks on two hosts. Between two writes all are inside an all_reduce.

    So wherever a fault cuts the stream, what has arrived looks like the start of a hang. With
    `run_ahead`, each rank has enqueued the calls of that many further steps, as on a GPU.
    """

    def __init__(
        self,
        name,
        root,
        skews_ns,
        step_s=0.2,
        past_steps=_WARM_UP_STEPS,
        ranks_per_host=1,
        run_ahead=0,
    ):
        self.name = name
        self.hosts = [host for host in HOSTS for _ in range(ranks_per_host)]
        self.ranks = range(len(self.hosts))
        self.culprit = self.ranks[-1]
        self.paths = [root / self.hosts[rank] / f"{name}-{rank}.jsonl" for rank in self.ranks]
        self.has_hung = False
        self.finished = False
        self._skews_ns = skews_ns
        self._run_ahead = run_ahead
        self._step_ns = to_ns(step_s)
        self._steps_begun = [0] * len(self.ranks)
        self._calls_ended = 0
        self._stuck_step = None
        self._lock = threading.Lock()
        self._lines = [[] for _ in self.ranks]
        self._ts = self._beat_ns = time.time_ns() - (past_steps + run_ahead) * self._step_ns
        for rank, host in enumerate(self.hosts):
            identity = {"job": name, "proc": f"{name}/{rank}", "host": host}
            identity |= {"world": len(self.ranks), "enqueues": bool(run_ahead)}
            self._record(rank, "meta", v=1, rank=rank, **identity)
            self._record(rank, "group", group="world", ranks=list(self.ranks))
        self._tick()
        self.advance()

    def advance(self):
        """Writes what is due. Steps keep their schedule, so a late writer is no slow job."""
        with self._lock:
            if self.finished:
                return
            now_ns = time.time_ns()
            while self._ts + self._step_ns <= now_ns:
                self._ts += self._step_ns
                self._tick()
            if now_ns - self._beat_ns >= _HEARTBEAT_NS:
                self._beat_ns = now_ns
                for rank in self.ranks:
                    self._record(rank, "hb", **self._reached(rank))
            self._write()

    def hang(self):
        """The culprit stays in its next step's data loader, and the other ranks wait for it."""
        with self._lock:
            self.has_hung = True
            self._stuck_step = self._steps_begun[self.culprit]
            self._ts += self._step_ns
            self._tick()
            self._write()

    def finish(self):
        """Ends any hang, and exits in good order."""
        with self._lock:
            if self.finished:
                return
            self.finished = True
            self._ts += self._step_ns
            if self.has_hung:
                self._stuck_step = None
                self._enter_call(self.culprit)
            steps = max(self._steps_begun)
            while self._steps_begun[self.culprit] < steps:
                self._begin_step(self.culprit)
            while self._calls_ended < steps:
                self._end_call()
            for rank in self.ranks:
                self._record(rank, "E", id=3 * (steps - 1))
                self._record(rank, "exit", code=0)
            self._write()

    def scribble(self, lines):
        """Adds lines to each rank's trace."""
        with self._lock:
            for pending in self._lines:
                pending += lines
            self._write()

    def _tick(self):
        """The devices finish one call, and each rank that is free to begins a step."""
        is_due = self._steps_begun[0] - self._calls_ended > self._run_ahead
        if is_due and self._calls_ended != self._stuck_step:
            self._end_call()
        for rank, begun in enumerate(self._steps_begun):
            if begun - self._calls_ended <= self._run_ahead and not self._is_stuck(rank):
                self._begin_step(rank)

    def _is_stuck(self, rank):
        return rank == self.culprit and self._steps_begun[rank] - 1 == self._stuck_step

    def _begin_step(self, rank):
        step = self._steps_begun[rank]
        self._steps_begun[rank] += 1
        if step:
            self._record(rank, "E", id=3 * (step - 1))
        self._record(rank, "B", id=3 * step, cat="step", name="step", step=step)
        self._record(rank, "B", id=3 * step + 1, cat="phase", name="data")
        if not self._is_stuck(rank):
            self._enter_call(rank)

    def _enter_call(self, rank):
        step = self._steps_begun[rank] - 1
        call = {"cat": "coll", "name": "all_reduce", "group": "world", "seq": step}
        self._record(rank, "E", id=3 * step + 1)
        self._record(rank, "B", id=3 * step + 2, **call)

    def _end_call(self):
        timing = {"dur_ns": self._step_ns // 4} if self._run_ahead else {}
        for rank in self.ranks:
            self._record(rank, "E", id=3 * self._calls_ended + 2, **timing)
        self._calls_ended += 1

    def _reached(self, rank):
        """The newest call that the rank's device has started."""
        entered = self._steps_begun[rank] - self._is_stuck(rank)
        call = min(self._calls_ended, entered - 1)
        return {"reached": 3 * call + 2} if self._run_ahead else {}

    def _record(self, rank, kind, /, **fields):
        ts = self._ts + self._skews_ns[self.hosts[rank]]
        self._lines[rank].append(orjson.dumps({"ev": kind, "ts": ts, **fields}))

    def _write(self):
        for path, lines in zip(self.paths, self._lines, strict=True):
            if lines:
                with path.open("ab") as file:
                    file.write(b"\n".join([*lines, b""]))
                lines.clear()


class Jobs:
    """Keeps its jobs running, on a thread, while it is entered."""

    def __init__(self, root, **shape):
        self.folders = [root / host for host in HOSTS]
        self.all = []
        self._root = root
        self._shape = shape
        self._skews_ns = dict.fromkeys(HOSTS, 0)
        self._numbers = itertools.count()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        for folder in self.folders:
            folder.mkdir(parents=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()

    def start(self, role, **options):
        """No job's name is part of another's, so a message can be searched for it."""
        name = f"{role}{next(self._numbers):04}"
        job = Job(name, self._root, self._skews_ns, **self._shape | options)
        self.all.append(job)
        return job

    def step_clock(self, host_index, seconds):
        self._skews_ns[HOSTS[host_index]] += to_ns(seconds)

    def _run(self):
        while not self._stopped.wait(_TICK_S):
            for job in list(self.all):
                job.advance()
