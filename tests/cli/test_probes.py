"""A worker's /healthz and /readyz."""

import http.client
import signal
import socket
import sys

import pytest

from lab.processes import wait_until
from rankwatch.cli.probes import answering_probes
from rankwatch.errors import SettingsError
from scripts.localservices import Redis, free_port

# An impatient worker, whose event loop blocks on SIGUSR1. Its watchdog does not end it.
BLOCKING_WORKER = """
import signal, threading
from rankwatch.cli.commands import worker
from rankwatch.streams.agents import watchdog, worker as member

member.Watchdog = lambda patience_s: watchdog.Watchdog(6, lambda reason: None)
signal.signal(signal.SIGUSR1, lambda *_: threading.Event().wait())
worker.command()
"""


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode().strip()
    except ConnectionRefusedError:
        return None
    finally:
        connection.close()


def test_only_the_workers_own_fault_fails_healthz(kafka, prefix, spawn, tmp_path):
    port, redis = free_port(), Redis(tmp_path)
    env = {
        "RANKWATCH_KAFKA": kafka.address,
        "RANKWATCH_REDIS": redis.url,
        "RANKWATCH_PREFIX": prefix,
        "RANKWATCH_PARTITIONS": 1,
        "RANKWATCH_SNAPSHOT_S": 0.5,
        "RANKWATCH_HEALTH_LISTEN": f"127.0.0.1:{port}",
    }
    worker = spawn(env=env, program=[sys.executable, "-c", BLOCKING_WORKER])

    def await_answer(path, *answer):
        wait_until(lambda: get(port, path) == answer, what=f"{answer} from {path}")

    await_answer("/healthz", 200, "ok")
    assert get(port, "/readyz") == (503, "it waits for Kafka and Redis")
    with redis:
        await_answer("/readyz", 200, "ok")
    await_answer("/readyz", 503, "it cannot write to Redis")
    assert get(port, "/healthz") == (200, "ok")

    worker.send_signal(signal.SIGUSR1)
    await_answer("/healthz", 503, "its event loop is blocked")
    assert get(port, "/readyz") == (503, "its event loop is blocked")


def test_a_silent_client_holds_up_no_probe():
    port = free_port()
    with answering_probes(str(port)), socket.create_connection(("127.0.0.1", port)):
        assert get(port, "/healthz?verbose") == (200, "ok")
        assert get(port, "/")[0] == 404
    assert get(port, "/healthz") is None


def test_an_unusable_address_names_the_setting():
    taken = f"127.0.0.1:{free_port()}"
    with answering_probes(taken):
        for listen in (taken, "http://127.0.0.1"):
            with pytest.raises(SettingsError, match="HEALTH_LISTEN"), answering_probes(listen):
                pass
