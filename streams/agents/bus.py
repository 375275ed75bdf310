"""What the agents need from whatever carries their messages."""

import logging
from collections.abc import Awaitable, Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import faust

Stage = Literal["join", "detect"]
Incoming = tuple[int, int, bytes | None]
"""A message's partition, offset and frame."""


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
    """Kafka, or in-memory channels. Calls raise ServiceError when they get no answer."""

    app: faust.App
    detect_partitions: int

    def channel(self, stage: Stage) -> faust.ChannelT[Any]:
        """The input of a stage."""

    def messages(self, event: faust.EventT[Any]) -> Iterator[Incoming]:
        """The messages that an event carries. It stops early after a rebalance."""

    async def send(self, message: Outgoing) -> None:
        """Return once it is acknowledged. Sends started in order arrive in order."""

    async def start_offset(self, partition_id: PartitionId) -> int:
        """Where delivery begins after an assignment."""

    async def end_offsets(
        self, partition_ids: Collection[PartitionId]
    ) -> Mapping[PartitionId, int]:
        """Where the partitions end now, never from a cache. One left out has no known end."""

    async def rewind(self, partition_id: PartitionId, offset: int) -> bool:
        """Deliver again from `offset`, after what is already on its way. False if it cannot."""

    def commit(self, partition_id: PartitionId, offset: int) -> Awaitable[None]:
        """Make `offset` the start offset."""


class App(faust.App):
    """Faust without its web server, its data folder and its log."""

    logger = logging.getLogger("faust.rankwatch")

    def __init__(self, name: str, **options: Any) -> None:
        # One outage makes these write over a thousand lines. The agents report it in one.
        verbose = logging.getLogger("rankwatch").isEnabledFor(logging.DEBUG)
        for library in ("faust", "mode", "aiokafka"):
            logging.getLogger(library).setLevel(logging.INFO if verbose else logging.CRITICAL + 1)
        super().__init__(
            name,
            web_enabled=False,
            stream_buffer_maxsize=4,  # It counts events, of up to a megabyte each.
            stream_wait_empty=False,
            **options,
        )

    async def on_first_start(self) -> None:
        """Faust would create folders for tables here, and there are none."""
