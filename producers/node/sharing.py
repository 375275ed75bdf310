"""Passes a node's facts to the watcher that judges, through a folder that the nodes share."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from rankwatch.batches import Batch
from rankwatch.events import Fault, Gauge
from rankwatch.producers.formats.base.bounded import digest
from rankwatch.producers.formats.node.shared import SharedFact
from rankwatch.producers.identity import identity_of
from rankwatch.producers.node.feed import Feed
from rankwatch.producers.node.local import start_local_sources
from rankwatch.settings import Settings

log = logging.getLogger(__name__)

_EVERY_S = 0.2
_MOST_BYTES = 8 << 20


@contextmanager
def sharing(settings: Settings, folder: Path) -> Iterator[None]:
    """While the block runs, what `kernel_log` and `ports` show is written to a file in `folder`."""
    if not (settings.kernel_log or settings.ports):
        yield
        return
    identity, feed, stopped = identity_of(settings, os.environ), Feed(), threading.Event()
    path = folder / f"{digest(identity.origin.node, identity.host, os.getpid())}.jsonl"

    def write() -> None:
        while not stopped.wait(_EVERY_S):
            _append(path, feed.take())
        _append(path, feed.take())

    start_local_sources(settings, identity, feed, stopped)
    writer = threading.Thread(target=write, name="sharing", daemon=True)
    writer.start()
    try:
        yield
    finally:
        stopped.set()
        writer.join(1)


def _append(path: Path, batches: list[Batch]) -> None:
    facts = [
        SharedFact(event, chunk.meta.source, batch.host, batch.origin.node)
        for batch in batches
        for chunk in batch.chunks
        for event in chunk.events
        if isinstance(event, Gauge) or (isinstance(event, Fault) and event.code != "xid-45")
    ]
    if not facts:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size > _MOST_BYTES:
            path.replace(f"{path}.1")
        with path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(facts))
    except OSError as error:
        log.warning("cannot share this node's hardware errors in %s: %s", path, error.strerror)
