"""Logs what goes wrong around one sink, without flooding the log or leaking a secret."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import TypeVar

from rankwatch.errors import RankwatchError
from rankwatch.tasks import timeout
from rankwatch.text import printable

log = logging.getLogger(__name__)

T = TypeVar("T")

_BEST_EFFORT_TIMEOUT_S = 2.0
_MAX_REMEMBERED = 32


class Troubles:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def warn_once(self, trouble: str) -> None:
        if trouble not in self._logged:
            log.warning("%s", printable(trouble))
            if len(self._logged) >= _MAX_REMEMBERED:
                self._logged.clear()
            self._logged.add(trouble)

    def clear(self) -> None:
        """Call it when the sink works again, so that a trouble that returns is logged again."""
        self._logged.clear()

    async def best_effort(self, work: Awaitable[T], what: str) -> T | None:
        """Runs Redis work that an alert can do without. A failure is logged, and gives None."""
        try:
            async with timeout(_BEST_EFFORT_TIMEOUT_S):
                return await work
        except (RankwatchError, asyncio.TimeoutError) as error:
            self.warn_once(f"cannot {what}: {str(error) or 'Redis does not answer'}")
            return None


def without_secrets(error: Exception) -> str:
    """A library's error may quote a URL or a token, so only its type is given."""
    if isinstance(error, RankwatchError):
        return str(error)
    return f"internal error ({type(error).__name__}): please report it"
