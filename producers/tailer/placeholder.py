"""Stands in for a pod's ranks until there are some, so that a pod without any can be seen."""

import time
import uuid

from rankwatch.batches import Batch, Chunk
from rankwatch.events import TRACE_VERSION, Meta, Off
from rankwatch.producers.identity import Identity
from rankwatch.status import POD_SOURCE

_EVERY_NS = 1_000_000_000


class Placeholder:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._meta = Meta(time.time_ns(), TRACE_VERSION, proc=uuid.uuid4().hex, source=POD_SOURCE)
        self._shown = False
        self._due_ns = 0

    def batches(self, now_ns: int, has_ranks: bool, goodbye: bool) -> list[Batch]:
        chunk = Chunk(self._meta, POD_SOURCE, 0)
        if has_ranks:
            if not self._shown:
                return []
            chunk.events = [Off(self._meta.ts, "the pod has ranks")]
        elif now_ns < self._due_ns and not goodbye:
            return []
        self._shown, self._due_ns = not has_ranks, now_ns + _EVERY_NS
        identity = self._identity
        return [Batch(identity.job(), identity.host, [chunk], [], identity.origin, goodbye)]
