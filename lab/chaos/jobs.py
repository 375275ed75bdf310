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
    """One rank on each host. Between two writes both are inside an all_reduce.

    So wherever a fault cuts the stream, what has arrived looks like the start of a hang.
    """

    culprit = len(HOSTS) - 1

    def __init__(self, name, root, step_s=0.2, past_steps=_WARM_UP_STEPS):
        self.name = name
        self.paths = [root / host / f"{name}.jsonl" for host in HOSTS]
        self.has_hung = False
        self.finished = False
        self._stuck = False
        self._step_ns = to_ns(step_s)
        self._step = 0
        self._lock = threading.Lock()
        self._lines = [[] for _ in HOSTS]
        self._ts = self._beat_ns = time.time_ns() - past_steps * self._step_ns
        for rank, host in enumerate(HOSTS):
            identity = {"job": name, "proc": f"{name}/{rank}", "host": host, "world": len(HOSTS)}
            self._record(rank, "meta", v=1, rank=rank, **identity)
            self._record(rank, "group", group="world", ranks=list(range(len(HOSTS))))
        self._begin_step()
        self.advance()

    def advance(self):
        """Writes what is due. Steps keep their schedule, so a late writer is no slow job."""
        with self._lock:
            if self.finished:
                return
            now_ns = time.time_ns()
            while not self._stuck and self._ts + self._step_ns <= now_ns:
                self._end_step(self._ts + self._step_ns)
                self._begin_step()
            if now_ns - self._beat_ns >= _HEARTBEAT_NS:
                self._beat_ns = now_ns
                for rank in range(len(HOSTS)):
                    self._record(rank, "hb", ts=now_ns if self._stuck else self._ts)
            self._write()

    def hang(self):
        """The culprit stays in its data loader, and the other rank waits for it."""
        with self._lock:
            self._stuck = self.has_hung = True
            self._end_step(time.time_ns())
            self._begin_step()
            self._write()

    def finish(self):
        """Ends any hang, and exits in good order."""
        with self._lock:
            if self.finished:
                return
            self.finished = True
            self._ts = time.time_ns() if self._stuck else self._ts + self._step_ns
            if self._stuck:
                self._enter_call(self.culprit)
            self._end_step(self._ts)
            for rank in range(len(HOSTS)):
                self._record(rank, "exit", code=0)
            self._write()

    def scribble(self, lines):
        """Adds lines to each rank's trace."""
        with self._lock:
            for pending in self._lines:
                pending += lines
            self._write()

    def _begin_step(self):
        for rank in range(len(HOSTS)):
            self._record(rank, "B", id=3 * self._step, cat="step", name="step", step=self._step)
            self._record(rank, "B", id=3 * self._step + 1, cat="phase", name="data")
            if not (self._stuck and rank == self.culprit):
                self._enter_call(rank)

    def _enter_call(self, rank):
        call = {"cat": "coll", "name": "all_reduce", "group": "world", "seq": self._step}
        self._record(rank, "E", id=3 * self._step + 1)
        self._record(rank, "B", id=3 * self._step + 2, **call)

    def _end_step(self, ts):
        self._ts = ts
        for rank, span in itertools.product(range(len(HOSTS)), (2, 0)):
            self._record(rank, "E", id=3 * self._step + span)
        self._step += 1

    def _record(self, rank, kind, /, **fields):
        self._lines[rank].append(orjson.dumps({"ev": kind, "ts": self._ts, **fields}))

    def _write(self):
        for path, lines in zip(self.paths, self._lines, strict=True):
            if lines:
                with path.open("ab") as file:
                    file.write(b"\n".join([*lines, b""]))
                lines.clear()


class Jobs:
    """Keeps its jobs running, on a thread, while it is entered."""

    def __init__(self, root):
        self.folders = [root / host for host in HOSTS]
        self.all = []
        self._root = root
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
        job = Job(f"{role}{next(self._numbers):04}", self._root, **options)
        self.all.append(job)
        return job

    def _run(self):
        while not self._stopped.wait(_TICK_S):
            for job in list(self.all):
                job.advance()
