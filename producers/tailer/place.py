"""Where a file stands among the files of its rank, which is found by a look at its start."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rankwatch.events import Event, Group, Meta
from rankwatch.producers.formats.decoder import Decoder
from rankwatch.producers.tailer.reader import Reader

_PIECE_BYTES = 2048
_MOST_BYTES = 256 << 10


class Place(NamedTuple):
    meta: Meta | None = None
    opened_ts: float = math.inf
    """The time of its first event. Names and modification times do not survive a copy."""
    final: bool = False
    """More bytes will not change it."""

    @property
    def series(self) -> object:
        """Equal for the files of one rank, which are read one after another."""
        meta = self.meta
        if meta is None:
            return object()
        return meta.process if meta.rank is None else (meta.source, meta.job, meta.host, meta.rank)


def find_place(reader: Reader, seed: Sequence[Event]) -> Place:
    decoder = Decoder(Path(reader.path), seed)
    meta = None
    for offset in range(0, min(reader.size, _MOST_BYTES), _PIECE_BYTES):
        for segment in decoder.feed(reader.peek(offset, _PIECE_BYTES), time.time_ns()):
            meta = segment.meta
            for event in segment.events:
                if not isinstance(event, Group):
                    return Place(meta, event.ts, final=True)
        if decoder.whole or decoder.rejected:
            return Place(final=True)
    return Place(meta, final=reader.size >= _MOST_BYTES)
