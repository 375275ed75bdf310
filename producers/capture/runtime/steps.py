"""Turns optimizer calls into one step span an iteration."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .trace import Trace

_TAKEOVER_CALLS = 16


class Steps:
    """A step ends at the leading optimizer's first call after a backward pass.

    That makes one step of ZeRO-3's many calls, of nested optimizers, and of a GAN's two. The first
    optimizer to be called leads, until it is freed or has long been left out.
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

    def backward(self) -> None:
        self._backwards += 1

    def optimizer_called(self, optimizer: object) -> None:
        if self._marked_by_hand:
            return
        self._left_out += self._backwards != self._backwards_at_call
        self._backwards_at_call = self._backwards
        if self._leader() is None or self._left_out > _TAKEOVER_CALLS:
            self._leader = weakref.ref(optimizer)
        if optimizer is not self._leader():
            return
        self._left_out = 0
        # A program that never runs a backward pass computes its gradients in another way.
        if self._backwards == 0 or self._backwards != self._backwards_at_step:
            self._backwards_at_step = self._backwards
            self._end()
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
