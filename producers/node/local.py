"""Starts the readers of this machine's kernel log and ports."""

import threading
from pathlib import Path

from rankwatch.producers.identity import Identity
from rankwatch.producers.node.feed import Feed
from rankwatch.producers.node.kernel import KernelLog
from rankwatch.producers.node.ports import Ports
from rankwatch.settings import Settings


def start_local_sources(
    settings: Settings, identity: Identity, feed: Feed, stopped: threading.Event
) -> None:
    """Each in a thread of its own, since sick hardware can block a read."""
    if settings.ports:
        ports = Ports(Path(settings.ports), identity.origin, feed)
        arguments = settings.scrape_s, stopped
        threading.Thread(target=ports.run, args=arguments, name="ports", daemon=True).start()
    if settings.kernel_log:
        kernel = KernelLog(Path(settings.kernel_log), identity, feed)
        threading.Thread(target=kernel.run, args=(stopped,), name="kernel", daemon=True).start()
