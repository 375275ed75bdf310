"""Reads a training framework's own step counter, from the stack of an optimizer call."""

from __future__ import annotations

import sys
from contextlib import suppress
from operator import attrgetter, index
from types import FrameType

# By function: how its file's path ends, a local variable, and the counter's place in that.
# Reading a frame's variables keeps them alive, so these are functions that hold no batch.
_COUNTERS = {
    "train": [
        ("/transformers/trainer.py", "self", "state.global_step"),
        ("/torchtitan/train.py", "self", "step"),
        ("/torchtitan/trainer.py", "self", "step"),
    ],
    "fit": [
        ("/lightning/pytorch/trainer/trainer.py", "self", "global_step"),
        ("/pytorch_lightning/trainer/trainer.py", "self", "global_step"),
    ],
    "pretrain": [("/megatron/training/training.py", "args", "curr_iteration")],
    "step": [("/deepspeed/runtime/engine.py", "self", "global_steps")],
}


def current_step() -> int | None:
    """The counter of the outermost framework, which has not yet counted the step that is ending."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        for ending, variable, counter in _COUNTERS.get(frame.f_code.co_name, ()):
            if frame.f_code.co_filename.endswith(ending):
                with suppress(Exception):  # Another release may keep it elsewhere.
                    found = index(attrgetter(counter)(frame.f_locals[variable]))
        frame = frame.f_back
    return found
