"""Builds the Kubernetes actions that the settings ask for."""

from rankwatch.settings import Settings
from rankwatch.sinks.actions.actuator import Actuator
from rankwatch.sinks.actions.kubernetes.cluster import Cluster
from rankwatch.sinks.actions.kubernetes.nodes import Condition, Cordon
from rankwatch.sinks.actions.kubernetes.pods import Event, Evict


def actuators(settings: Settings) -> list[Actuator]:
    """Raises SettingsError without a way to log in."""
    cluster = Cluster(settings)
    every: list[Actuator] = [
        Event(cluster, settings),
        Condition(cluster, settings),
        Cordon(cluster, settings),
        Evict(cluster, settings),
    ]
    return [actuator for actuator in every if actuator.kind in settings.action_kinds]
