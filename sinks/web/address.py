"""Where the server listens."""

import ipaddress
import re
from dataclasses import dataclass

from rankwatch.errors import SettingsError

DEFAULT_LISTEN = "127.0.0.1:8080"

_FORM = re.compile(r"(?:(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})")


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, listen: str) -> "Address":
        """Without a host it is loopback, so that nothing is opened to the network by omission."""
        found = _FORM.fullmatch(listen.strip())
        if not found or int(found["port"]) > 65535:
            raise SettingsError(
                f"cannot listen on {listen!r}: write --listen or RANKWATCH_LISTEN as HOST:PORT, "
                f"such as {DEFAULT_LISTEN}, 0.0.0.0:8080 or [::1]:8080"
            )
        return cls(found["v6"] or found["host"] or "127.0.0.1", int(found["port"]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
