"""The numbers that the detectors judge by. Each is a setting; docs/detection.md explains them."""

from typing import Annotated

import msgspec

Seconds = Annotated[float, msgspec.Meta(gt=0, le=30 * 86400)]
Share = Annotated[float, msgspec.Meta(gt=0, le=10)]
Steps = Annotated[int, msgspec.Meta(ge=2, le=64)]


class Rules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    stall_min_s: Seconds = 5
    stall_max_s: Seconds = 480
    stall_factor: Annotated[float, msgspec.Meta(ge=1, le=1000)] = 3
    phase_budget_s: Seconds = 480
    pause_grace_s: Seconds = 30
    startup_grace_s: Seconds = 120
    startup_budget_s: Seconds = 1800
    startup_steps: Steps = 3
    critical_after_s: Seconds = 60
    learned_pause_ttl_s: Seconds = 6 * 3600
    heartbeat_timeout_s: Seconds = 3
    silence_s: Seconds = 8
    crash_hold_s: Seconds = 4
    stop_grace_s: Seconds = 45
    restart_progress_s: Seconds = 600
    straggler_cost: Share = 0.05
    straggler_steps: Steps = 10
    slowdown_cost: Share = 0.15
    slowdown_steps: Steps = 30
    imbalance_cost: Share = 0.1
    gpu_idle_s: Seconds = 300
    gpu_idle_level: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.001
    history_s: Seconds = 600
    forget_after_s: Seconds = 3600

    def __post_init__(self) -> None:
        if self.stall_min_s > self.stall_max_s:
            raise ValueError("stall_min_s is above stall_max_s")
