"""Says which rank the others wait for, going by several stacks of each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from rankwatch.activities import ORDINARY, activity_of
from rankwatch.cli.attach.pyspy import Stack
from rankwatch.producers.formats.ras.verdict import Key, Verdict
from rankwatch.units import counted

_COMMUNICATION = re.compile(
    r"/torch/distributed/(?:distributed_c10d|_functional_collectives|rendezvous)\.py"
    r"|/torch/nn/parallel/distributed\.py|/torch/distributed/(?:pipelining|fsdp)/.*"
)
_DEVICE_WAITS = frozenset({"_engine_run_backward", "synchronize", "block_until_ready"})
"""A rank may be waiting for its peers in these, or for something of its own."""
_SET_UP = frozenset({"init_process_group", "new_group", "split_group"})
"""They wait for peers by polling, so a thread that is stuck in one keeps waking."""


@dataclass(slots=True)
class Samples:
    """What was seen of one process."""

    stacks: list[Stack] = field(default_factory=list)
    woke: bool = False
    """Its main thread has run and slept again since the first look."""
    may_poll: bool = False
    """It uses NCCL, whose waits can sleep and wake without end. gloo's block."""
    stopped: bool = False
    ended: bool = False
    trouble: str | None = None
    """Why the last stack could not be taken."""

    @property
    def moves(self) -> bool:
        return len(set(self.stacks)) > 1

    @property
    def may_have_run(self) -> bool:
        """A job that spends nearly all its time on one line shows equal stacks, but it wakes."""
        return self.woke and not (self.stacks and _sets_up(self.stacks[-1]))

    @property
    def has_left_its_call(self) -> bool:
        """It is seen in a call each time, and has run in between, so it is not the same call."""
        has_run = self.may_have_run and not self.may_poll
        return has_run and bool(self.stacks) and in_a_call(self.stacks[-1])

    @property
    def work(self) -> str | None:
        """What it is visibly doing, if that may rightly take long."""
        activity = activity_of([str(frame) for frame in self.stacks[-1]]) if self.stacks else None
        if activity and activity not in ORDINARY:
            return f"Its stack shows that it is {activity.value}."
        return "Its stack moves." if self.moves else None


def in_a_call(stack: Stack) -> bool:
    return bool(_COMMUNICATION.search(stack[0].path))


def _sets_up(stack: Stack) -> bool:
    return in_a_call(stack) and any(frame.function in _SET_UP for frame in stack)


def judge(seen: Mapping[Key, Samples], whole_job: bool, launches_stand: bool) -> Verdict | None:
    """None unless ranks are seen to wait. `launches_stand` says that RAS saw nothing move."""
    if stopped := [key for key, samples in seen.items() if samples.stopped]:
        evidence = ["The process is stopped, as by SIGSTOP or Ctrl-Z. `kill -CONT` continues it."]
        others = dict.fromkeys(seen.keys() - set(stopped), ("a call", stopped))
        return Verdict("silent", stopped, evidence=evidence, waits=others)
    stacks = {key: samples.stacks[-1] for key, samples in seen.items() if len(samples.stacks) > 1}
    waiting = _waiting(stacks)
    if not waiting or any(seen[key].moves for key in waiting):
        return None
    # RAS counts neither sends nor replays of graphs. So a waiter that wakes is taken to poll only
    # if nothing was launched, it is in a known wait, and some rank is not.
    may_poll = launches_stand and len(waiting) < len(stacks)
    if any(seen[k].may_have_run and not (may_poll and _is_wait(stacks[k])) for k in waiting):
        return None
    if len(waiting) == len(stacks):
        usual = _majority(stacks)
        # Of ranks that are all in calls, the odd ones may be waiting for ranks on other hosts.
        if (
            not usual
            or len(usual) == len(stacks)
            or not whole_job
            or not _is_wait(stacks[usual[0]])
        ):
            return Verdict("all_wait", waits={k: (_call(stacks[k]), []) for k in waiting})
        odd = [key for key in stacks if key not in usual]
        evidence = [f"It waits in another call than the other {counted(len(usual), 'rank')}."]
        waiting = usual
    else:
        odd = [key for key in stacks if key not in waiting]
        evidence = [f"Its stack differs from that of the {counted(len(waiting), 'rank')} waiting."]
    waits = {key: (_call(stacks[key]), odd) for key in waiting}
    return weigh(Verdict("behind", odd, _call(stacks[waiting[0]]), evidence, waits), seen)


def weigh(verdict: Verdict, seen: Mapping[Key, Samples]) -> Verdict:
    """A rank that works is not hung. Beside one that does, another may be waiting for it."""
    if verdict.fault == "behind":
        work = {key: what for key in verdict.blamed if key in seen and (what := seen[key].work)}
        if work:
            verdict.fault, verdict.blamed = "working", list(work)
            verdict.evidence.insert(0, next(iter(work.values())))
    return verdict


def _is_wait(stack: Stack) -> bool:
    return in_a_call(stack) or stack[0].function in _DEVICE_WAITS


def _waiting(stacks: dict[Key, Stack]) -> list[Key]:
    waiting = [key for key, stack in stacks.items() if _is_wait(stack)]
    # A wait in compiled code, as in `work.wait()` or `loss.item()`, shows only the user's line.
    # So where most ranks are on one line, they are taken to wait there.
    usual = _majority(stacks)
    if len(usual) == len(stacks):
        return waiting
    return list(dict.fromkeys(waiting + usual))


def _majority(stacks: dict[Key, Stack]) -> list[Key]:
    groups: dict[Stack, list[Key]] = {}
    for key, stack in stacks.items():
        groups.setdefault(stack, []).append(key)
    return next((keys for keys in groups.values() if 2 * len(keys) > len(stacks)), [])


def _call(stack: Stack) -> str:
    if in_a_call(stack):
        return next((f.function for f in stack if f.function in _SET_UP), stack[0].function)
    if stack[0].function == "_engine_run_backward":
        return "the backward pass"
    return f"line {stack[0].line} of {stack[0].function}"
