"""The faults that need replicated services. A part that can fail over stays broken until the hang
is announced, so the announcement proves the failover.
"""

import resource
import signal
import time
from contextlib import contextmanager
from functools import partial

from lab.chaos.faults import await_announcement
from lab.chaos.jobs import HOSTS
from lab.chaos.rig import PATIENCE_S
from lab.chaos.services import CLIENTS
from lab.processes import wait_until

SLOW_S = 1
CLOCK_STEP_S = 120


@contextmanager
def _frozen(server):
    server.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.send_signal(signal.SIGCONT)


@contextmanager
def _killed(server):
    server.kill()
    yield


@contextmanager
def _disk_full(process):
    """No file of the process can grow. That needs no mount, and so no privilege."""
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        if process.poll() is None:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@contextmanager
def _out_of_disk(server):
    """Neither Kafka nor Redis is of use afterwards, so it is restarted, as an operator would."""
    with _disk_full(server.process):
        yield
    server.kill()


def lose_broker(how, rig, trial):
    broker = trial.chance.choice(rig.kafka.brokers)
    with how(broker):
        trial.struck()
        await_announcement(rig, trial)
    broker.start()


def lose_redis_primary(how, rig, trial):
    rig.redis.await_replica()
    primary = rig.redis.primary
    with how(primary):
        trial.struck()
        wait_until(lambda: rig.redis.primary is not primary, PATIENCE_S, "a failover")
        await_announcement(rig, trial)
    rig.redis.start()
    rig.redis.await_replica()


@contextmanager
def _delayed(links, delay_s):
    for link in links:
        link.delay_s = delay_s
    try:
        yield
    finally:
        for link in links:
            link.delay_s = 0


def slow_link(client, rig, trial):
    """It stays slow until the hang is announced."""
    with _delayed(rig.kafka.links[client], SLOW_S):
        trial.struck()
        time.sleep(rig.outage_s)
        await_announcement(rig, trial)


def black_hole(client, rig, trial):
    links = rig.kafka.links[client]
    for link in links:
        link.passing.clear()
    trial.struck()
    time.sleep(rig.outage_s * trial.chance.uniform(1, 2.5))
    for link in links:
        link.passing.set()


def step_clock(sign, rig, trial):
    """One host's clock jumps, in the traces of all its jobs."""
    host = trial.chance.randrange(len(HOSTS))
    rig.jobs.step_clock(host, sign * CLOCK_STEP_S)
    trial.struck()


def fill_tailers_disk(index, rig, trial):
    """It can save no checkpoint, and must go on publishing."""
    with _disk_full(rig.tailers[index]):
        trial.struck()
        time.sleep(rig.outage_s)


CLUSTER_FAULTS = {
    "freeze a broker": (partial(lose_broker, _frozen), {"kafka"}),
    "kill a broker": (partial(lose_broker, _killed), {"kafka"}),
    "fill a broker's disk": (partial(lose_broker, _out_of_disk), {"kafka"}),
    "freeze Redis's primary": (partial(lose_redis_primary, _frozen), {"redis"}),
    "kill Redis's primary": (partial(lose_redis_primary, _killed), {"redis"}),
    "fill the disk of Redis's primary": (partial(lose_redis_primary, _out_of_disk), {"redis"}),
    **{f"slow link of {c}": (partial(slow_link, c), {f"link of {c}"}) for c in CLIENTS},
    **{f"black hole of {c}": (partial(black_hole, c), {f"link of {c}"}) for c in CLIENTS},
    "step a clock forward": (partial(step_clock, 1), {"clock"}),
    "step a clock back": (partial(step_clock, -1), {"clock"}),
    **{
        f"fill the disk of tailer {index}": (partial(fill_tailers_disk, index), {f"tailer {index}"})
        for index in range(len(HOSTS))
    },
}
"""Each with the parts that it needs to itself."""
