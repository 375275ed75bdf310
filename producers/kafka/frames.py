"""Encodes a batch as frames that each fit a Kafka message."""

import logging
from collections.abc import Iterator

from msgspec.structs import replace

from rankwatch.batches import Batch, Chunk
from rankwatch.events import Begin, End, Event, Heartbeat, Off
from rankwatch.limits import MAX_NAME_CHARS
from rankwatch.wire import BATCHES, fits_a_message

log = logging.getLogger(__name__)

_CHUNK_EVENTS = 384
"""A worker decodes a large message chunk by chunk, and so many stay in its CPU's cache."""
_KEPT_CHARS = 16 * MAX_NAME_CHARS


def frames(batch: Batch) -> Iterator[bytes]:
    """The batch as one frame or, where that is too large, as several that mean the same."""
    chunks = [piece for chunk in batch.chunks for piece in _cut(chunk, _CHUNK_EVENTS)]
    return _fitting(replace(batch, chunks=chunks))


def _fitting(batch: Batch) -> Iterator[bytes]:
    frame = BATCHES.encode(batch)
    if fits_a_message(frame):
        yield frame
        return
    for part in _smaller(batch):
        yield from _fitting(part)


def _cut(chunk: Chunk, most: int) -> list[Chunk]:
    """The chunk in pieces of at most `most` events."""
    pieces = []
    standing, start = chunk.standing, 0
    while len(chunk.events) - start > most:
        pieces.append(_early(chunk, start, chunk.events[start : start + most], standing))
        standing, start = [], start + most
    if not pieces:
        return [chunk]
    rest = replace(chunk, first=chunk.first + start, events=chunk.events[start:], standing=[])
    return [*pieces, rest]


def _early(chunk: Chunk, start: int, events: list[Event], standing: list[Event]) -> Chunk:
    """More follows an early piece, so it must not read as a process that has fallen silent."""
    first = chunk.first + start
    return replace(chunk, first=first, events=events, standing=standing, behind=True, idle_ns=0)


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
    if standing and events:
        return [_early(chunk, 0, [], standing), replace(chunk, standing=[])]
    if len(standing) > 1:
        half = len(standing) // 2
        return [_early(chunk, 0, [], standing[:half]), replace(chunk, standing=standing[half:])]
    if len(events) > 1:
        return _cut(chunk, (len(events) + 1) // 2)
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
