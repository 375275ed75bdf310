"""Scrapes GPU exporters, and turns their readings into batches."""

import http.client
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rankwatch.batches import Batch, Chunk, Origin
from rankwatch.events import TRACE_VERSION, Event, Meta
from rankwatch.producers.formats.telemetry.health import Fact, Health
from rankwatch.producers.formats.telemetry.metrics import NO_METRIC, SOURCE, Reading, parse
from rankwatch.producers.formats.telemetry.records import name, plain
from rankwatch.producers.identity import identity_of
from rankwatch.producers.node.feed import Feed
from rankwatch.producers.scrape.exporter import TIMEOUT_S, Exporter
from rankwatch.producers.tailer.roster import HEARTBEAT_NS
from rankwatch.settings import Settings
from rankwatch.status import POD_SOURCE
from rankwatch.text import printable
from rankwatch.units import SECOND, to_ns

log = logging.getLogger(__name__)

MAX_READINGS = 4096
MAX_HOSTS = 1024
JOB_WAIT_NS = 60 * SECOND
_THIS_MACHINE = re.compile(r"localhost|127\.[\d.]+|::1|0\.0\.0\.0")


@dataclass(slots=True)
class _Host:
    meta: Meta
    read_ns: int
    origin: Origin
    file: str = field(default_factory=lambda: uuid.uuid4().hex)
    """New in each run, because the count of events starts again."""
    sent: int = 0


class Scraper:
    """Each exporter has a thread, so no method waits for the network.

    With `tailing`, and no job in the settings, readings belong to the job of the tailed traces.
    """

    def __init__(
        self, settings: Settings, tailing: bool, clock: Callable[[], int] = time.monotonic_ns
    ) -> None:
        urls = enumerate(settings.scrape_urls, 1)
        self._exporters = list(dict.fromkeys(Exporter.at(url, number) for number, url in urls))
        self._settings = settings
        self._identity = identity_of(settings, os.environ)
        self._origin = self._identity.origin
        self._clock = clock
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._unsent: dict[Exporter, tuple[int, list[Reading]]] = {}
        self._traced: tuple[str, int] | None = None
        """The job of the traces, and when they were last written."""
        self._nameless_until_ns = clock() + (JOB_WAIT_NS if tailing else 0)
        self._job = ""
        self._hosts: dict[str, _Host] = {}
        self._overflowed = False
        self._due_ns = 0
        self.feed = Feed()
        """Gets the node facts, of all GPUs and ports that the exporters show."""
        self._health = {exporter: Health() for exporter in self._exporters}

    def start(self) -> None:
        for exporter in self._exporters:
            log.info("scraping %s every %g s", exporter, self._settings.scrape_s)
            threading.Thread(
                target=self._run, args=(exporter,), name="scraper", daemon=True
            ).start()

    def close(self) -> None:
        self._stopped.set()

    def notice(self, batches: Iterable[Batch]) -> None:
        """Learns the job from a tailer's batches: the one whose files were clearly written last."""
        for batch in batches:
            if batch.chunks and batch.chunks[0].meta.source != POD_SOURCE:
                written_ns = self._clock() - min(chunk.age_ns for chunk in batch.chunks)
                job, last_ns = self._traced or (batch.job, written_ns)
                if batch.job == job or written_ns > last_ns + JOB_WAIT_NS:
                    self._traced = batch.job, max(written_ns, last_ns)

    def job(self) -> str | None:
        """The job that readings belong to. None while the traces may yet name it."""
        job = self._identity.fixed_job or (self._traced[0] if self._traced else None)
        if job is None and self._clock() < self._nameless_until_ns:
            return None
        return job or self._identity.job()

    def poll(self, goodbye: bool = False) -> list[Batch]:
        """New readings, and the heartbeats that are due."""
        now_ns = self._clock()
        if (job := self.job()) is None:
            return []
        batches: list[Batch] = []
        if job != self._job:
            batches += self._batches({}, now_ns, goodbye=True)
            self._job, self._hosts = job, {}
        news = self._take(now_ns)
        if news or goodbye or now_ns >= self._due_ns:
            self._due_ns = now_ns + HEARTBEAT_NS
            batches += self._batches(news, now_ns, goodbye)
        return batches

    def _take(self, now_ns: int) -> dict[str, list[Event]]:
        with self._lock:
            unsent, self._unsent = self._unsent, {}
        news: defaultdict[str, list[Event]] = defaultdict(list)
        for exporter, (ts, readings) in unsent.items():
            unlabelled = _host_of(exporter)
            one_host = len({reading.host for reading in readings if reading.host}) <= 1
            all_here = one_host and self._serves_this_node(exporter)
            for reading in readings:
                host = reading.host or unlabelled
                if host not in self._hosts:
                    our_pod = bool(self._origin.pod and reading.pod == self._origin.pod)
                    here = all_here or our_pod or self._identity.is_here(host)
                    origin = self._origin if here else self._identity.elsewhere
                    self._add_host(host, origin, ts, now_ns)
                news[host].append(reading.gauge(ts))
        return news

    def _serves_this_node(self, exporter: Exporter) -> bool:
        if _THIS_MACHINE.fullmatch(exporter.host) or self._identity.is_here(exporter.host):
            return True
        # A pod reaches its node's exporters by an address. Several addresses are several nodes.
        remote = {each.host for each in self._exporters if not _THIS_MACHINE.fullmatch(each.host)}
        return len(remote) == 1 and not self._identity.node_from_slurm

    def _add_host(self, host: str, origin: Origin, ts: int, now_ns: int) -> None:
        if len(self._hosts) < MAX_HOSTS:
            # Pods that share a node each see their own GPUs.
            proc = name(f"{host}/{self._origin.pod}") if self._origin.pod else host
            meta = Meta(ts, TRACE_VERSION, proc=proc, host=host, source=SOURCE)
            self._hosts[host] = _Host(meta, now_ns, origin)
        elif not self._overflowed:
            self._overflowed = True
            log.warning("over %d hosts were scraped: further ones are left out", MAX_HOSTS)

    def _batches(self, news: dict[str, list[Event]], now_ns: int, goodbye: bool) -> list[Batch]:
        batches = []
        for label, host in self._hosts.items():
            events = news.get(label, [])
            if events:
                host.read_ns = now_ns
            idle_ns = now_ns - host.read_ns
            # A stale host counts as behind, or its last reading would seem to hold for ever.
            stale = idle_ns > to_ns(2 * self._settings.scrape_s + TIMEOUT_S)
            chunk = Chunk(host.meta, host.file, host.sent, events, behind=stale, age_ns=idle_ns)
            chunk.idle_ns = 0 if stale else idle_ns
            host.sent += len(events)
            batches.append(Batch(self._job, label, [chunk], [], host.origin, goodbye))
        return batches

    def _run(self, exporter: Exporter) -> None:
        reported: str | None = None
        while not self._stopped.is_set():
            trouble = self._scrape(exporter)
            if trouble and not reported:
                log.warning("scraping %s: %s; trying on", exporter, printable(trouble))
            elif reported and not trouble:
                log.info("scraping %s works again", exporter)
            reported = trouble
            self._stopped.wait(self._settings.scrape_s)

    def _scrape(self, exporter: Exporter) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            text = plain(exporter.fetch())
        except http.client.HTTPException:
            return "its answer is not complete HTTP"
        except (OSError, ValueError) as error:
            return getattr(error, "strerror", None) or str(error)
        health, ts = self._health[exporter], time.time_ns()
        known = health.readings
        found, facts, trouble = _readings(text, health, ts)
        self._tell(exporter, facts)
        readings = self._ours(found)
        if len(readings) > MAX_READINGS or len({reading.host for reading in readings}) > MAX_HOSTS:
            return f"over {MAX_READINGS:,} readings or {MAX_HOSTS:,} hosts: scrape each node apart"
        if not readings:
            lack = None if health.readings > known else NO_METRIC
            return trouble or (f"no GPU is labelled for {self._origin.pod}" if found else lack)
        with self._lock:
            self._unsent[exporter] = ts, readings
        return trouble

    def _tell(self, exporter: Exporter, facts: list[Fact]) -> None:
        one_host = len({fact.host for fact in facts if fact.host}) <= 1
        all_here = one_host and self._serves_this_node(exporter)
        for source, label, event in facts:
            host = label or _host_of(exporter)
            here = all_here or self._identity.is_here(host)
            self.feed.add(source, host, self._origin if here else self._identity.elsewhere, event)

    def _ours(self, readings: list[Reading]) -> list[Reading]:
        """Where an exporter labels pods, a GPU without the label belongs to none."""
        pod, namespace = self._origin.pod, self._origin.namespace
        if not pod or not any(reading.pod for reading in readings):
            return readings
        return [
            reading
            for reading in readings
            if reading.pod == pod and (not namespace or reading.namespace in (None, namespace))
        ]


