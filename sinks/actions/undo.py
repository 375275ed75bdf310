"""What a person may do about actions: undo one, and reset the breaker."""

from msgspec.structs import replace
from redis.asyncio import Redis

from rankwatch.errors import RankwatchError
from rankwatch.incidents import BREAKER, Action
from rankwatch.settings import Settings
from rankwatch.sinks.actions.kinds import configured_actuators
from rankwatch.sinks.actions.notices import Notices
from rankwatch.sinks.redis.ledger import Ledger


async def undo(client: Redis, settings: Settings, name: str) -> Action:
    """Raises RankwatchError if it cannot be undone. Its kind need not be configured any more."""
    ledger = Ledger(client, settings)
    record = await ledger.get(name)
    if record is None:
        raise RankwatchError(f"no action has the ID {name}: `rankwatch actions` lists them")
    action = record.action
    if action.kind == BREAKER:
        raise RankwatchError(f"{name} is the breaker: use `rankwatch actions reset`")
    # One that has failed may still have reached the cluster.
    if action.dry_run or action.state == "refused" or not action.target:
        raise RankwatchError(f"{name} changed nothing, so there is nothing to undo")
    if action.kind == "stop":
        raise RankwatchError(f"{name} ended a job, which cannot be taken back")
    (actuator,) = configured_actuators(replace(settings, act=action.kind))
    if why_not := await actuator.undo(action):
        raise RankwatchError(f"{name} was not undone: {why_not}")
    if action.state == "undone":
        return action
    undone = await ledger.move(record, "undone")
    if undone is None:  # A worker has finished it meanwhile.
        return await undo(client, settings, name)
    await Notices(client, settings).announce(undone)
    return undone.action


async def reset(client: Redis, settings: Settings) -> list[Action]:
    """Returns what had tripped the breakers."""
    ledger = Ledger(client, settings)
    trips = await ledger.reset()
    for trip in trips:
        record = await ledger.get(trip.id)
        if record and (undone := await ledger.move(record, "undone", trip.detail)):
            await Notices(client, settings).announce(undone)
    return trips
