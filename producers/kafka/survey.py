"""What Kafka knows of our topics and workers. It changes nothing."""

from dataclasses import dataclass
from typing import Any

from kafka import TopicPartition

from rankwatch.producers.kafka.client import admin_client
from rankwatch.settings import Settings

_LATEST, _EARLIEST = -1, -2


@dataclass(frozen=True, slots=True)
class Topic:
    name: str
    partitions: int
    replicas: int
    leaderless: int
    lag: int
    """Messages that Kafka still holds beyond the workers' last commit."""


@dataclass(frozen=True, slots=True)
class Survey:
    brokers: int
    topics: list[Topic]
    workers: int


def survey(settings: Settings) -> Survey:
    """Raises ServiceError."""
    group = f"{settings.prefix}.workers"
    with admin_client(settings) as admin:
        brokers = len(admin.describe_cluster()["brokers"])
        ours = sorted({settings.events_topic, settings.windows_topic} & set(admin.list_topics()))
        # Asking about an unknown group would make a new cluster create its offsets topic.
        known = any(each["group_id"] == group for each in admin.list_groups())
        workers = len(admin.describe_groups([group])[group]["members"]) if known else 0
        commits = admin.list_group_offsets(group)[group] if known else {}
        described = admin.describe_topics(ours) if ours else []
        topics = [_topic(admin, each, commits) for each in described]
    return Survey(brokers, sorted(topics, key=lambda topic: topic.name), workers)


def _topic(admin: Any, topic: dict[str, Any], commits: dict[TopicPartition, Any]) -> Topic:
    name, partitions = topic["name"], topic["partitions"]
    led = [TopicPartition(name, p["partition_index"]) for p in partitions if p["leader_id"] >= 0]
    lag = 0
    if led:
        firsts = admin.list_partition_offsets(dict.fromkeys(led, _EARLIEST))
        ends = admin.list_partition_offsets(dict.fromkeys(led, _LATEST))
        for tp in led:
            done = max(firsts[tp].offset, commits[tp].offset if tp in commits else 0)
            lag += max(0, ends[tp].offset - done)
    replicas = min((len(p["replica_nodes"]) for p in partitions), default=0)
    return Topic(name, len(partitions), replicas, len(partitions) - len(led), lag)
