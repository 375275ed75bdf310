"""Takes node facts out of batches, and gathers them for every partition of the detect stage."""

from math import isfinite

from msgspec.structs import replace

from rankwatch.batches import UNKNOWN_HOST, Batch
from rankwatch.events import Fault, Gauge
from rankwatch.hardware import NO_JOB, NODE_SOURCES, WEAR
from rankwatch.limits import MAX_NAME_CHARS
from rankwatch.streams.join.facts import MAX_TEXT_CHARS
from rankwatch.windows import NodeNews, NodeReport

_FACTS_PER_MESSAGE = 128
"""With the longest names and texts, so many still fit a Kafka message."""


class NodeRelay:
    """It keeps nothing past a flush. The detect stage knows a repeat by its content."""

    def __init__(self) -> None:
        self._messages: list[NodeNews] = []
        self._room = 0

    @property
    def is_full(self) -> bool:
        return len(self._messages) > 1

    def sift(self, batch: Batch) -> Batch | None:
        """Returns the part of the batch that is about a job, if any is."""
        jobless = batch.job.rpartition("/")[2] == NO_JOB
        ours = [chunk for chunk in batch.chunks if chunk.meta.source in NODE_SOURCES]
        if not ours:
            return None if jobless else batch
        # A namespace's key has put its name before the job's.
        namespace = batch.job.partition("/")[0] if "/" in batch.job else None
        for chunk in ours:
            host, node = chunk.meta.host or batch.host, chunk.meta.node or batch.origin.node
            if host == UNKNOWN_HOST and not node:
                continue
            where = NodeReport(_cut(host), node and _cut(node), namespace and _cut(namespace))
            for event in chunk.events:
                if isinstance(event, Gauge) and isfinite(event.value):
                    self._report(where).gauges.append(event)
                elif isinstance(event, Fault) and (event.effect != "none" or event.code in WEAR):
                    text, remedy = event.text[:MAX_TEXT_CHARS], event.remedy[:MAX_TEXT_CHARS]
                    self._report(where).faults.append(replace(event, text=text, remedy=remedy))
        rest = [chunk for chunk in batch.chunks if chunk.meta.source not in NODE_SOURCES]
        return replace(batch, chunks=rest) if rest and not jobless else None

    def take(self) -> list[NodeNews]:
        messages, self._messages, self._room = self._messages, [], 0
        return messages

    def _report(self, where: NodeReport) -> NodeReport:
        """The report that has room for one more fact."""
        if not self._room:
            self._messages.append(NodeNews([]))
            self._room = _FACTS_PER_MESSAGE
        self._room -= 1
        reports = self._messages[-1].reports
        if not reports or reports[-1].key != where.key:
            reports.append(replace(where, faults=[], gauges=[]))
        return reports[-1]


def _cut(name: str) -> str:
    return name[:MAX_NAME_CHARS]
