"""Changes to Faust's consumer. Both reach into it, so check them when Faust is upgraded."""

import asyncio
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from faust.types import TP, ConsumerT

Bundle = list[tuple[int, bytes | None]]
"""Offsets and frames of consecutive messages of one partition."""

FETCH_BYTES = 256 << 10
"""Of each partition at a time. A larger message still comes whole."""
_BUNDLE_BYTES = 64 << 10
_BUNDLE_MESSAGES = 128
_FETCH_EVERY_S = 0.025
_LONG_POLL_MS = 100


class _NoOffsets(dict[TP, int | None]):
    def __getitem__(self, tp: TP) -> None:
        return None


def allow_repeats(consumer: ConsumerT) -> None:
    """Faust drops what lies before the last offset that it passed on, even after a seek."""
    consumer._read_offset = _NoOffsets()  # type: ignore[attr-defined]


def shorten_long_polls(consumer: Any) -> None:
    """Of aiokafka's consumer, which Faust tells to wait 1.5 s for news.

    A partition whose last messages are still being worked on is left out of the next fetch. If the
    others are idle, the busiest partition then waits for as long as that fetch does.
    """
    consumer._fetcher._fetch_max_wait_ms = _LONG_POLL_MS


def deliver_bundles(consumer: ConsumerT) -> None:
    """Make the value of each event a Bundle.

    At a live pace, each fetch and each event costs Faust more than a message costs its stage. So
    fetches are spaced out, and what one brings passes through Faust in few events.
    """
    fetch = consumer._getmany  # type: ignore[attr-defined]
    due = 0.0

    async def fetch_bundles(**options: Any) -> dict[TP, list[Any]]:
        nonlocal due
        await asyncio.sleep(due - time.monotonic())
        fetched = await fetch(**options)
        due = time.monotonic() + _FETCH_EVERY_S
        return {tp: list(_bundled(records)) for tp, records in fetched.items()}

    consumer._getmany = fetch_bundles  # type: ignore[attr-defined]


def _bundled(records: list[Any]) -> Iterator[Any]:
    bundle: Bundle = []
    size = 0
    for record in records:
        bundle.append((record.offset, record.value))
        size += len(record.value or b"")
        if record is records[-1] or size >= _BUNDLE_BYTES or len(bundle) >= _BUNDLE_MESSAGES:
            yield dataclasses.replace(record, value=bundle)
            bundle, size = [], 0
