"""The process groups of a rank: their names, their members, and their counters."""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from weakref import WeakSet

from .trace import Trace, clean, fields

MAX_GROUPS = 1024


class Group:
    def __init__(self, name: str, ranks: list[int] | None, on_host: bool) -> None:
        self.ranks = ranks
        """None for a group that was built by hand, whose members need not be ranks of this job."""
        self.on_host = on_host
        self.field = fields(group=name)
        self.seq = 0
        self.p2p_seqs: dict[tuple[str, int], int] = {}


class Groups:
    def __init__(self, trace: Trace, dist: Any) -> None:
        self._trace, self._dist = trace, dist
        self._used: dict[str, Group] = {}
        self._members: dict[str, list[int]] = {}
        """By torch's key, of the groups that torch.distributed made from this job's ranks."""
        self._created: WeakSet[Any] = WeakSet()
        self._world: str | None = None
        self._survivors: list[int] | None = None
        """The first numbers of the ranks that are left, once the default group was shrunk."""
        self._shrinks = 0

    def created(self, process_group: Any, by_current_numbers: bool = False) -> None:
        """Shrinking the default group renumbers the ranks. The trace keeps their first numbers."""
        if not isinstance(process_group, self._dist.ProcessGroup):
            return  # This rank is no member.
        if process_group in self._created:
            return  # One of torch's functions has called another.
        self._created.add(process_group)
        key, ranks = process_group.group_name, self._dist.get_process_group_ranks(process_group)
        if by_current_numbers and self._survivors is not None:
            ranks = [self._survivors[rank] for rank in ranks]
        if process_group is self._dist.group.WORLD:
            if self._world is None:
                self._world = key
            else:
                self._survivors, self._shrinks = ranks, self._shrinks + 1
                self._used.clear()
                self._members.clear()
        if self._members.get(key) != ranks:
            self._members[key] = ranks
            self._used.pop(key, None)

    def find(self, process_group: Any) -> Group | None:
        """None if there are too many."""
        try:
            key = process_group.group_name
        except RuntimeError:
            key = ""
        return self._used.get(key) or self._declare(key, process_group)

    def _declare(self, key: str, process_group: Any) -> Group | None:
        if len(self._used) >= MAX_GROUPS:
            self._trace.turn_off(f"this rank uses more than {MAX_GROUPS} process groups")
            return None
        if self._shrinks:  # torch has destroyed all earlier groups, and uses their keys again.
            name = f"{_name(key, process_group)[:128]}~{self._shrinks}"
        else:
            name = "world" if key == self._world else _name(key, process_group)
        group = Group(name, self._members.get(key), self._is_gloo(process_group))
        with self._trace.lock:
            if self._used.setdefault(key, group) is group and group.ranks is not None:
                self._trace.group(name, group.ranks)
        return self._used[key]

    def _is_gloo(self, process_group: Any) -> bool:
        """gloo runs calls on the host, even for CUDA tensors."""
        backend = ""
        with suppress(KeyError, ValueError, RuntimeError):
            backend = str(process_group.name())
            backend = str(self._dist.get_backend(process_group))
        return backend == "gloo" or "cuda:gloo" in backend


def _name(key: str, process_group: Any) -> str:
    """Such as `mesh_tp:4`. All groups of a mesh's dimension share a description, but no key."""
    description = str(getattr(process_group, "group_desc", "")) if key else ""
    # torch's own description of a split group has a count that its members need not agree on.
    if description in ("", "undefined") or ":split:" in description:
        return clean(key)
    return clean(f"{description[:64]}:{key}")
