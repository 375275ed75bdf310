"""Tells an attempt that ended long ago from one that stands still now."""

from collections.abc import Mapping

from msgspec.structs import replace

from rankwatch.rules import Rules
from rankwatch.streams.detect.attempt.attempt import Attempt
from rankwatch.streams.detect.attempt.pipeline_health import PipelineHealth
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.units import to_ns


def silent_for_good_ns(
    attempt: Attempt, rules: Rules, now_ns: int, health: PipelineHealth
) -> int | None:
    """The age of the attempt's last record, if all its files have been read and none will grow.

    A rank with heartbeats writes for as long as it lives. One without may be hung, so it counts
    only if we never saw it run, and it has been silent for longer than any job is kept.
    """
    if now_ns - attempt.joined_ns < to_ns(rules.silence_s):
        return None  # More of its files may yet be found.
    ages = []
    for rank in attempt.processes():
        window = rank.window
        age_ns = now_ns - rank.heard_ns + rank.lag_ns + rank.mute_ns
        if age_ns < to_ns(rules.history_s) or window.behind:
            return None
        if not health.healthy_ns(rank.partition, now_ns):
            return None
        if window.exit is None:
            reported = now_ns - rank.heard_ns < to_ns(rules.silence_s)
            if not reported or rank.mute_ns < to_ns(rules.heartbeat_timeout_s):
                return None
            may_be_hung = attempt.seen_live or age_ns < to_ns(rules.forget_after_s)
            if may_be_hung and (window.off is not None or not window.heartbeat_ns):
                return None
        ages.append(age_ns)
    return min(ages, default=None)


def as_they_ended(ranks: Mapping[int, Rank], now_ns: int) -> dict[int, Rank]:
    """Copies of the ranks as a live producer would have shown them at the last record of any."""
    end_ns = max((_on_our_clock(rank) for rank in ranks.values()), default=0)
    copies = {}
    for number, rank in ranks.items():
        idle_ns = end_ns - _on_our_clock(rank)
        window = replace(rank.window, now_ns=rank.window.last_ns + idle_ns)
        exit_ns = now_ns - idle_ns if window.exit else None
        copies[number] = replace(rank, window=window, heard_ns=now_ns, exit_ns=exit_ns)
    return copies


def _on_our_clock(rank: Rank) -> int:
    """When it wrote its last record."""
    return rank.window.last_ns + (rank.clock.offset_ns or 0)
