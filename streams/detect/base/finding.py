"""What a detector reports. Findings become incidents, or update them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rankwatch.batches import UNKNOWN_HOST
from rankwatch.incidents import Severity, Wait
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.base.rank import Rank

STALL = "stall"
"""The slot of hangs, deadlocks, mismatches and crashes, which are often stages of one fault."""


@dataclass(slots=True, kw_only=True)
class Finding:
    slot: str
    """Findings in one slot of a job are one fault."""
    kind: str
    cause: str | None = None
    severity: Severity
    culprits: list[int] = field(default_factory=list)
    hosts: list[str] | None = None
    """None stands for the hosts of the culprits."""
    waiting: list[int] = field(default_factory=list)
    age_ns: int
    """How long ago the fault began."""
    gpu_seconds_lost: float = 0
    summary: str
    evidence: list[str] = field(default_factory=list)
    advice: str
    chain: list[Wait] = field(default_factory=list)
    place: str | None = None
    """Where in the program it happened, if a pause there may be learned."""


def name_hosts(hosts: Iterable[str], most: int = 3) -> str:
    distinct = sorted(set(hosts) - {UNKNOWN_HOST})
    hidden = len(distinct) - most
    return ", ".join(distinct[:most]) + (f" and {hidden:,} more" if hidden > 0 else "")


def who(numbers: Iterable[int], ranks: Mapping[int, Rank]) -> str:
    """`Rank 3 on node-1`, to begin a sentence."""
    numbers = list(numbers)
    hosts = name_hosts(ranks[number].node for number in numbers if number in ranks)
    return name_ranks(numbers).capitalize() + (f" on {hosts}" if hosts else "")


def agree(count: int, one: str, many: str) -> str:
    """The form of a verb that agrees with `count` ranks."""
    return one if count == 1 else many
