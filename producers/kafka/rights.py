"""The rights that each role needs where Kafka enforces ACLs, and which of them a user lacks."""

from typing import Any, Literal

from kafka import errors

from rankwatch.errors import ServiceError
from rankwatch.settings import Settings

Role = Literal["producer", "worker"]


class MissingRightError(ServiceError):
    """An ACL refuses us. It is worth waiting for, since a grant takes effect at once."""

    def __init__(self, rights: list[str]) -> None:
        super().__init__(
            f"Kafka's ACLs deny this user {', and '.join(rights)}: "
            "grant that (docs/security.md lists the rights)"
        )


def missing_rights(admin: Any, settings: Settings, role: Role) -> list[str]:
    """Such as `Write on the topic rankwatch.events`. It reads and writes no message."""
    needed = {settings.events_topic: ["Write"]}
    if role == "worker":
        needed = {settings.events_topic: ["Read"], settings.windows_topic: ["Read", "Write"]}
    topics = {topic["name"]: topic for topic in admin.describe_topics(sorted(needed))}
    missing = [
        f"{operation} on the topic {name}"
        for name, operations in needed.items()
        for operation in operations
        if is_hidden(topics[name]) or denies(topics[name], operation)
    ]
    # Asking about a group makes a new cluster create its offsets topic, so that waits for ours.
    in_use = any(
        _error(topic) is not errors.UnknownTopicOrPartitionError for topic in topics.values()
    )
    if role == "worker" and in_use and not _may_join(admin, settings.workers_group):
        missing.append(f"Read on the group {settings.workers_group}")
    return missing


def is_hidden(topic: dict[str, Any]) -> bool:
    """Whether the user has no right at all on a described topic, which may or may not exist."""
    return _error(topic) is errors.TopicAuthorizationFailedError


def denies(resource: dict[str, Any], operation: str) -> bool:
    """A list without Describe, which every right implies, is from a broker that does not tell."""
    granted = resource.get("authorized_operations") or ()
    return "DESCRIBE" in granted and operation.upper() not in granted


def _error(topic: dict[str, Any]) -> Any:
    return errors.for_code(topic["error_code"])


def _may_join(admin: Any, group: str) -> bool:
    try:
        return not denies(admin.describe_groups([group])[group], "Read")
    except errors.GroupAuthorizationFailedError:
        return False
    except (errors.CoordinatorNotAvailableError, errors.NotCoordinatorError):
        return True  # Kafka checks the right before it looks for the coordinator.
