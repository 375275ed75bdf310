"""The attempts of one simulated job, and what they add up to."""

import random

from lab.sim.engine import Engine
from lab.sim.program import NEVER, Compute, Program
from lab.sim.run import Ending, Run, Trace, Truth, numbering, true_ns
from rankwatch.events import Note


class UnfitError(ValueError):
    """This job cannot have that fault, or would not pay for it."""


def require(condition, need):
    if not condition:
        raise UnfitError(f"this fault needs {need}")


def last_activity(rank):
    """When the rank last began or ended a span."""
    times = [rank.start]
    for span in rank.spans[-400:]:
        times += span[0], span[3] if len(span) == 5 else span[3].end
    return max(at for at in times if at is not None and at < rank.halt)


class Scenario:
    def __init__(self, spec, seed):
        self.spec = spec
        self.seed = seed
        self.rng = random.Random(f"fault {seed}")
        self.program = Program(spec, seed)
        self.step = self.rng.randint(8, 14)
        """The step in which the fault sets in."""
        self.victim = self.rng.randrange(spec.world)
        self.ranks = {}
        """Those of the latest attempt."""
        self.now = 0.0
        self._attempts = 0
        self._traces = []
        self._step_ends = []
        self._rank_steps = 0
        self._still = 0.0

    def insert(self, rank, *new):
        """Puts operations before a random piece of the rank's compute in the faulty step."""
        ops = self.program.operations(rank, self.step)
        at = self.rng.choice([i for i, op in enumerate(ops) if type(op) is Compute])
        self.program.edits[rank, self.step] = [*ops[:at], *new, *ops[at:]]

    def operations(self, rank):
        """The rank's faulty step, to be changed in place."""
        ops = list(self.program.operations(rank, self.step))
        self.program.edits[rank, self.step] = ops
        return ops

    def play(self, steps=None, **options):
        """Runs an attempt: by default, far enough beyond the fault for every rank to block."""
        ranks = Engine(self.program).run(steps or self.step + 50, self.now, **options)
        self.ranks = {rank.rank: rank for rank in ranks}

    def record(self, endings=None, first_host=0):
        """Traces the attempt. A rank without an ending finishes, halts silently or waits on."""
        numbers = numbering(self.program.spec, self.seed)
        for rank in self.ranks.values():
            ending = Ending(rank.host + 0.01, 0) if rank.finished else Ending(rank.halt)
            ending = (endings or {}).get(rank.rank, ending)
            trace = Trace(self.program, rank, ending, numbers, first_host, self.seed)
            self._traces.append(trace)
            self._rank_steps += sum(end < NEVER for end in rank.step_ends)
            records = zip(reversed(trace.times), reversed(trace.events), strict=True)
            last = next((at for at, event in records if type(event) is not Note), trace.start)
            self._still = max(self._still, last)
        ends = zip(*(rank.step_ends for rank in self.ranks.values()), strict=False)
        self._step_ends += [true_ns(end) for end in map(max, ends) if end < NEVER]
        self._attempts += 1
        self.now = self._still

    def relaunch(self, spec=None):
        self.now += self.rng.uniform(3, 20)
        self.program = Program(spec or self.spec, f"{self.seed} attempt {self._attempts}")

    def stood_still(self, ranks):
        """When the first of `ranks` stopped making progress."""
        return min(last_activity(self.ranks[rank]) for rank in ranks)

    def step_start(self, step):
        return min(rank.step_starts[step] for rank in self.ranks.values())

    def cost(self, pace=None, wire=1.0):
        """How much longer the job's steps get, from a short run with the fault and one without."""

        def seconds(faulty):
            program = Program(self.spec.steady(), self.seed)
            program.weights = self.program.weights
            if faulty:
                program.pace, program.wire = pace or program.pace, lambda step: wire
            ranks = Engine(program).run(7)
            return max(r.step_ends[-1] for r in ranks) - max(r.step_ends[2] for r in ranks)

        return seconds(True) / seconds(False) - 1

    def finish(self, kinds=(), culprits=(), onset=0.0, wait_s=0.0):
        """The run, whose recording goes on for `wait_s` after the last sign of progress."""
        numbers = numbering(self.spec, self.seed)
        truth = Truth(kinds, tuple(sorted(numbers[rank] for rank in culprits)), true_ns(onset))
        end = self._still + wait_s
        alive = sum(min(trace.stop, end) - trace.start for trace in self._traces)
        return Run(
            self.spec,
            truth,
            end,
            self._still,
            self._traces,
            self._step_ends,
            self._rank_steps,
            alive,
        )
