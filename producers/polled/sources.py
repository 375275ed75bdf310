"""The sources that are asked instead of read: exporters, ports, the kernel and NCCL's RAS."""

import os
import threading
from collections.abc import Iterable

from rankwatch.batches import Batch
from rankwatch.hardware import NO_JOB
from rankwatch.producers.identity import identity_of
from rankwatch.producers.node.local import start_local_sources
from rankwatch.producers.ras.poller import Poller
from rankwatch.producers.scrape.scraper import NodeScraper, Scraper
from rankwatch.settings import Settings


class Polled:
    """No method waits for the network. With `tailing`, the traces may name the job."""

    def __init__(
        self, settings: Settings, tailing: bool, per_pod: bool = False, one_of_many: bool = False
    ) -> None:
        self._scraper = NodeScraper(settings) if per_pod else Scraper(settings, tailing)
        self._ras = Poller(settings, one_of_many)
        self._settings = settings
        self._feed = self._scraper.feed
        self._stopped = threading.Event()

    def start(self) -> None:
        identity = identity_of(self._settings, os.environ)
        start_local_sources(self._settings, identity, self._feed, self._stopped)
        self._scraper.start()
        self._ras.start()

    def close(self) -> None:
        self._stopped.set()
        self._scraper.close()
        self._ras.close()

    def notice(self, batches: Iterable[Batch]) -> None:
        """Learns the job from a tailer's batches."""
        self._scraper.notice([batch for batch in batches if not batch.job.endswith(NO_JOB)])

    def poll(self, goodbye: bool = False) -> list[Batch]:
        batches = self._scraper.poll(goodbye) + self._feed.take()
        job = self._scraper.job()
        return batches + self._ras.poll(job, goodbye) if job else batches
