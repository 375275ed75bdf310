"""What Kafka knows of our topics and workers. It changes nothing."""

from dataclasses import dataclass
from typing import Any

from kafka import TopicPartition

from rankwatch.producers.kafka.client import admin_client
from rankwatch.producers.kafka.rights import Role, denies, is_hidden, missing_rights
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
    workers: int | None
    """None, and the lag is unknown, where ACLs hide the workers' group."""
    missing_rights: list[str]
    hidden_topics: list[str]


def survey(settings: Settings, role: Role) -> Survey:
    """Raises ServiceError."""
    group = settings.workers_group
    with admin_client(settings) as admin:
        brokers = len(admin.describe_cluster()["brokers"])
        asked = admin.describe_topics([settings.events_topic, settings.windows_topic])
        hidden = [topic["name"] for topic in asked if is_hidden(topic)]
        missing = missing_rights(admin, settings, role)
        # Asking about an unknown group would make a new cluster create its offsets topic.
        known = any(each["group_id"] == group for each in admin.list_groups())
        restricted = missing or hidden or any(denies(topic, "Read") for topic in asked)
        workers, commits = None if restricted else 0, {}
        if known and not restricted:
            workers = len(admin.describe_groups([group])[group]["members"])
            commits = admin.list_group_offsets(group)[group]
        topics = [_topic(admin, each, commits) for each in asked if each["partitions"]]
    return Survey(brokers, sorted(topics, key=lambda topic: topic.name), workers, missing, hidden)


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
