"""Node facts as JSON lines, in which the nodes of a job pass them to the one that judges."""

import msgspec

from rankwatch.events import TRACE_VERSION, Fault, Gauge, Meta, Name
from rankwatch.hardware import NODE_SOURCES
from rankwatch.producers.formats.base.bounded import digest, keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.telemetry.records import LineReader


class SharedFact(msgspec.Struct):
    node_fact: Fault | Gauge
    source: Name
    host: Name
    node: Name | None = None


_FACTS = msgspec.json.Decoder(SharedFact)


class SharedFactsReader(LineReader):
    name = "node-facts"
    markers = ()

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._metas: dict[tuple[str, str, str | None], Meta] = {}

    @staticmethod
    def recognises(line: bytes) -> bool:
        return line.startswith(b'{"node_fact":')

    def _read_line(self, text: str) -> None:
        try:
            fact = _FACTS.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"not a node fact: {error}") from None
        if fact.source not in NODE_SOURCES:
            raise ValueError("not a source of node facts")
        key = fact.source, fact.host, fact.node
        if key not in self._metas:
            meta = Meta(fact.node_fact.ts, TRACE_VERSION, proc=digest(key), source=fact.source)
            meta.host, meta.node = fact.host, fact.node
            keep(self._metas, key, meta)
        self._out.emit(self._metas[key], [fact.node_fact])
