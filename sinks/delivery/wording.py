"""Phrases that every sink and the terminal share."""

from collections.abc import Sequence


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
