"""The frame around every Kafka message and state snapshot, and the splitting of large messages.

Two magic bytes, a kind byte and a version byte, then MessagePack compressed with zstd. A release
may add optional fields within a version; any other change needs a new version, with the old one
still read.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar, overload

import msgspec
import zstandard
from msgspec.structs import replace

from rankwatch.batches import Batch, Chunk
from rankwatch.columns import suit_columns
from rankwatch.errors import FormatError, TooNewError
from rankwatch.events import Begin, End, Event, Heartbeat, Off
from rankwatch.limits import MAX_MESSAGE_BYTES, MAX_NAME_CHARS, MAX_UNPACKED_MESSAGE_BYTES
from rankwatch.packing import pack
from rankwatch.windows import NodeNews, Pulse, Sheet, Windows, unpack_windows

log = logging.getLogger(__name__)

T = TypeVar("T")
_MAGIC = b"RW"
_HEADER_BYTES = 4
_UNREADABLE = (zstandard.ZstdError, msgspec.DecodeError, ValueError, RecursionError)
_CACHED_BYTES = 64 << 10
"""A message up to this size, unpacked, makes objects that still fit the CPU's cache."""
_CHUNK_EVENTS = 384
"""A worker decodes a large message chunk by chunk. This many events fit its CPU's cache."""
_COLUMN_EVENTS = 8192
"""The same for events in columns."""
_KEPT_CHARS = 16 * MAX_NAME_CHARS


class _Zstd(threading.local):
    """One reused context per thread: making one is slow, and threads cannot share one."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_ZSTD = _Zstd()


class Codec(Generic[T]):
    """Encodes and decodes one kind of frame. Safe to share between threads."""

    def __init__(self, name: str, kind: bytes, version: int, shape: object, limit: int) -> None:
        self._name = name
        self._prefix = _MAGIC + kind
        self._version = version
        self._limit = limit
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(shape)

    def encode(self, value: T) -> bytes:
        return self._prefix + bytes([self._version]) + _ZSTD.compress(pack(value))

    def decode(self, frame: bytes) -> T:
        """Raises FormatError, and nothing else, for any frame that it cannot read."""
        try:
            return self._decoder.decode(self._unpack(frame))
        except _UNREADABLE as error:
            raise self._damaged(error) from None

    def _unpack(self, frame: bytes) -> bytes:
        if len(frame) < _HEADER_BYTES or not frame.startswith(self._prefix):
            raise FormatError(f"not a rankwatch {self._name}")
        if frame[3] > self._version:
            raise TooNewError(
                f"{self._name} has version {frame[3]}, and this release reads up to "
                f"{self._version}: upgrade the workers first"
            )
        body = frame[_HEADER_BYTES:]
        if not 0 <= zstandard.frame_content_size(body) <= self._limit:
            raise FormatError(f"{self._name} unpacks to more than {self._limit} bytes")
        return _ZSTD.decompress(body)

    def _damaged(self, error: Exception) -> FormatError:
        return FormatError(f"damaged {self._name}: {error}")


class _Envelope(Batch):
    chunks: list[msgspec.Raw] = msgspec.field(default_factory=list)  # type: ignore[assignment]


class _BatchCodec(Codec[Batch]):
    _envelopes = msgspec.msgpack.Decoder(_Envelope)
    _chunks = msgspec.msgpack.Decoder(Chunk)

    def decode_in_parts(self, frame: bytes) -> Iterator[Batch]:
        """Like `decode`, but a large message comes as one batch for each chunk.

        Events that are joined and freed before the next are decoded cost half as much.
        """
        try:
            body = self._unpack(frame)
            if len(body) <= _CACHED_BYTES:
                yield self._decoder.decode(body)
                return
            whole = self._envelopes.decode(body)
            for number, raw in enumerate(whole.chunks or [None]):
                chunks = [] if raw is None else [self._chunks.decode(raw)]
                skips = [] if number else whole.skips
                yield Batch(whole.job, whole.host, chunks, skips, whole.origin, whole.goodbye)
        except _UNREADABLE as error:
            raise self._damaged(error) from None


BATCHES = _BatchCodec("events message", b"E", 2, Batch, MAX_UNPACKED_MESSAGE_BYTES)
WINDOWS: Codec[Windows | Sheet | Pulse | NodeNews] = Codec(
    "windows message", b"W", 2, Windows | Sheet | Pulse | NodeNews, MAX_UNPACKED_MESSAGE_BYTES
)


@overload
def frames(message: Batch) -> Iterator[bytes]: ...
@overload
def frames(message: Windows | Sheet | NodeNews) -> Iterator[bytes | None]: ...
def frames(message: Batch | Windows | Sheet | NodeNews) -> Iterator[bytes | None]:
    """Encode a message as one frame or, if that is too large for Kafka, as several.

    An event that is too large alone is cut short. A window that is too large alone gives None.
    """
    if isinstance(message, Batch):
        return _split(message, _encode_batch, _smaller_batches)
    if isinstance(message, NodeNews):
        return _split(message, WINDOWS.encode, lambda _: [])
    return _split(message, WINDOWS.encode, _smaller_windows)


def _encode_batch(batch: Batch) -> bytes:
    chunks = []
    for chunk in batch.chunks:
        most = _COLUMN_EVENTS if chunk.columns or suit_columns(chunk.events) else _CHUNK_EVENTS
        chunks += [piece.in_columns() for piece in _cut(chunk, most)]
    return BATCHES.encode(replace(batch, chunks=chunks))


def _split(
    message: T, encode: Callable[[T], bytes], smaller: Callable[[T], Sequence[T]]
) -> Iterator[bytes | None]:
    frame = encode(message)
    if _fits(frame):
        yield frame
    elif parts := smaller(message):
        for part in parts:
            yield from _split(part, encode, smaller)
    else:
        yield None


def _fits(frame: bytes) -> bool:
    """Whether Kafka takes the frame, and a worker unpacks it."""
    unpacked = zstandard.frame_content_size(memoryview(frame)[_HEADER_BYTES:])
    return len(frame) <= MAX_MESSAGE_BYTES and unpacked <= MAX_UNPACKED_MESSAGE_BYTES


def _middle(items: int, skips: int) -> tuple[int, int]:
    """How many of a message's chunks or windows, and of its skips, go into its first half."""
    half = (items + skips) // 2
    return min(half, items), max(0, half - items)


