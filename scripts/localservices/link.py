"""One address in front of a local server, like a Service or a slow network."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from scripts.localservices.server import HOST, free_port


class Link:
    """Forwards `port` to the loopback port `target`, which applies to new connections.

    Answers are held back for `delay_s`. Nothing crosses while `passing` is cleared.
    """

    def __init__(self, target: int) -> None:
        self.target = target
        self.delay_s = 0.0
        self.passing = threading.Event()
        self.passing.set()
        self.port = free_port()
        self._sockets = [socket.create_server((HOST, self.port))]

    def __enter__(self) -> "Link":
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._sockets[0].accept()
                try:
                    server = socket.create_connection((HOST, self.target))
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, server]
                self._forward(client, server, slow=False)
                self._forward(server, client, slow=True)

    def _forward(self, source: socket.socket, sink: socket.socket, slow: bool) -> None:
        held: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

        def read() -> None:
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    held.put((time.monotonic() + self.delay_s * slow, data))
            held.put((0, b""))

        def write() -> None:
            with suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for due, data in iter(held.get, (0, b"")):
                    time.sleep(max(0, due - time.monotonic()))
                    self.passing.wait()
                    sink.sendall(data)
            with suppress(OSError), sink:
                sink.shutdown(socket.SHUT_RDWR)

        for work in (read, write):
            threading.Thread(target=work, daemon=True).start()
