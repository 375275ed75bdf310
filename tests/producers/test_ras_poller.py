"""RAS as a live source, against a local server."""

import pytest

from rankwatch.errors import SettingsError
from rankwatch.producers.ras import client, poller
from rankwatch.producers.ras.client import Address
from rankwatch.producers.ras.poller import Poller
from rankwatch.settings import Settings
from rankwatch.streams.offline import Offline
from tests.support.ras import Server, answer, communicator, sample

HOSTS = 64


@pytest.fixture
def server():
    with Server() as server:
        yield server


def test_sidecars_of_one_job_leave_the_asking_to_one_and_the_next_takes_over(server, monkeypatch):
    def ask_all(**trouble):
        counts = dict.fromkeys(range(HOSTS), 3)
        server.reply = answer(communicator(1, counts, host=lambda rank: f"h{rank}", **trouble))
        queries, publishers = 0, []
        for number, sidecar in enumerate(sidecars):
            monkeypatch.setattr(poller, "is_local", f"h{number}".__eq__)
            queries += 1 / sidecar.ask()
            publishers += [number] if sidecar.poll("job") else []
        return queries, publishers

    sidecars = [Poller(Settings(ras=server.address), one_of_many=True) for _ in range(HOSTS)]
    queries, publishers = ask_all()
    assert queries < 3 and publishers == [0]
    assert ask_all(silent=[0])[1] == [1]


def test_with_the_text_form_the_first_pod_publishes(server):
    server.reply = sample("rank2-killed.txt")
    for pod, publishes in ("train-0-x7k2p", True), ("train-2-b9q4z", False):
        sidecar = Poller(Settings(ras=server.address, pod=pod), one_of_many=True)
        sidecar.ask()
        assert bool(sidecar.poll("job")) == publishes


def test_two_producers_of_one_job_make_one_incident(server):
    server.reply = sample("rank2-killed.json")
    settings = Settings(ras=server.address, stall_min_s=0.001)
    offline, producers = Offline(settings.rules_for), [Poller(settings), Poller(settings)]
    for second, producer in enumerate(producers * 3):
        producer.ask()
        offline.feed(second * 10**9, producer.poll("job"))
    [report] = offline.finish()
    assert [incident.culprits for incident in report.status.incidents] == [[2]]
    assert report.status.attempt == 0


def test_a_job_whose_ras_has_gone_gets_one_goodbye():
    with Server(sample("rank1-behind.json")) as server:
        producer = Poller(Settings(ras=server.address))
        producer.ask()
        assert not producer.poll("job")[0].goodbye
        server.shutdown()
        server.socket.shutdown(2)  # It refuses from now on, and keeps its port.
        producer.ask(), producer.ask()
        assert producer.poll("job")[0].goodbye
        assert producer.poll("job") == []


@pytest.mark.parametrize(
    ("reply", "reason"), [(b"HTTP/1.1 400\r\n", "not that of"), (b"x" * 200_000, "is over")]
)
def test_a_wrong_or_endless_answer_is_refused(server, monkeypatch, reply, reason):
    monkeypatch.setattr(client, "MAX_ANSWER_BYTES", 100_000)
    server.reply = reply
    with pytest.raises(ValueError, match=reason):
        Address.parse(server.address).ask()


def test_a_frozen_server_times_out(server, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_S", 0.05)
    server.shutdown()
    with pytest.raises(TimeoutError):
        Address.parse(server.address).ask()


@pytest.mark.parametrize("text", ["true", "host", "host:0", "host:70000", "http://host:1", ":1"])
def test_a_malformed_address_is_a_settings_error(text):
    with pytest.raises(SettingsError, match="HOST:PORT"):
        Poller(Settings(ras=text))
