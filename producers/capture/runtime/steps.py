"""Turns optimizer calls into one step span an iteration."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import frameworks
from .trace import Trace

_TAKEOVER_CALLS = 16


class Steps:
    """A step ends at the leading optimizer's first call after a backward pass.

    That makes one step of ZeRO-3's many calls, of nested optimizers, and of a GAN's two. The first
    optimizer to be called leads, until it is freed or has long been left out. One that is called
    once for several calls of the leader, as a GAN's generator is, takes the lead.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._number = 0
        self._open: int | None = None
        self._marked_by_hand = False
        self._leader: Callable[[], object] = lambda: None
        self._backwards = 0
        self._backwards_at_step = self._backwards_at_call = 0
        self._left_out = 0
        self._run = 0
        """The steps that the leader has ended since another optimizer was called."""
        self._yielded_lead = False
        self._unmarked = 0
        """Iterations that get no span, because their numbers have been used."""
        self._framework_step: int | None = None

    def backward(self) -> None:
        self._backwards += 1

    def optimizer_called(self, optimizer: object) -> None:
        if self._marked_by_hand:
            return
        self._left_out += self._backwards != self._backwards_at_call
        self._backwards_at_call = self._backwards
        if self._leader() is None or self._left_out > _TAKEOVER_CALLS:
            self._leader = weakref.ref(optimizer)
        if optimizer is not self._leader() and not self._takes_lead(optimizer):
            return
        self._left_out = 0
        # A program that never runs a backward pass computes its gradients in another way.
        if self._backwards == 0 or self._backwards != self._backwards_at_step:
            self._backwards_at_step = self._backwards
            self._run += 1
            self._next_step()

    def optimizer_replayed(self) -> None:
        """A CUDA graph that holds an optimizer's call was replayed, which runs no hook."""
        if not self._marked_by_hand:
            self._next_step()

    def _takes_lead(self, optimizer: object) -> bool:
        run, self._run = self._run, 0
        if self._yielded_lead or self._framework_step is not None or not 1 < run <= _TAKEOVER_CALLS:
            return False
        self._leader, self._yielded_lead = weakref.ref(optimizer), True
        if run == self._number:  # All steps so far were parts of the first iteration.
            self._unmarked = run
        return True

    def _next_step(self) -> None:
        counted = frameworks.current_step()
        if counted is not None and counted == self._framework_step:
            return
        self._framework_step = counted
        if self._unmarked:
            self._unmarked -= 1
            self.cancel()
            return
        self._end()
        if counted is not None:
            # Numbers never go back, even if the program starts a second trainer.
            self._number = max(self._number, counted + 1)
        self._begin()

    @contextmanager
    def by_hand(self) -> Iterator[None]:
        if not self._marked_by_hand:
            self._marked_by_hand = True
            self.cancel()
        if self._open is not None:
            yield
            return
        self._begin()
        try:
            yield
        finally:
            self._end()

    def cancel(self) -> None:
        """What follows the last optimizer call is no step."""
        if self._open is not None:
            self._trace.record("cancel", id=self._open)
            self._open = None

    def _begin(self) -> None:
        self._open = self._trace.begin(f'"cat":"step","name":"step","step":{self._number}')

    def _end(self) -> None:
        if self._open is not None:
            self._trace.end(self._open)
        self._open = None
        self._number += 1
