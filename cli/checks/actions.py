"""Checks that the configured actions have their rights."""

import asyncio

from rankwatch.cli.checks.finding import PATIENCE_S, Finding, failure
from rankwatch.errors import RankwatchError, ServiceError
from rankwatch.settings import Settings
from rankwatch.sinks.actions.actuator import Actuator, Checkable
from rankwatch.sinks.actions.kinds import configured_actuators
from rankwatch.sinks.actions.rules import is_dry
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.ledger import Ledger
from rankwatch.tasks import timeout


async def look(settings: Settings) -> list[Finding]:
    try:
        actuators = configured_actuators(settings)
    except RankwatchError as error:
        return [failure("actions", error)]
    findings = await asyncio.gather(*(_rights(each, is_dry(settings)) for each in actuators))
    return findings + (await _breaker(settings) if actuators and settings.redis else [])


async def _rights(actuator: Actuator, dry_run: bool) -> Finding:
    check, mode = f"actions.{actuator.kind}", " for a dry run" if dry_run else ""
    if not isinstance(actuator, Checkable):
        return Finding(check, "skipped", f"configured{mode}; its rights cannot be tested")
    try:
        async with timeout(PATIENCE_S):
            problem = await actuator.check()
    except asyncio.TimeoutError:
        problem = f"no answer in {PATIENCE_S} s: check the network to the cluster"
    except RankwatchError as error:
        return failure(check, error)
    if problem:
        return failure(check, ServiceError(problem))
    return Finding(check, "ok", f"has its rights{mode}")


async def _breaker(settings: Settings) -> list[Finding]:
    try:
        async with connect(settings) as client:
            trips = await Ledger(client, settings).trips()
    except RankwatchError:
        return []  # The check of Redis reports it.
    fix = "look at `rankwatch actions`, and then run `rankwatch actions reset`"
    return [
        Finding("actions.breaker", "warning", f"tripped by {trip.detail}", fix)
        for trip in trips
        if trip.dry_run == is_dry(settings)
    ]
