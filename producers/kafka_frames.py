"""Encodes a batch as frames that each fit a Kafka message."""

import logging
from collections.abc import Iterator

import zstandard
from msgspec.structs import replace

from rankwatch.batches import Batch, Chunk
from rankwatch.events import Begin, End, Event, Heartbeat, Off
from rankwatch.limits import MAX_MESSAGE_BYTES, MAX_NAME_CHARS, MAX_UNPACKED_MESSAGE_BYTES
from rankwatch.wire import BATCHES

log = logging.getLogger(__name__)

_FRAME_HEADER_BYTES = 4
_KEPT_CHARS = 16 * MAX_NAME_CHARS


def frames(batch: Batch) -> Iterator[bytes]:
    """The batch as one frame or, where that is too large, as several that mean the same."""
    frame = BATCHES.encode(batch)
    unpacked = zstandard.frame_content_size(memoryview(frame)[_FRAME_HEADER_BYTES:])
    if len(frame) <= MAX_MESSAGE_BYTES and unpacked <= MAX_UNPACKED_MESSAGE_BYTES:
        yield frame
        return
    for part in _smaller(batch):
        yield from frames(part)


def _smaller(batch: Batch) -> list[Batch]:
    chunks, skips = batch.chunks, batch.skips
    early = replace(batch, chunks=[], skips=[], goodbye=False)
    if len(chunks) + len(skips) > 1:
        half = (len(chunks) + len(skips)) // 2
        rest = max(0, half - len(chunks))
        return [
            replace(early, chunks=chunks[:half], skips=skips[:rest]),
            replace(batch, chunks=chunks[half:], skips=skips[rest:]),
        ]
    if skips:
        return [replace(batch, skips=[replace(skips[0], problems=[])])]
    *heads, last = _smaller_chunks(chunks[0])
    return [*(replace(early, chunks=[head]) for head in heads), replace(batch, chunks=[last])]


def _smaller_chunks(chunk: Chunk) -> list[Chunk]:
    events, standing = chunk.events, chunk.standing
    # More follows an early part, so it must not read as a process that has fallen silent.
    early = replace(chunk, events=[], behind=True, idle_ns=0)
    if standing and events:
        return [early, replace(chunk, standing=[])]
    if len(standing) > 1:
        half = len(standing) // 2
        return [replace(early, standing=standing[:half]), replace(chunk, standing=standing[half:])]
    if len(events) > 1:
        half = len(events) // 2
        late = replace(chunk, events=events[half:], first=chunk.first + half)
        return [replace(early, events=events[:half]), late]
    if standing:
        return [replace(chunk, standing=[_shortened(standing[0])])]
    log.warning("an event of rank %s is too large for a Kafka message: cut short", chunk.meta.rank)
    return [replace(chunk, events=[_shortened(events[0])])]


def _shortened(event: Event) -> Event:
    """The event with its free text cut, or else a heartbeat that keeps its place in the count."""
    if isinstance(event, End) and event.error:
        return replace(event, error=event.error[:_KEPT_CHARS])
    if isinstance(event, Off):
        return replace(event, reason=event.reason[:_KEPT_CHARS])
    if isinstance(event, Begin):
        return replace(event, cat=event.cat[:_KEPT_CHARS])
    return Heartbeat(event.ts)
