"""How the stages themselves are doing."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import time
from collections.abc import Callable

import msgspec

from rankwatch.errors import ServiceError
from rankwatch.ports import Flow, StateStore

log = logging.getLogger(__name__)

_REPEAT_AFTER_S = 30
_REPORT_S = 5
_FIRST_REPORT_S = 1
_LOOK_S = 0.5


class Health(msgspec.Struct):
    """Counts since the process started, and the state of its services."""

    messages: int = 0
    replayed: int = 0
    """Messages skipped because a snapshot already held them."""
    set_aside: int = 0
    """Messages that were damaged, wrongly signed, from a newer release, or made a stage raise."""
    unsigned: int = 0
    """Messages that only `allow_unsigned` has let in."""
    put_off: int = 0
    """Messages of a flooding tenant that were left for the slow lane."""
    missed: int = 0
    """Messages that left Kafka, or whose state left Redis, before they were in a snapshot."""
    stage_errors: int = 0
    snapshots: int = 0
    bad_snapshots: int = 0
    fenced: int = 0
    windows_dropped: int = 0
    changes_dropped: int = 0
    judge_errors: int = 0
    kafka_errors: int = 0
    redis_errors: int = 0
    kafka_heard: bool = False


class Monitor:
    """Counts each kind of trouble, and logs it at most twice a minute."""

    def __init__(self) -> None:
        self.health = Health()
        self._logged_at: dict[str, float] = {}
        self._fatal: asyncio.Queue[Exception] = asyncio.Queue()

    def give_up(self, error: Exception) -> None:
        """End the worker with `error`, so that its partitions go to the others."""
        self._fatal.put_nowait(error)

    async def raise_once_given_up(self) -> None:
        raise await self._fatal.get()

    def trouble(self, counter: str, text: str, count: int = 1) -> None:
        """Add `count` to the field `counter` of the health."""
        total = getattr(self.health, counter) + count
        setattr(self.health, counter, total)
        now = time.monotonic()
        if now - self._logged_at.get(counter, -_REPEAT_AFTER_S) >= _REPEAT_AFTER_S:
            self._logged_at[counter] = now
            cause = sys.exc_info()[1] if log.isEnabledFor(logging.DEBUG) else None
            log.warning("%s (%s: %d)", text, counter, total, exc_info=cause)

    async def report_forever(self, store: StateStore, flow_now: Callable[[], Flow]) -> None:
        """Every few seconds, and as soon as its partitions or its problem change."""
        worker = f"{socket.gethostname()}:{os.getpid()}"
        await asyncio.sleep(_FIRST_REPORT_S)  # Until Kafka has had the time to be heard.
        told, due = None, 0.0
        while True:
            flow = flow_now()
            if (flow.partitions, flow.problem) != told or time.monotonic() >= due:
                told, due = (flow.partitions, flow.problem), time.monotonic() + _REPORT_S
                counters = msgspec.structs.asdict(self.health)
                kafka_heard = counters.pop("kafka_heard")
                with contextlib.suppress(ServiceError):  # The partitions tell of an outage.
                    await store.report_health(worker, counters, kafka_heard, flow)
            await asyncio.sleep(_LOOK_S)


def describe(error: BaseException) -> str:
    name, text = type(error).__name__, str(error)
    return text if name in text else f"{name}: {text}".removesuffix(": ")
