"""Kafka and Redis for the rig: one of each for the tests, and replicated for the soak."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import redis

from lab.chaos.jobs import HOSTS
from lab.processes import wait_until
from scripts.localservices import Kafka, Link, Redis, Sentinel, free_port
from scripts.localservices.server import HOST

WORKERS = "workers"
CLIENTS = (*HOSTS, WORKERS)
_BROKERS = 3
_PATIENCE_S = 150


class Single:
    """One broker and one Redis. Short thresholds and two-rank jobs keep the tests quick."""

    def __init__(self, stack):
        self.shape = {}
        self.thresholds = {
            "snapshot_s": 2,
            "stall_min_s": 4,
            "silence_s": 6,
            # These two set the threshold of a job whose pace was lost with Redis.
            "stall_max_s": 8,
            "startup_budget_s": 16,
            # Hangs stay open through all later faults, and must cause no second message.
            "critical_after_s": 7200,
        }
        # A killed broker cannot register again until its former session has lapsed.
        quick_return = {"broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500"}
        self.kafka, self.redis = Kafka(properties=quick_return), Redis()
        stack.callback(self.kafka.close)
        stack.callback(self.redis.close)
        self.settings = {"kafka": self.kafka.address, "redis": self.redis.url, "partitions": 4}

    def kafka_for(self, client):
        return self.kafka.address

    def erase_redis(self):
        _erase(self.redis)


class Replicated:
    """Three brokers, and a Redis with a replica and a Sentinel. Every threshold has its default.

    Jobs have 8 ranks whose hosts run ahead of their devices.
    """

    def __init__(self, stack):
        self.shape = {"ranks_per_host": 4, "run_ahead": 3}
        self.thresholds = {}
        self.kafka, self.redis = Brokers(stack), RedisPair(stack)
        self.settings = {
            "kafka": ",".join(broker.address for broker in self.kafka.brokers),
            "redis": f"redis://{Sentinel.primary}/0",
            "redis_sentinels": f"{HOST}:{self.redis.sentinel.port}",
            # The brokers come up one by one, so the topics could get fewer copies.
            "replication": _BROKERS,
        }

    def kafka_for(self, client):
        return ",".join(f"{HOST}:{link.port}" for link in self.kafka.links[client])

    def erase_redis(self):
        for server in self.redis.servers:
            _erase(server)


class Brokers:
    """Each client reaches each broker through a link of its own, which can be slowed or cut."""

    def __init__(self, stack):
        self.links = {
            client: [stack.enter_context(Link(free_port())) for _ in range(_BROKERS)]
            for client in CLIENTS
        }
        self.brokers = Kafka.cluster(_BROKERS)
        names = {client: f"CLIENT{number}" for number, client in enumerate(CLIENTS)}
        protocols = [f"{name}:PLAINTEXT" for name in ("CONTROLLER", "PLAINTEXT", *names.values())]
        for number, broker in enumerate(self.brokers):
            stack.callback(broker.close)
            links = {names[client]: self.links[client][number] for client in CLIENTS}
            broker.listeners |= {name: link.target for name, link in links.items()}
            ports = broker.listeners | {name: link.port for name, link in links.items()}
            broker.properties |= {
                "advertised.listeners": ",".join(f"{n}://{HOST}:{p}" for n, p in ports.items()),
                "listener.security.protocol.map": ",".join(protocols),
            }

    def start(self):
        """Together, since none is ready without a quorum."""
        with ThreadPoolExecutor(_BROKERS) as pool:
            list(pool.map(Kafka.start, self.brokers))

    def kill(self):
        for broker in self.brokers:
            broker.kill()


class RedisPair:
    def __init__(self, stack):
        self.servers = [Redis(), Redis()]
        self.sentinel = Sentinel(self.servers[0])
        for server in (*self.servers, self.sentinel):
            stack.callback(server.close)

    @property
    def primary(self):
        """As the Sentinel has it."""
        with redis.Redis(HOST, self.sentinel.port) as client:
            _, port = client.execute_command("SENTINEL get-master-addr-by-name", Sentinel.primary)
        return next(server for server in self.servers if server.port == int(port))

    @property
    def url(self):
        return self.primary.url

    def start(self):
        """Starts those that are down, in the roles that the Sentinel expects."""
        self.sentinel.start()
        primary = self.primary
        for server in sorted(self.servers, key=lambda server: server is not primary):
            follows = [] if server is primary else ["--replicaof", HOST, str(primary.port)]
            server.arguments = ["--repl-diskless-sync-delay", "0", *follows]
            server.start()

    def kill(self):
        for server in self.servers:
            server.kill()

    def await_replica(self):
        """Returns once the Sentinel has a replica that it could promote."""

        def is_ready():
            with suppress(redis.RedisError), redis.Redis(HOST, self.sentinel.port) as client:
                return any(
                    (replica["flags"], replica["master-link-status"]) == ("slave", "ok")
                    for replica in client.sentinel_slaves(Sentinel.primary)
                )

        wait_until(is_ready, _PATIENCE_S, "a replica in step with the primary")


def _erase(server):
    server.kill()
    shutil.rmtree(server.folder)
    server.folder.mkdir()
