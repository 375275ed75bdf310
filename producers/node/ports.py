"""Reads the state and the error counters of this machine's InfiniBand, RoCE and EFA ports."""

import logging
import socket
import threading
import time
from pathlib import Path

from rankwatch.batches import Origin
from rankwatch.hardware import PORTS
from rankwatch.producers.formats.telemetry.counters import PORT_FILES, History
from rankwatch.producers.formats.telemetry.health import port_faults
from rankwatch.producers.formats.telemetry.records import name
from rankwatch.producers.node.feed import Feed

log = logging.getLogger(__name__)


class Ports:
    """`folder` is laid out as /sys/class/infiniband. A sick adapter can block a read for long."""

    def __init__(self, folder: Path, origin: Origin, feed: Feed) -> None:
        self._folder, self._origin, self._feed = folder, origin, feed
        self._history = History()
        self._found = True

    def run(self, every_s: float, stopped: threading.Event) -> None:
        while not stopped.is_set():
            self.read(time.time_ns())
            stopped.wait(every_s)

    def read(self, ts: int) -> None:
        ports = _listed(self._folder, "*/ports/*")
        if self._found and not ports:
            log.warning("%s holds no network port; looking on", self._folder)
        self._found = bool(ports)
        host = self._origin.node or name(socket.gethostname())
        for folder in ports:
            port = name(f"{folder.parent.parent.name}/{folder.name}")
            files = [path for path in _listed(folder, "*counters/*") if path.name in PORT_FILES]
            for path in [folder / "state", *files]:
                if (value := _number(path)) is not None:
                    counter = PORT_FILES.get(path.name)
                    for fault in port_faults(self._history, None, port, counter, value, ts):
                        self._feed.add(PORTS, host, self._origin, fault)


def _listed(folder: Path, pattern: str) -> list[Path]:
    """An adapter that is being reset takes its folders away in mid-listing."""
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _number(path: Path) -> int | None:
    """As in `17` or `4: ACTIVE`. A driver answers `N/A`, or with an error, for what it lacks."""
    try:
        return int(path.read_text().partition(":")[0])
    except (OSError, ValueError):
        return None
