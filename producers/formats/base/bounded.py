"""Keeps names short and tables small, however long a file runs."""

import hashlib
from typing import TypeVar

MAX_KEPT = 1 << 16
MAX_NOTE_CHARS = 500

_K = TypeVar("_K")
_V = TypeVar("_V")


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def keep(table: dict[_K, _V], key: _K, value: _V, most: int = MAX_KEPT) -> _V:
    """Stores `value`, and forgets the oldest entry of a full table."""
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value
