"""The response to one change of one incident: its notes, its marks, and then its restart."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from rankwatch.errors import ServiceError
from rankwatch.incidents import Action, Change
from rankwatch.security import RefusedError
from rankwatch.sinks.actions.actuator import Actuator, Scope, Target
from rankwatch.sinks.actions.notices import Notices
from rankwatch.sinks.actions.rules import allows
from rankwatch.sinks.delivery.troubles import Troubles, without_secrets
from rankwatch.sinks.redis.ledger import Ledger, Record, action_id
from rankwatch.sinks.redis.silences import Silences
from rankwatch.tasks import timeout

T = TypeVar("T")

MAX_TARGETS = 64
CALL_TIMEOUT_S = 60.0
BACKOFFS_S: tuple[float, ...] = (0.5, 1, 2, 4, 8, 15, 30)

_MAX_CHARS = 400


@dataclass(frozen=True)
class Means:
    """What all responses share."""

    actuators: Sequence[Actuator]
    ledger: Ledger
    notices: Notices
    silences: Silences
    troubles: Troubles
    dry_run: bool
    hold_turn: Callable[[], Awaitable[None]]


class _GaveUpError(Exception):
    pass


class Response:
    """Every step may be taken again, by any worker. `is_due` says if a scope is still wanted."""

    def __init__(self, means: Means, change: Change, is_due: Callable[[Scope], bool]) -> None:
        self._means, self._change, self._is_due = means, change, is_due
        self._incident = change.incident

    async def run(self) -> None:
        """Raises ServiceError while Redis is unreachable."""
        await _all(self._take("note"), self._repair())

    async def _repair(self) -> None:
        unmarked = await self._take("node")
        await self._take("restart", "its node could not be marked" if unmarked else None)

    async def _take(self, scope: Scope, refusal: str | None = None) -> bool:
        """Returns whether an action has failed."""
        actuators = [actuator for actuator in self._means.actuators if actuator.scope == scope]
        return any(await _all(*(self._take_kind(actuator, refusal) for actuator in actuators)))

    async def _take_kind(self, actuator: Actuator, refusal: str | None) -> bool:
        ledger = self._means.ledger
        # What a dead worker began comes first: the cluster may no longer name its target.
        earlier = [
            await self._carry_out(actuator, record)
            for record in await ledger.of_incident(self._incident)
            if (record.action.kind, record.action.dry_run) == (actuator.kind, self._means.dry_run)
        ]
        actions = [action for action in earlier if action.target]  # A failed look-up has none.
        if allows(self._change, actuator.scope) and self._is_due(actuator.scope):
            actions += await self._take_new(actuator, refusal)
        for record in await ledger.of_incident(self._incident):
            if record.action.state != "begun":
                await self._means.notices.announce(record)
        return any(action.state == "failed" for action in actions)

    async def _take_new(self, actuator: Actuator, refusal: str | None) -> list[Action]:
        try:
            targets = list(await self._ask(actuator, lambda: actuator.targets(self._incident)))
        except _GaveUpError as error:
            return [(await self._admit(actuator, Target(""), "failed", str(error))).action]
        if (excess := len(targets) - MAX_TARGETS) > 0:
            targets[MAX_TARGETS:] = [Target(f"{excess:,} more", "there are too many")]
        if any(s.matches(self._incident.job) for s in await self._means.silences.active()):
            refusal = "the job is silenced"
        actions = []
        for target in targets:
            if not self._is_due(actuator.scope):
                break
            why_not = target.refusal or refusal
            state = "refused" if why_not else "dry_run" if self._means.dry_run else "begun"
            record = await self._admit(actuator, target, state, why_not or "")
            actions.append(await self._carry_out(actuator, record))
        return actions

    async def _admit(self, actuator: Actuator, target: Target, state: str, detail: str) -> Record:
        incident, dry_run = self._incident, self._means.dry_run
        action = Action(
            id=action_id(incident, actuator.kind, target.name, dry_run),
            kind=actuator.kind,
            target=target.name[:_MAX_CHARS],
            job=incident.job,
            incident=incident.id,
            state=state,
            at_ns=time.time_ns(),
            detail=detail[:_MAX_CHARS],
            dry_run=dry_run,
            ref=target.ref,
        )
        record = Record(action, incident, self._change.revision)
        return await self._means.ledger.admit(record, actuator.scope)

    async def _carry_out(self, actuator: Actuator, record: Record) -> Action:
        action, ledger = record.action, self._means.ledger
        if action.state != "begun":
            return action

        async def act() -> str | None:
            if actuator.scope == "restart" and not self._is_due("restart"):
                raise RefusedError("no longer due; an interrupted try may have taken effect")
            return await actuator.act(action, self._incident)

        try:
            detail = await self._ask(actuator, act) or ""
            state = "refused" if detail else "done"
        except _GaveUpError as error:
            state, detail = "failed", str(error)
        detail = detail[:_MAX_CHARS]
        stored = await ledger.move(record, state, detail) or await ledger.get(action.id) or record
        if stored.action.state == "undone":  # A person was quicker than the cluster.
            with suppress(_GaveUpError):
                await self._ask(actuator, lambda: actuator.undo(action))
        return stored.action

    async def _ask(self, actuator: Actuator, call: Callable[[], Awaitable[T]]) -> T:
        """Repeats a call to the cluster until it works, or raises _GaveUpError."""
        for backoff_s in (0, *BACKOFFS_S):
            await asyncio.sleep(backoff_s)
            await self._means.hold_turn()
            try:
                async with timeout(CALL_TIMEOUT_S):
                    return await call()
            except asyncio.TimeoutError:
                reason = f"no answer in {CALL_TIMEOUT_S:.0f} s"
            except Exception as error:
                reason = without_secrets(error)
                if isinstance(error, RefusedError) or not isinstance(error, ServiceError):
                    break
            self._means.troubles.warn_once(f"the action {actuator.kind} is held up: {reason}")
        raise _GaveUpError(reason)


async def _all(*jobs: Awaitable[T]) -> list[T]:
    """Like `gather`, but an error leaves none of them running."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
