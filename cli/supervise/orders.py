"""Carries the judge's order to stop to every node, and counts a job's stops.

An order is the empty file `.stop-KEY-CODE`, which even a full disk tends to take. It holds only for
commands that were started before it, by the clock of the folder's file system.
"""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from rankwatch.cli.supervise.channel import Channel
from rankwatch.cli.supervise.traces import Launch, Run, digest
from rankwatch.producers.capture.runtime.identity import job_name

RESTART = 75
"""EX_TEMPFAIL."""
GIVE_UP = 76
_POLL_S = 0.25


class Orders:
    def __init__(self, run: Run, launches: Sequence[Launch], channel: Channel) -> None:
        """`launches` grows as the command's ranks are found."""
        self._run, self._launches, self._channel = run, launches, channel
        step = [run.env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
        self._step = [(job_name(run.env), *step)] if all(step) else []
        """What a node that has no rank yet shares with its peers."""

    def give(self, code: int, ranks_are_missing: bool) -> None:
        for key in [*self._launches, *(self._step if ranks_are_missing else ())]:
            self._file(key, code).touch()

    def follow(self) -> None:
        """Looks from now on, in a thread that a dead mount may hold."""

        def keep_looking() -> None:
            while not self._channel.stop_code:
                time.sleep(_POLL_S)
                self.look()

        threading.Thread(target=keep_looking, name="orders", daemon=True).start()

    def look(self) -> None:
        """Passes an order on to the supervisor, if there is one."""
        with contextlib.suppress(OSError):
            # Opening the folder makes NFS forget that a name was missing.
            os.close(os.open(self._run.folder, os.O_RDONLY))
        for key in list(self._launches) or self._step:
            for code in (GIVE_UP, RESTART):
                with contextlib.suppress(OSError), self._file(key, code).open("rb") as file:
                    if os.fstat(file.fileno()).st_mtime > self._run.started:
                        self._channel.stop(code)

    def _file(self, key: object, code: int) -> Path:
        return self._run.folder / f".stop-{digest(key)}-{code}"


class Restarts:
    """How often a job has been stopped for a restart since it last finished: a byte for each."""

    def __init__(self, run: Run) -> None:
        self.path = run.folder / f".restarts-{digest(job_name(run.env))}"

    def count(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def add(self) -> None:
        with self.path.open("ab") as file:
            file.write(b".")

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
