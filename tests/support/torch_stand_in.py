"""As much of torch as a session needs to start, for tests of ranks that make no call."""

from types import SimpleNamespace


def make_torch():
    return SimpleNamespace(
        distributed=SimpleNamespace(ProcessGroup=SimpleNamespace(unbox=None)),
        _C=SimpleNamespace(_distributed_c10d=SimpleNamespace()),
    )
