"""The actions of a worker, as a process. It stops dead once the action ARGV[1] has taken effect."""

import asyncio
import os
import signal
import sys

from rankwatch.cli import config
from rankwatch.sinks.actions.engine import Engine
from rankwatch.sinks.actions.kinds import configured_actuators
from rankwatch.sinks.redis import outbox
from rankwatch.sinks.redis.connection import connect


def dying_after(act):
    async def act_and_die(action, incident):
        await act(action, incident)
        os.kill(os.getpid(), signal.SIGKILL)

    return act_and_die


async def main():
    outbox.RENEW_S, outbox.TURN_S = 0.05, 1.0
    settings = config.load()
    actuators = configured_actuators(settings)
    for actuator in actuators:
        if actuator.kind == sys.argv[1]:
            actuator.act = dying_after(actuator.act)
    async with connect(settings) as client:
        await Engine(client, settings, actuators).run()


if __name__ == "__main__":
    asyncio.run(main())
