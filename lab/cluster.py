"""Workers and tailers as real processes, on a real Kafka and Redis."""

import asyncio
import itertools
import re
import subprocess
import sys

import orjson
from kafka.partitioner import murmur2

from lab.processes import ChildProcess, wait_until
from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.queries import Queries

RANKWATCH = (sys.executable, "-m", "rankwatch")
_ASSIGNMENT = re.compile(r"events partitions (\[.*\]) and windows partitions (\[.*\])")


class Cluster:
    """Starts commands with the same `settings`. Leaving it ends them and prints their logs."""

    def __init__(self, folder, **settings):
        self.settings = Settings(**settings)
        self.workers = []
        self._folder = folder
        self._env = {f"RANKWATCH_{key.upper()}": value for key, value in settings.items()}
        self._processes = []
        self._numbers = itertools.count()
        self.cwd = folder / "cwd"
        self.cwd.mkdir(parents=True)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process in self._processes:
            process.reap()
            if failure:
                print(f"$ {' '.join(process.args)}\n{process.err[-8000:]}")

    def start(self, *arguments, env=None, program=RANKWATCH):
        stem = self._folder / f"{next(self._numbers)}-{arguments[0]}"
        process = ChildProcess([*program, *arguments], stem, self._env | (env or {}), self.cwd)
        self._processes.append(process)
        return process

    def start_workers(self, count):
        """Returns once the living workers have shared out the partitions."""
        self.workers += [self.start("worker") for _ in range(count)]
        self.await_balance()

    def await_balance(self):
        wait_until(self._balanced, 180, "the workers to share the partitions")

    def start_tails(self, folders, env=None):
        state = self._folder / "state"
        return [self.start("tail", p, "--state-dir", state / p.name, env=env) for p in folders]

    def output(self, *arguments):
        """Runs a command that prints JSON to its end."""
        process = self.start(*arguments, "--json")
        if process.wait(120):
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return orjson.loads(process.out)

    def job(self):
        """The most urgent job in Redis, or None. Cheap enough to poll, unlike `status`."""
        return next(iter(self.query(Queries.jobs).items), None)

    def query(self, method, *arguments):
        """Calls a method of Queries."""

        async def read():
            async with connect(self.settings) as client:
                return await method(Queries(client, self.settings), *arguments)

        return asyncio.run(read())

    def judge_of(self, job):
        """The worker that has the job's windows partition."""
        partition = (murmur2(job.encode()) & 0x7FFFFFFF) % self.settings.partitions
        return wait_until(
            lambda: next((w for w in self.workers if partition in self.partitions_of(w)[1]), None),
            180,
            "a worker to take the job",
        )

    @staticmethod
    def partitions_of(worker):
        """Its events partitions and its windows partitions."""
        found = _ASSIGNMENT.findall(worker.err)
        return tuple(orjson.loads(text) for text in found[-1]) if found else ([], [])

    def _balanced(self):
        shares = [self.partitions_of(w)[0] for w in self.workers if w.poll() is None]
        assert shares, "every worker has exited"
        held = sorted(partition for share in shares for partition in share)
        return all(shares) and held == list(range(self.settings.partitions))
