"""Chooses the one watcher that judges, among those of a job that share a folder.

The judge of term N created the empty file `.judge-KEY-N`, and touches it every second. This needs
no file locks, which some shared file systems grant once on each host, and compares no two clocks.
"""

import contextlib
import os
import time
from pathlib import Path

from rankwatch.cli.supervise.traces import Launch, Run, digest

DEAD_AFTER_S = 15.0


class Election:
    def __init__(self, run: Run, launch: Launch) -> None:
        self.is_over = False
        """A judge has seen the job to its end, and nobody is to follow it."""
        self._run = run
        self._key = digest(launch)
        self._term = 0
        self._touched: float | None = None
        self._touched_seen = 0.0

    def stand(self) -> bool:
        """Becomes the judge, unless one lives. Call it about once a second."""
        while self._file(self._term + 1).exists():
            self._term += 1
        try:
            # Opening the file makes NFS ask its server.
            with self._file(self._term).open("rb") as file:
                touched = os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            self.is_over = self._touched is not None
            return not self.is_over and self._take(self._term)
        if touched != self._touched:
            self._touched, self._touched_seen = touched, time.monotonic()
        left = touched < self._run.started - DEAD_AFTER_S
        dead = time.monotonic() - self._touched_seen > DEAD_AFTER_S
        return (left or dead) and self._take(self._term + 1)

    def renew(self) -> bool:
        """False if another watcher took this one for dead, and judges now."""
        if self._file(self._term + 1).exists():
            return False
        try:
            os.utime(self._file(self._term))
        except FileNotFoundError:
            return False
        return True

    def hand_over(self) -> None:
        """Lets another watcher take over at once."""
        with contextlib.suppress(OSError):
            os.utime(self._file(self._term), (0, 0))

    def close(self) -> None:
        """Tells the other watchers that there is nothing more to judge."""
        for term in range(self._term + 1):
            with contextlib.suppress(OSError):
                self._file(term).unlink()

    def _take(self, term: int) -> bool:
        try:
            self._file(term).touch(exist_ok=False)
        except FileExistsError:
            self._touched = self._touched or 0.0
            return False
        self._term = term
        return True

    def _file(self, term: int) -> Path:
        return self._run.folder / f".judge-{self._key}-{term}"
