"""Follows Redis's primary when it changes, behind one address or through Sentinel."""

import ssl
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from rankwatch.errors import SettingsError

_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT_S = 1
_ASK_S = 1


class DemotedError(exceptions.ConnectionError):
    """The server is a replica. As a ConnectionError, it makes redis-py dial and try again."""


class FollowsPrimary(AbstractConnection):
    """Hangs up on a server that has become a replica, cannot write its disk, or does not answer.

    The pool's idle connections lead to the same server. They are closed too, or each would have to
    fail in its turn.
    """

    pool: ConnectionPool

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().read_response(*arguments, **options)
        except exceptions.TimeoutError:
            await self.pool.disconnect(inuse_connections=False)
            raise
        except exceptions.ResponseError as error:
            # Before Redis 7, a script wraps the refusal in an error of its own.
            is_replica = isinstance(error, exceptions.ReadOnlyError) or "-READONLY " in str(error)
            if is_replica or "MISCONF " in str(error):
                await self.disconnect(nowait=True)
                await self.pool.disconnect(inuse_connections=False)
            if is_replica:
                raise DemotedError("it is a read only replica") from None
            raise


class SentinelPool(SentinelConnectionPool):
    """Asks the Sentinels for the primary every second, and not only when it dials.

    A deposed primary takes writes until a Sentinel gets through to it, and they are then lost.
    """

    _ask_at = 0.0

    async def ensure_connection(self, connection: Any) -> None:
        if connection.is_connected:
            await self._look_for_primary()
            if (connection.host, connection.port) != self.master_address:
                await connection.disconnect(nowait=True)
        await super().ensure_connection(connection)

    async def _look_for_primary(self) -> None:
        if time.monotonic() < self._ask_at:
            return
        began = time.monotonic()
        self._ask_at = began + _ASK_S
        with suppress(MasterNotFoundError):  # The primary may be well, and the Sentinels not.
            await self.get_master_address()  # type: ignore[no-untyped-call]
        # Silent Sentinels may hold commands up for a tenth of the time, and no more.
        self._ask_at = began + max(_ASK_S, 10 * (time.monotonic() - began))

    async def disconnect(self, inuse_connections: bool = True) -> None:
        """Closes the connections to the Sentinels too, when the whole pool is closed."""
        await super().disconnect(inuse_connections)
        if inuse_connections:
            await self.sentinel_manager.aclose()


def sentinels(
    addresses: str, password: str | None, tls: ssl.SSLContext | None, connection_class: type
) -> Sentinel:
    """A client of the Sentinels at `addresses`. `connection_class` takes `tls`, if that is set."""
    options: dict[str, Any] = {
        "password": password,
        "socket_connect_timeout": _SENTINEL_TIMEOUT_S,
        "socket_timeout": _SENTINEL_TIMEOUT_S,
        "retry": Retry(NoBackoff(), 1, supported_errors=(exceptions.ConnectionError,)),
    }
    hosts = [_address(text.strip()) for text in addresses.split(",")]
    manager = Sentinel(hosts, sentinel_kwargs=options)  # type: ignore[no-untyped-call]
    secured = options | {"tls": tls} if tls else options
    for client, (host, port) in zip(manager.sentinels, hosts, strict=True):
        client.connection_pool = ConnectionPool(connection_class, host=host, port=port, **secured)
    return manager


def _address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and "@" not in text:
            return parts.hostname, parts.port or _SENTINEL_PORT
    except ValueError:
        pass
    # The value is not quoted, since a URL given by mistake may hold a password.
    raise SettingsError(
        "RANKWATCH_REDIS_SENTINELS is malformed: write host:port,... with no scheme"
    )
