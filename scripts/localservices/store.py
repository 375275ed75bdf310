"""Redis, from redis-server."""

from collections.abc import Sequence
from pathlib import Path

from scripts import fetch
from scripts.localservices.server import HOST, Server


class Redis(Server):
    """Keeps its data across `stop` and `kill`; `--appendonly no` makes a restart wipe it.

    `arguments` follow the defaults on the command line, so they win. They are read at each start.
    """

    name = "redis"
    ready_line = "Ready to accept connections"

    def __init__(self, folder: Path | None = None, *, arguments: Sequence[str] = ()) -> None:
        super().__init__(folder)
        self.arguments = list(arguments)

    @property
    def url(self) -> str:
        return f"redis://{HOST}:{self.port}/0"

    def _prepare(self) -> list[str]:
        return [
            fetch.program("redis-server"),
            *("--bind", HOST, "--port", str(self.port)),
            *("--save", "", "--appendonly", "yes", "--appendfsync", "no"),
            *self.arguments,
        ]


class Sentinel(Server):
    """A Sentinel that watches `watched` under the name `primary`, and fails over by itself."""

    name = "sentinel"
    ready_line = "+monitor"
    primary = "Main"

    def __init__(self, watched: Redis) -> None:
        super().__init__()
        (self.folder / "sentinel.conf").write_text(
            f"bind {HOST}\nport {self.port}\n"
            f"sentinel monitor {self.primary} {HOST} {watched.port} 1\n"
            f"sentinel down-after-milliseconds {self.primary} 1000\n"
            f"sentinel failover-timeout {self.primary} 5000\n"
        )

    def _prepare(self) -> list[str]:
        return [fetch.program("redis-server"), "sentinel.conf", "--sentinel"]
