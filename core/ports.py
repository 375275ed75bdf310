"""What the stream stages need from a sink, so that neither imports the other."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec

from rankwatch.incidents import Change
from rankwatch.status import JobReport


class FencedError(Exception):
    """Another worker has claimed the partition since we did."""


class Flow(msgspec.Struct, frozen=True):
    """Whether verdicts flow through a worker."""

    partitions: int
    """How many it holds, of both topics."""
    lag_s: float = 0
    """For how long its slowest partition has been behind."""
    problem: str | None = None
    """Why its verdicts are missing or late. It names no job."""


class Lease(Protocol):
    """The right to write one partition's state, until another worker claims it.

    Methods raise ServiceError while the store is unreachable, and FencedError once the lease is
    lost. A store that was wiped knows no other owner, so the lease holds.
    """

    snapshot: bytes | None
    """The state last saved, if any."""
    next_offset: int | None
    """The first message that the snapshot does not include."""

    async def save(self, snapshot: bytes, next_offset: int, changes: Sequence[Change] = ()) -> None:
        """Store the state and queue `changes` for the notifiers, all or nothing."""

    async def publish(self, reports: Sequence[JobReport]) -> None:
        """Make `reports` what `status` shows."""


class StateStore(Protocol):
    async def claim(self, stage: str, partition: int) -> Lease:
        """Take over a partition of the `join` or `detect` stage, fencing its former owner."""

    async def report_health(
        self, worker: str, counters: Mapping[str, int], kafka_heard: bool, flow: Flow | None = None
    ) -> None:
        """Say that `worker` is alive. Raises ServiceError while the store is unreachable."""