class NodeScraper(Scraper):
    """Scrapes once for a whole node, and gives each traced pod what its sidecar would take."""

    def __init__(self, settings: Settings, clock: Callable[[], int] = time.monotonic_ns) -> None:
        super().__init__(replace(settings, pod=None, job_labels=None), tailing=True, clock=clock)
        self._pods: dict[Origin, Scraper] = {}
        self._heard_ns: dict[Origin, int] = {}
        self._leaving: set[Origin] = set()

    def notice(self, batches: Iterable[Batch]) -> None:
        if not self._exporters:
            return
        with self._lock:
            for batch in batches:
                origin = batch.origin
                if batch.goodbye:
                    self._leaving.add(origin)
                    continue
                if origin not in self._pods:
                    settings = replace(self._settings, pod=origin.pod, namespace=origin.namespace)
                    self._pods[origin] = Scraper(settings, tailing=True, clock=self._clock)
                self._pods[origin].notice([batch])
                self._heard_ns[origin] = self._clock()

    def poll(self, goodbye: bool = False) -> list[Batch]:
        batches = []
        with self._lock:
            unsent, self._unsent = self._unsent, {}
            leaving, self._leaving = self._leaving, set()
            for origin, pod in list(self._pods.items()):
                for exporter, (ts, readings) in unsent.items():
                    pod._unsent[exporter] = ts, pod._ours(readings)
                batches += pod.poll(goodbye or origin in leaving)
                if origin in leaving or self._clock() - self._heard_ns[origin] > JOB_WAIT_NS:
                    del self._pods[origin], self._heard_ns[origin]
        return batches


def _host_of(exporter: Exporter) -> str:
    """For readings that name none."""
    return name(socket.gethostname() if _THIS_MACHINE.fullmatch(exporter.host) else exporter.host)


def _readings(text: str, health: Health, ts: int) -> tuple[list[Reading], list[Fact], str | None]:
    """The readings and the node facts in an answer, and what is wrong with its first bad line."""
    readings, facts, trouble = [], [], None
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            if reading := parse(line):
                readings.append(reading)
            facts += health.read(line, ts)
        except ValueError as error:
            trouble = trouble or f"skipped line {number}: {name(str(error))}"
    return readings, facts, trouble
