"""Bounds the GPU memory that stays allocated only because the capture holds a Work.

A Work holds its call's tensors. We let go of it at a wait in Python, but a wait in C++ is not
seen, and the program may free the tensors right after it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

MAX_HELD_BYTES = 32 << 20


class Holding:
    def __init__(self) -> None:
        self._held: dict[int, int] = {}
        """Bytes by span."""
        self._backwards = 0
        self._first_used: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """For each storage, the number of backward passes before its first call."""

    def backward(self) -> None:
        self._backwards += 1

    def cost(self, storages: Iterable[Any]) -> int:
        """Storages that have outlived a backward pass, as DDP's buckets do, stay in any case."""
        now = self._backwards
        return sum(s.nbytes() for s in storages if self._first_used.setdefault(s, now) == now)

    def admit(self, span: int, cost: int) -> bool:
        if cost:
            if cost + sum(self._held.copy().values()) > MAX_HELD_BYTES:
                return False
            self._held[span] = cost
        return True

    def release(self, span: int) -> None:
        self._held.pop(span, None)
