"""Phrases that every sink and the terminal share."""

from collections.abc import Sequence

from rankwatch.incidents import Incident
from rankwatch.lifecycle import Domain

_RESTART = {True: "a restart should help", False: "a restart will not help", None: ""}


def outlook(incident: Incident) -> str:
    """As much as is known of `workload; a restart will not help`."""
    domain = "" if incident.domain == Domain.UNKNOWN else incident.domain
    return "; ".join(filter(None, (domain, _RESTART[incident.restart_helps])))


def listed(names: Sequence[str], most: int) -> str:
    """`a, b and 5 more`."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def gpu_time(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} GPU-hours"
    if seconds >= 120:
        return f"{seconds / 60:.1f} GPU-minutes"
    return f"{seconds:.1f} GPU-seconds"
