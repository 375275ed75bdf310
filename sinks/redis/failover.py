"""Follows Redis's primary when it changes, behind one address or through Sentinel."""

import ssl
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from rankwatch.errors import SettingsError

_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT_S = 1


class DemotedError(exceptions.ConnectionError):
    """The server is a replica. As a ConnectionError, it makes redis-py dial and try again."""


class FollowsPrimary(AbstractConnection):
    """Hangs up on a server that has become a replica, or has stopped answering.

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
            if not isinstance(error, exceptions.ReadOnlyError) and "-READONLY " not in str(error):
                raise
            await self.disconnect(nowait=True)
            await self.pool.disconnect(inuse_connections=False)
            raise DemotedError("it is a read only replica") from None


class SentinelPool(SentinelConnectionPool):
    """Closes its connections to the Sentinels when it is closed itself."""

    async def disconnect(self, inuse_connections: bool = True) -> None:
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
