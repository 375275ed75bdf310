import logging
import socket

import pytest

from lab.processes import wait_until
from rankwatch.batches import Batch, Chunk, Origin
from rankwatch.errors import SettingsError
from rankwatch.events import Meta
from rankwatch.producers.scrape import scraper as module
from rankwatch.producers.scrape.scraper import JOB_WAIT_NS, NodeScraper, Scraper
from rankwatch.settings import Settings
from rankwatch.units import SECOND
from tests.support.telemetry import FakeExporter, tensor


class Rig:
    """A scraper of one local exporter, on a clock that is moved by hand."""

    def __init__(self, exporter):
        self.exporter, self.now_ns = exporter, 0

    def start(self, tailing=False, **settings):
        settings = Settings(scrape=f"{self.exporter.url}?token=secret", scrape_s=0.01, **settings)
        self.scraper = Scraper(settings, tailing, lambda: self.now_ns)
        self.scraper.start()

    def news(self):
        return wait_until(lambda: [b for b in self.scraper.poll() if b.chunks[0].events])

    def await_scrapes(self):
        asked = len(self.exporter.requests)
        wait_until(lambda: len(self.exporter.requests) > asked + 2)


@pytest.fixture
def rig():
    with FakeExporter(tensor(0.5) + tensor(0.25, gpu=1)) as exporter:
        rig = Rig(exporter)
        yield rig
        rig.scraper.close()


def test_readings_are_numbered_and_belong_to_their_host(rig):
    rig.exporter.body += b'XPU_TIMER_COMMON_HANG{local_rank="0"} 0\n'
    rig.start(job="llama", node="gpu-7")
    first, second = rig.news(), rig.news()
    assert [batch.host for batch in first] == ["node-1", socket.gethostname()]
    assert (first[0].job, first[0].origin.node) == ("llama", "gpu-7")
    chunk = second[0].chunks[0]
    assert [(gauge.device, gauge.value) for gauge in chunk.events] == [("0", 0.5), ("1", 0.25)]
    assert (chunk.first, chunk.meta) == (2, first[0].chunks[0].meta)


def test_heartbeats_go_on_while_the_exporter_hangs_and_old_readings_stop_the_clock(rig):
    rig.start()
    rig.news()
    rig.exporter.answering.clear()

    def heartbeat():
        rig.now_ns += SECOND
        (batch,) = rig.scraper.poll()
        return batch.chunks[0]

    assert wait_until(lambda: heartbeat().idle_ns)
    rig.now_ns += 60 * SECOND
    stale = wait_until(lambda: (chunk := heartbeat()).behind and chunk)
    assert (stale.events, stale.idle_ns) == ([], 0)
    assert rig.scraper.poll(goodbye=True)[0].goodbye


def test_hosts_past_the_limit_are_logged_once(rig, caplog, monkeypatch):
    monkeypatch.setattr(module, "MAX_HOSTS", 1)
    rig.start()
    rig.news()
    rig.exporter.body = tensor(0.5, labels='Hostname="node-2"')
    for _ in range(2):
        rig.await_scrapes()
        assert [batch.host for batch in rig.scraper.poll()] == ["node-1"]
    assert caplog.text.count("further ones are left out") == 1


def test_only_the_gpus_of_its_own_pod_count(rig):
    owners = ['pod="a",namespace="n"', 'pod="b",namespace="n"', 'pod="a",namespace="m"', 'pod=""']
    rig.exporter.body = b"".join(tensor(0.5, gpu, owner) for gpu, owner in enumerate(owners))
    rig.start(pod="a", namespace="n")
    assert [gauge.device for gauge in rig.news()[0].chunks[0].events] == ["0"]


def test_on_a_node_each_traced_pod_gets_its_gpus_until_it_goes(rig):
    labels = (f'pod="{pod}",namespace="n"' for pod in "abc")
    rig.exporter.body = b"".join(tensor(0.5, gpu, owner) for gpu, owner in enumerate(labels))
    rig.scraper = NodeScraper(Settings(scrape=rig.exporter.url, scrape_s=0.01, pod="own"))
    rig.scraper.start()
    chunks = [Chunk(Meta(0, 1), "file", 0)]
    traced = [Batch(f"n/{pod}", pod, chunks, origin=Origin(None, pod, "n")) for pod in "ab"]
    rig.scraper.notice(traced)
    devices = {batch.job: [g.device for g in batch.chunks[0].events] for batch in rig.news()}
    assert devices == {"n/a": ["0"], "n/b": ["1"]}
    traced[0].goodbye = True
    rig.scraper.notice(traced)
    assert [batch.job for batch in rig.scraper.poll() if batch.goodbye] == ["n/a"]
    assert [batch.job for batch in rig.news()] == ["n/b"]


def test_the_job_is_that_of_the_traces(rig):
    rig.start(tailing=True)
    rig.await_scrapes()
    assert rig.scraper.poll() == []
    rig.now_ns += JOB_WAIT_NS
    assert rig.news()[0].job == "default"
    ages = {"old": 3600 * SECOND, "llama": 0, "older": 7200 * SECOND}
    rig.scraper.notice(
        Batch(job, "node-1", [Chunk(Meta(0, 1), "file", 0, age_ns=age)])
        for job, age in ages.items()
    )
    farewell = rig.scraper.poll()[0]
    assert (farewell.job, farewell.goodbye) == ("default", True)
    assert rig.news()[0].job == "llama"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, "HTTP 302"),
        ({"headers": {"Content-Length": 900}}, "cut short"),
        ({"body": tensor(0) * 100}, "its answer is over"),
        ({"body": b"up 1\n"}, "no reading of tensor activity"),
        ({"body": tensor("0,5")}, "skipped line 1"),
    ],
)
def test_a_failure_is_logged_once_and_yields_nothing(rig, caplog, monkeypatch, fault, cause):
    monkeypatch.setattr("rankwatch.producers.scrape.exporter.MAX_RESPONSE_BYTES", 1000)
    caplog.set_level(logging.WARNING, "rankwatch")
    vars(rig.exporter).update(fault)
    rig.start()
    rig.await_scrapes()
    address = rig.exporter.url.split("/")[2]
    (message,) = (message for message in caplog.messages if address in message)
    assert cause in message and "secret" not in message
    assert rig.scraper.poll() == []
    assert set(rig.exporter.requests) == {"/metrics?token=secret"}


@pytest.mark.parametrize(
    "url", ["gpu:9400", "file:///metrics", "http://u:secret@gpu/", "http://gpu:x/", "http://["]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(SettingsError, match="URL 2 to scrape is malformed") as refusal:
        Scraper(Settings(scrape=f"http://gpu:9400,{url}"), tailing=False)
    assert "secret" not in str(refusal.value)


def test_readings_of_other_hosts_do_not_get_this_node(rig):
    rig.exporter.body = b"".join(
        b'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{gpu="0",Hostname="%s"} 0.5\n' % host
        for host in (b"gpu-0", b"gpu-1")
    )
    rig.start(node="gpu-0")
    assert {b.host: b.origin.node for b in rig.news()} == {"gpu-0": "gpu-0", "gpu-1": None}
