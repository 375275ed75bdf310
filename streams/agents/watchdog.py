"""Ends a worker that has stopped consuming, so that its supervisor starts a new one."""

import logging
import os
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

_CHECKS = 20
_LOOP_BLOCKED = "its event loop is blocked"


def _exit(reason: str) -> None:
    log.error("the worker has stopped consuming (%s), and exits to be restarted", reason)
    os._exit(1)


class Watchdog:
    """A thread, so that it outlives a blocked event loop.

    It counts its own checks and reads no clock: time spent frozen, as under SIGSTOP, is forgiven.
    """

    def __init__(self, patience_s: float, give_up: Callable[[str], None] = _exit) -> None:
        self._interval_s = patience_s / _CHECKS
        self._give_up = give_up
        self._misses = 0
        self._reason = _LOOP_BLOCKED
        self._stopped = threading.Event()

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    @property
    def overdue(self) -> str | None:
        """The fault, once it has used up half of the patience."""
        return self._reason if self._misses > _CHECKS // 2 else None

    def report(self, fault: str | None) -> None:
        """Say what is wrong, or None. Only a None within every `patience_s` keeps us alive."""
        self._reason = fault or _LOOP_BLOCKED
        if fault is None:
            self._misses = 0

    def _watch(self) -> None:
        while not self._stopped.wait(self._interval_s):
            self._misses += 1
            if self._misses > _CHECKS:
                self._give_up(self._reason)
                return
