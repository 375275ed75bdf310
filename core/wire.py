"""The frame around every Kafka message and state snapshot.

Two magic bytes, a kind byte and a version byte, then MessagePack compressed with zstd. A release
may add optional fields within a version; any other change needs a new version, with the old one
still read.
"""

from typing import Generic, TypeVar

import msgspec
import zstandard

from rankwatch.batches import Batch
from rankwatch.errors import FormatError
from rankwatch.limits import MAX_UNPACKED_MESSAGE_BYTES
from rankwatch.windows import Pulse, Windows

T = TypeVar("T")
_MAGIC = b"RW"
_INT64_MAX = 2**63 - 1


def pack(value: object) -> bytes:
    """MessagePack. Sums of a trace's absurd times may pass 64 bits, and are cut to fit.

    Cutting them here spares the stages a check on every event.
    """
    try:
        return msgspec.msgpack.encode(value)
    except OverflowError:
        return msgspec.msgpack.encode(_clamped(msgspec.to_builtins(value, builtin_types=[bytes])))


def _clamped(value: object) -> object:
    if isinstance(value, dict):
        return {_clamped(key): _clamped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_clamped, value))
    return max(-_INT64_MAX, min(value, _INT64_MAX)) if type(value) is int else value


class Codec(Generic[T]):
    """Encodes and decodes one kind of frame. Safe to share between threads."""

    def __init__(self, name: str, kind: bytes, version: int, shape: object, limit: int) -> None:
        self._name = name
        self._prefix = _MAGIC + kind
        self._version = version
        self._limit = limit
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(shape)

    def encode(self, value: T) -> bytes:
        packer = zstandard.ZstdCompressor(level=1, write_checksum=True)
        body = packer.compress(pack(value))
        return self._prefix + bytes([self._version]) + body

    def decode(self, frame: bytes) -> T:
        """Raises FormatError, and nothing else, for any frame that it cannot read."""
        if len(frame) < 4 or not frame.startswith(self._prefix):
            raise FormatError(f"not a rankwatch {self._name}")
        if frame[3] > self._version:
            raise FormatError(
                f"{self._name} has version {frame[3]}, and this release reads up to "
                f"{self._version}: upgrade the workers before the producers"
            )
        try:
            if not 0 <= zstandard.frame_content_size(frame[4:]) <= self._limit:
                raise FormatError(f"{self._name} unpacks to more than {self._limit} bytes")
            return self._decoder.decode(zstandard.decompress(frame[4:]))
        except (zstandard.ZstdError, msgspec.DecodeError, ValueError, RecursionError) as error:
            raise FormatError(f"damaged {self._name}: {error}") from None


BATCHES: Codec[Batch] = Codec("events message", b"E", 1, Batch, MAX_UNPACKED_MESSAGE_BYTES)
WINDOWS: Codec[Windows | Pulse] = Codec(
    "windows message", b"W", 1, Windows | Pulse, MAX_UNPACKED_MESSAGE_BYTES
)
