"""Whether rankwatch's own pipeline is healthy enough for silence to mean anything."""

from dataclasses import dataclass, field

from rankwatch.units import SECOND
from rankwatch.windows import Pulse

_PULSE_GAP_NS = 4 * SECOND


@dataclass(slots=True)
class PipelineHealth:
    """Not stored: after a takeover, trust is earned anew."""

    runs: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each events partition, the first and the last pulse of its unbroken run."""
    current_ns: int | None = None
    """When the detect stage itself was last caught up."""

    def hear(self, pulse: Pulse, now_ns: int) -> None:
        for partition in pulse.caught_up:
            first, last = self.runs.get(partition, (now_ns, now_ns))
            self.runs[partition] = (first if now_ns - last <= _PULSE_GAP_NS else now_ns, now_ns)

    def tick(self, now_ns: int, caught_up: bool) -> None:
        if self.current_ns is not None and now_ns - self.current_ns > _PULSE_GAP_NS:
            self.runs.clear()
        if caught_up:
            self.current_ns = now_ns

    def healthy_ns(self, partition: int, now_ns: int) -> int:
        """For how long everything published to a partition has been reaching us."""
        first, last = self.runs.get(partition, (now_ns, now_ns))
        return last - first if now_ns - last <= _PULSE_GAP_NS else 0
