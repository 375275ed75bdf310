"""Real Kafka and Redis on loopback, for `scripts/services`, the tests and the benchmarks."""

from scripts.localservices.broker import Kafka
from scripts.localservices.link import Link
from scripts.localservices.server import ServiceError, free_port
from scripts.localservices.store import Redis, Sentinel

__all__ = ["Kafka", "Link", "Redis", "Sentinel", "ServiceError", "free_port"]
