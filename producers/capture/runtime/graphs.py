"""CUDA graphs. A replay runs no Python, so what it holds is learned while it is captured."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary


class Contents:
    def __init__(self, has_calls: bool) -> None:
        self.has_calls = has_calls
        self.has_optimizer = False


_UNKNOWN = Contents(has_calls=True)


class Graphs:
    def __init__(self) -> None:
        self._contents: WeakKeyDictionary[Any, Contents] = WeakKeyDictionary()
        self._capturing: Contents | None = None

    def capture_begins(self, graph: Any) -> None:
        self._capturing = self._contents[graph] = Contents(has_calls=False)

    def capture_ends(self) -> None:
        self._capturing = None

    def call_captured(self) -> None:
        if self._capturing is not None:
            self._capturing.has_calls = True

    def optimizer_called(self) -> None:
        if self._capturing is not None:
            self._capturing.has_optimizer = True

    def contents(self, graph: Any) -> Contents:
        return self._contents.get(graph, _UNKNOWN)
