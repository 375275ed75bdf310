"""The address of a GPU exporter, and one bounded request to it."""

import http.client
import re
import time
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

from rankwatch.errors import SettingsError

MAX_RESPONSE_BYTES = 8 << 20
TIMEOUT_S = 5
_VISIBLE_ASCII = re.compile(r"[!-~]+")


class Exporter(NamedTuple):
    secure: bool
    host: str
    port: int
    target: str

    @classmethod
    def at(cls, url: str, number: int) -> "Exporter":
        try:
            parts = urlsplit(url)
            secure = parts.scheme == "https"
            port = parts.port or (443 if secure else 80)
            usable = _VISIBLE_ASCII.fullmatch(url) and "@" not in parts.netloc
            if usable and parts.hostname and (secure or parts.scheme == "http"):
                query = f"?{parts.query}" if parts.query else ""
                return cls(secure, parts.hostname, port, (parts.path or "/metrics") + query)
        except ValueError:
            pass
        # The value is not quoted, since it may hold a password.
        raise SettingsError(
            f"URL {number} to scrape is malformed: write http://HOST:PORT/metrics, "
            "with no user or password"
        )

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"  # Its path and query may hold a token.

    def fetch(self) -> bytes:
        """Uses no proxy and follows no redirect, so only the named server is ever asked."""
        deadline = time.monotonic() + TIMEOUT_S
        connect = http.client.HTTPSConnection if self.secure else http.client.HTTPConnection
        with closing(connect(self.host, self.port, timeout=TIMEOUT_S)) as connection:
            connection.request("GET", self.target, headers={"Accept": "text/plain"})
            with connection.getresponse() as response:
                if response.status != http.client.OK:
                    raise ValueError(f"it answers HTTP {response.status}")
                body = bytearray()
                while piece := response.read1(1 << 16):
                    body += piece
                    if len(body) > MAX_RESPONSE_BYTES:
                        raise ValueError(f"its answer is over {MAX_RESPONSE_BYTES >> 20} MiB")
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                if response.length:
                    raise ValueError("its answer was cut short")
        return bytes(body)
