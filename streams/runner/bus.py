"""What the stages need from whatever carries their messages."""

from collections.abc import Awaitable, Collection, Mapping
from typing import Literal, NamedTuple, Protocol

Stage = Literal["join", "detect"]


class Incoming(NamedTuple):
    """A message for either stage."""

    partition: int
    offset: int
    frame: bytes
    key: bytes | None = None


class PartitionId(NamedTuple):
    """One partition of a stage's input."""

    stage: Stage
    partition: int

    def __str__(self) -> str:
        return f"{self.stage} partition {self.partition}"


class Outgoing(NamedTuple):
    """A message for the detect stage: windows have a key, and a pulse has a partition."""

    frame: bytes
    key: bytes | None = None
    partition: int | None = None


class TooLargeError(Exception):
    """The broker will never accept this message."""


class Bus(Protocol):
    """Kafka, or in-memory queues. Calls raise ServiceError when they get no answer."""

    detect_partitions: int

    async def send(self, message: Outgoing) -> None:
        """Return once it is acknowledged. Sends started in order arrive in order."""

    async def start_offset(self, partition_id: PartitionId) -> int:
        """Where delivery begins after an assignment."""

    async def first_offset(self, partition_id: PartitionId) -> int:
        """The oldest message that can still be delivered."""

    async def end_offsets(
        self, partition_ids: Collection[PartitionId]
    ) -> Mapping[PartitionId, int]:
        """Where the partitions end now, never from a cache. One left out has no known end."""

    async def rewind(self, partition_id: PartitionId, offset: int) -> bool:
        """Deliver again from `offset`, after what is already on its way. False if it cannot."""

    async def read(self, partition_id: PartitionId, offset: int) -> list[Incoming]:
        """Some of the messages from `offset` on, apart from their regular delivery."""

    def commit(self, partition_id: PartitionId, offset: int) -> Awaitable[None]:
        """Make `offset` the start offset."""
