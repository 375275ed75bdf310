"""MessagePack for values whose numbers come from traces."""

import msgspec

_INT64_MAX = 2**63 - 1


def pack(value: object) -> bytes:
    """Sums of a trace's absurd times may pass 64 bits, and are cut to fit.

    Cutting them here spares the stages a check on every event.
    """
    try:
        return msgspec.msgpack.encode(value)
    except OverflowError:
        return msgspec.msgpack.encode(_clamped(msgspec.to_builtins(value, builtin_types=[bytes])))


def _clamped(value: object) -> object:
    if isinstance(value, dict):
        return {_clamped(key): _clamped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_clamped, value))
    return max(-_INT64_MAX, min(value, _INT64_MAX)) if type(value) is int else value
