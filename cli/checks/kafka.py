"""Checks Kafka: brokers, topics, workers and their lag."""

import asyncio
from collections.abc import Iterator, Mapping

from rankwatch.cli.checks.finding import PATIENCE_S, Finding, failure, in_thread
from rankwatch.errors import RankwatchError, ServiceError, SettingsError
from rankwatch.producers.kafka.rights import MissingRightError, Role
from rankwatch.producers.kafka.survey import Survey, Topic, survey
from rankwatch.settings import Settings
from rankwatch.units import counted

# Workers commit at each snapshot, so some lag is normal. This much per partition and second of
# `snapshot_s` is more than a few hundred producers send to one partition.
_USUAL_LAG_PER_S = 2000


async def look(settings: Settings, role: Role) -> Survey | Finding:
    if not settings.kafka:
        detail = "not configured; `tail` and `worker` need RANKWATCH_KAFKA"
        return Finding("kafka", "skipped", detail)
    try:
        return await in_thread(lambda: survey(settings, role))
    except asyncio.TimeoutError:
        remedy = "check that the addresses in its advertised.listeners can be reached from here"
        return failure("kafka", ServiceError(f"no answer in {PATIENCE_S} s: {remedy}"))
    except RankwatchError as error:
        return failure("kafka", error)


def judge(
    found: Survey, settings: Settings, role: Role, built_on: Mapping[str, int]
) -> Iterator[Finding]:
    """`built_on` holds the partition counts that Redis remembers."""
    yield Finding("kafka", "ok", f"reachable, with {counted(found.brokers, 'broker')}")
    if settings.kafka_sasl == "PLAIN" and not settings.kafka_tls:
        detail = "PLAIN without TLS sends the password in the clear"
        fix = "use a SASL_SSL listener, with RANKWATCH_KAFKA_TLS=true"
        yield Finding("kafka.security", "warning", detail, fix)
    if found.missing_rights:
        yield failure("kafka.rights", MissingRightError(found.missing_rights))
    else:
        yield Finding("kafka.rights", "ok", f"no right of a {role} is denied")
    present = {topic.name for topic in found.topics}.union(found.hidden_topics)
    for name in (settings.events_topic, settings.windows_topic):
        if name not in present:
            fix = "start `worker` or `tail`, which create it, or check RANKWATCH_PREFIX"
            yield Finding("kafka.topics", "warning", f"{name} does not exist", fix)
    for topic in found.topics:
        yield _topic(topic, found.brokers, settings, built_on.get(topic.name))
    if found.workers is None:
        yield Finding("kafka.workers", "skipped", "this user may not see the workers or their lag")
        return
    if found.workers:
        yield Finding("kafka.workers", "ok", f"{counted(found.workers, 'worker')} consuming")
    else:
        fix = f"start `rankwatch worker` with RANKWATCH_PREFIX={settings.prefix}"
        yield Finding("kafka.workers", "warning", "no worker consumes, so no job is judged", fix)
    for topic in found.topics:
        detail = f"{topic.name} has {counted(topic.lag, 'message')} beyond the last commit"
        if topic.lag > _USUAL_LAG_PER_S * settings.snapshot_s * topic.partitions:
            fix = f"if that does not shrink, run more workers, up to {topic.partitions}"
            yield Finding("kafka.lag", "warning", detail, fix)
        else:
            yield Finding("kafka.lag", "ok", detail)


def _topic(topic: Topic, brokers: int, settings: Settings, built_on: int | None) -> Finding:
    check = "kafka.topics"
    shape = f"{topic.name} has {counted(topic.partitions, 'partition')}"
    if topic.leaderless:
        detail = f"{shape}, {topic.leaderless} without a leader"
        return failure(check, ServiceError(f"{detail}: bring back the brokers that hold them"))
    if built_on not in (None, topic.partitions):
        detail = f"{shape}, but the state in Redis was built on {built_on}"
        fix = "restart workers and producers with a new RANKWATCH_PREFIX (see docs/redis.md)"
        return failure(check, SettingsError(f"{detail}: {fix}"))
    if topic.replicas == 1 and brokers > 1:
        fix = "add replicas with kafka-reassign-partitions, so that a broker may fail"
        return Finding(check, "warning", f"{shape} and no second replica", fix)
    detail = f"{shape} and {counted(topic.replicas, 'replica')}"
    if topic.partitions != settings.partitions:
        detail += f"; partitions={settings.partitions} applies only to a new topic"
    return Finding(check, "ok", detail)
