"""Thresholds per job pattern, kept in Redis so that they change without a restart."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec
from redis.asyncio import Redis

from rankwatch import job_rules
from rankwatch.errors import FormatError, ServiceError, SettingsError
from rankwatch.job_rules import MAX_PATTERNS, Override, RuleBook
from rankwatch.rules import Rules
from rankwatch.settings import Settings
from rankwatch.sinks.redis import layout
from rankwatch.sinks.redis.connection import service_errors
from rankwatch.text import printable

log = logging.getLogger(__name__)

VERSION = 1
REFRESH_S = 2.0

_Values = dict[str, object]


class _Stored(msgspec.Struct):
    v: int
    rules: Any = None


class Overrides:
    """The settings' thresholds, under their `job_rules`, under the patterns stored in Redis."""

    def __init__(self, client: Redis, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._key = layout.Keys(settings).rules
        self._fields: dict[bytes, bytes] = {}
        self.book = RuleBook(settings, settings.overrides)
        self.stored: list[Override] = []
        """As of the last load, weakest first."""
        self.problems: list[str] = []
        """One for each stored pattern that could not be used."""

    def rules_for(self, job: str) -> Rules:
        """Does no I/O, and never raises."""
        return self.book.rules_for(job)

    async def load(self) -> bool:
        """Reads Redis, and says whether anything changed. Raises ServiceError."""
        with service_errors(self._client):
            fields: Any = await self._client.hgetall(self._key)
        if fields == self._fields:
            return False
        usable, problems = [], []
        for pattern, data in sorted(fields.items())[:MAX_PATTERNS]:
            try:
                usable.append(self._decode(pattern.decode(errors="replace"), data))
            except FormatError as error:
                problems.append(str(error))
        if len(fields) > MAX_PATTERNS:
            problems.append(f"{self._key} holds more than {MAX_PATTERNS} patterns: unset some")
        self._fields, self.problems = fields, problems
        self.stored = job_rules.by_specificity(usable)
        self.book = RuleBook(self._settings, [*self._settings.overrides, *self.stored])
        return True

    async def refresh(self) -> None:
        """Loads if Redis answers. In an outage, the thresholds last read stay in force."""
        try:
            changed = await self.load()
        except ServiceError as error:
            log.debug("keeping the thresholds last read: %s", error)
            return
        if changed:
            log.info("patterns with thresholds in Redis: %d", len(self.stored))
            for problem in self.problems:
                log.warning("%s", printable(problem))

    async def refresh_forever(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(REFRESH_S)

    async def set(self, pattern: str, values: Mapping[str, object]) -> Mapping[str, float]:
        """Adds to the pattern's thresholds, and returns them all."""
        _checked(pattern, values)
        return await self._edit(pattern, lambda old: old | dict(values))

    async def unset(self, pattern: str, keys: Collection[str] = ()) -> Mapping[str, float]:
        """Removes the keys, or with none the pattern, and returns what is left."""
        if not keys:
            with service_errors(self._client):
                if not await self._client.hdel(self._key, _field(pattern)):
                    raise SettingsError(f"nothing is set for {pattern}: see `rankwatch rules`")
            return {}

        def without(old: _Values) -> _Values:
            for key in keys:
                if key not in old:
                    raise SettingsError(f"{key} is not set for {pattern}: see `rankwatch rules`")
            return {key: value for key, value in old.items() if key not in keys}

        return await self._edit(pattern, without)

    async def _edit(
        self, pattern: str, change: Callable[[_Values], _Values]
    ) -> Mapping[str, float]:
        field = _field(pattern)

        async def attempt(pipe: Any) -> Mapping[str, float]:
            data = await pipe.hget(self._key, field)
            old: _Values = dict(self._decode(pattern, data).values) if data else {}
            values = _checked(pattern, change(old)).values
            if not data and await pipe.hlen(self._key) >= MAX_PATTERNS:
                raise SettingsError(f"{MAX_PATTERNS} patterns are set already: unset one first")
            pipe.multi()
            if values:
                pipe.hset(self._key, field, layout.encode(_Stored(VERSION, values)))
            else:
                pipe.hdel(self._key, field)
            return values

        with service_errors(self._client):
            values: Any = await self._client.transaction(
                attempt, self._key, value_from_callable=True
            )
        return dict(values)

    def _decode(self, pattern: str, data: bytes) -> Override:
        try:
            stored = msgspec.json.decode(data, type=_Stored)
            if stored.v > VERSION:
                raise ValueError(f"they have version {stored.v}, from a newer release")
            return job_rules.override(pattern, msgspec.convert(stored.rules, _Values))
        except (msgspec.DecodeError, ValueError) as error:
            raise FormatError(
                f"the thresholds for {pattern} in {self._key} are not applied ({error}): "
                "upgrade rankwatch, or unset the pattern and set it again"
            ) from None


def _field(pattern: str) -> bytes:
    try:
        return pattern.encode()
    except UnicodeEncodeError:  # Replaced by `?`, such a byte would match any character.
        raise SettingsError("the pattern is not UTF-8: retype it") from None


def _checked(pattern: str, values: Mapping[str, object]) -> Override:
    try:
        return job_rules.override(pattern, values)
    except ValueError as error:
        raise SettingsError(str(error)) from None
