"""A worker's `/healthz` and `/readyz`, answered by threads so that a blocked loop is reported."""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Protocol

from rankwatch.errors import SettingsError
from rankwatch.sinks.web.address import Address

log = logging.getLogger(__name__)

_MAX_CLIENTS = 64


class Subject(Protocol):
    """Each answer is a reason, or None if all is well. They are asked from other threads."""

    def why_stalled(self) -> str | None: ...

    def why_unready(self) -> str | None: ...


class Probes:
    """Alive and not ready, until there is a `subject`."""

    subject: Subject | None = None
    why_waiting = "it waits for Kafka and Redis"

    def answer(self, path: str) -> tuple[HTTPStatus, str]:
        if path == "/healthz":
            reason = self.subject.why_stalled() if self.subject else None
        elif path == "/readyz":
            reason = self.subject.why_unready() if self.subject else self.why_waiting
        else:
            return HTTPStatus.NOT_FOUND, "there are only /healthz and /readyz"
        return (HTTPStatus.SERVICE_UNAVAILABLE, reason) if reason else (HTTPStatus.OK, "ok")


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = 5

    def do_GET(self) -> None:
        status, text = self.server.probes.answer(self.path.partition("?")[0])
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds."""


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: Address, probes: Probes) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.probes = probes
        self._seats = threading.Semaphore(_MAX_CLIENTS)
        super().__init__((address.host, address.port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._seats.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._seats.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a probe went unanswered", exc_info=True)


@contextmanager
def answering_probes(listen: str | None) -> Iterator[Probes]:
    """Opens no port where `listen` is None."""
    probes = Probes()
    if not listen:
        yield probes
        return
    address, server = _bind(listen, probes)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        log.info("answering probes on %s", Address(address.host, server.server_address[1]))
        try:
            yield probes
        finally:
            server.shutdown()


def _bind(listen: str, probes: Probes) -> tuple[Address, _Server]:
    try:
        address = Address.parse(listen)
        return address, _Server(address, probes)
    except (SettingsError, OSError) as error:
        why = error.strerror if isinstance(error, OSError) else "malformed"
        raise SettingsError(
            f"cannot answer probes on {listen!r} ({why}): "
            "set RANKWATCH_HEALTH_LISTEN to a free HOST:PORT, such as 0.0.0.0:8081"
        ) from None
