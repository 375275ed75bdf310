"""What a simulated job is like, and how it is traced."""

from dataclasses import dataclass, fields, replace


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """Ranks are laid out as in Megatron: tensor fastest, then data, then pipeline."""

    job: str = "sim"
    tp: int = 1
    dp: int = 8
    pp: int = 1
    ep: int = 1
    """Divides `dp`."""
    ranks_per_host: int = 8

    step_s: float = 1.0
    """Nominal. The real step follows from the dependencies."""
    steps: int = 40
    """Of a healthy run. A fault sets its own length."""
    microbatches: int = 1
    layers: int = 1
    buckets: int = 1
    overlap: bool = False
    """Gradient buckets are reduced while the backward pass goes on."""
    world_sync: bool = True
    """Each step ends with an all_reduce over all ranks."""
    ahead: int = 0
    """How many calls the host may enqueue ahead of its GPU. With 0, calls block the host."""
    lead_steps: int = 0
    """How many whole steps the host may lead by. With 0, it reads the loss in every step."""
    stage_spread: float = 0.0
    """Each stage is up to this much lighter than nominal."""
    noise: float = 0.015

    init_s: float = 2.0
    checkpoint_every: int = 0
    checkpoint_s: float = 20.0
    eval_every: int = 0
    """Evals are undeclared: they have neither a phase nor step spans."""
    pause_rate: float = 0.0
    """The share of steps in which one random rank pauses for up to 3 s."""

    # These change how the job is recorded, and never what it does.
    step_spans: bool = True
    heartbeats: bool = True
    heartbeat_marks: bool = True
    """Heartbeats carry `id` and `reached`."""
    stacks: bool = False
    """Ranks that stand still write their stack, and signs of work."""
    skew_s: float = 0.0
    lost: float = 0.0
    repeated: float = 0.0
    renumber: bool = False

    @property
    def world(self):
        return self.stage_size * self.pp

    @property
    def stage_size(self):
        return self.tp * self.dp

    def stage_ranks(self, stage):
        return range(stage * self.stage_size, (stage + 1) * self.stage_size)

    def steady(self):
        """The same job with nothing but training steps."""
        return replace(self, checkpoint_every=0, eval_every=0, pause_rate=0.0)

    def __repr__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return f"JobSpec({', '.join(f'{f.name}={v!r}' for f, v in values if v != f.default)})"
