"""Real Kafka and Redis on loopback, for `scripts/services`, the tests and the benchmarks."""

from scripts.localservices.broker import Kafka
from scripts.localservices.server import ServiceError, free_port
from scripts.localservices.store import Redis

__all__ = ["Kafka", "Redis", "ServiceError", "free_port"]