def _smaller_windows(message: Windows | Sheet) -> Sequence[Windows]:
    """Only the last part keeps the goodbye, which would otherwise arrive before some windows."""
    if isinstance(message, Sheet):
        return [unpack_windows(host) for host in message.hosts]
    windows, skips, groups = message.windows, message.skips, list(message.groups.items())
    early = replace(message, goodbye=False)
    if len(windows) + len(skips) > 1:
        at, skips_at = _middle(len(windows), len(skips))
        first = replace(early, windows=windows[:at], skips=skips[:skips_at])
        second = replace(message, windows=windows[at:], skips=skips[skips_at:])
        # The detect stage ignores a group unless a window in the same message names it.
        for part in (first, second):
            named = {lane.digest for window in part.windows for lane in window.lanes}
            part.groups = {digest: members for digest, members in groups if digest in named}
        return [first, second]
    if half := len(groups) // 2:  # Both parts carry the window. It is cumulative, so that is safe.
        return [
            replace(early, groups=dict(groups[:half])),
            replace(message, groups=dict(groups[half:])),
        ]
    return []


def _smaller_batches(batch: Batch) -> list[Batch]:
    """Never empty. Only the last part keeps the goodbye."""
    chunks, skips = batch.chunks, batch.skips
    early = replace(batch, chunks=[], skips=[], goodbye=False)
    if len(chunks) + len(skips) > 1:
        at, skips_at = _middle(len(chunks), len(skips))
        return [
            replace(early, chunks=chunks[:at], skips=skips[:skips_at]),
            replace(batch, chunks=chunks[at:], skips=skips[skips_at:]),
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
    """A piece that is not the last. It is marked `behind`, or its process would seem idle."""
    first = chunk.first + start
    return replace(chunk, first=first, events=events, standing=standing, behind=True, idle_ns=0)


def _shortened(event: Event) -> Event:
    """The event with its free text cut, or else a heartbeat, so later positions do not shift."""
    if isinstance(event, End) and event.error:
        return replace(event, error=event.error[:_KEPT_CHARS])
    if isinstance(event, Off):
        return replace(event, reason=event.reason[:_KEPT_CHARS])
    if isinstance(event, Begin):
        return replace(event, cat=event.cat[:_KEPT_CHARS])
    return Heartbeat(event.ts)
