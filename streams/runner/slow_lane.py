"""Keeps a tenant that floods a partition from delaying the others, without losing its messages.

A tenant is a signing namespace, or else a job. While a worker is behind, it passes over the
messages of a tenant that takes much of its time. It reads them from Kafka again, in the time that
the others leave, until that tenant has caught up.
"""

import asyncio
import time
from collections.abc import Callable

import msgspec

from rankwatch.errors import FormatError
from rankwatch.signing import ANY_NAMESPACE

Cursors = dict[str, int]
"""For each tenant in the slow lane, the offset from which its messages are still to be read."""

_PERIOD_S = 2
_GREEDY_SHARE = 0.25
_PRESENT_S = 30
_LATE_S = 1.0
_MARK = b"RWL1"
_LENGTH_BYTES = 4


def tenant_of(signer: str | None, key: bytes | None) -> str | None:
    """`NAMESPACE/`, which its jobs' names begin with, or the job in a message's key."""
    if signer and signer != ANY_NAMESPACE:
        return f"{signer}/"
    return key.partition(b"\0")[0].decode(errors="replace") if key else None


class Shares:
    """How one worker's time is shared. `delay_s` tells how far behind its partitions are."""

    def __init__(self, delay_s: Callable[[], float]) -> None:
        self.turn = asyncio.Lock()
        """Held while a slow lane works or rests, so that several take no more time than one."""
        self._delay_s = delay_s
        self._spent_s: dict[str, float] = {}
        self._period_began = time.monotonic()
        self._newest: str | None = None
        self._other_seen_at = float("-inf")

    def charge(self, tenant: str, seconds: float) -> None:
        now = time.monotonic()
        if now - self._period_began > _PERIOD_S:
            self._spent_s, self._period_began = {}, now
        self._spent_s[tenant] = self._spent_s.get(tenant, 0) + seconds
        if self._newest not in (None, tenant):
            self._other_seen_at = now
        self._newest = tenant

    def is_greedy(self, tenant: str) -> bool:
        """Whether it takes much of the time while other tenants wait."""
        return (
            self._spent_s.get(tenant, 0) > _GREEDY_SHARE * _PERIOD_S
            and time.monotonic() - self._other_seen_at < _PRESENT_S
            and self._delay_s() > _LATE_S
        )

    async def rest(self, worked_s: float) -> None:
        """A slow lane gets nine tenths of the time, or a fifth while other tenants are late."""
        await asyncio.sleep(worked_s * (4 if self._delay_s() > _LATE_S else 0.1))


def with_cursors(snapshot: bytes, cursors: Cursors) -> bytes:
    """The cursors follow the snapshot's frame, where the frame's decoder passes over them."""
    if not cursors:
        return snapshot
    packed = msgspec.msgpack.encode(cursors)
    return snapshot + packed + len(packed).to_bytes(_LENGTH_BYTES, "big") + _MARK


def cursors_in(snapshot: bytes | None) -> Cursors:
    """Raises FormatError."""
    if not snapshot or not snapshot.endswith(_MARK):
        return {}
    end = len(snapshot) - len(_MARK) - _LENGTH_BYTES
    length = int.from_bytes(snapshot[end : end + _LENGTH_BYTES], "big")
    try:
        return msgspec.msgpack.decode(snapshot[end - length : end], type=Cursors)
    except msgspec.DecodeError as error:
        raise FormatError(f"damaged cursors in a join snapshot: {error}") from None
