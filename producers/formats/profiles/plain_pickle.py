"""Loads a pickle of plain data, and nothing else.

`pickle.Unpickler` is unsafe even if it refuses every class: one memo index makes it allocate
gigabytes, and a nested tuple as a key overflows the C stack when it is hashed.
"""

import pickletools
from typing import Any

from rankwatch.errors import InputError

MAX_OPCODES = 8_000_000  # A dump of 2,000 calls has about 120,000.

_LITERALS = frozenset(
    {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
    | {"BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_MARKED = frozenset({"TUPLE", "APPENDS", "SETITEMS"})


def load(data: bytes) -> object:
    """Parts of the result may be shared or hold themselves, so never walk it whole."""
    try:
        return _run(data)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise InputError("the pickle is cut short or damaged: copy or dump it again") from None


def _run(data: bytes) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, object] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name = opcode.name
        if count > MAX_OPCODES:
            raise InputError(f"the pickle has over {MAX_OPCODES:,} items: dump fewer entries")
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name in _MARKED or name in _OPERANDS:
            _build(name, stack, marks.pop() if name in _MARKED else -_OPERANDS[name])
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise InputError(f"the pickle holds more than plain data ({name}), so it is not loaded")
    return stack.pop()


def _build(name: str, stack: list[Any], start: int) -> None:
    items = stack[start:]
    del stack[start:]
    if name.startswith("TUPLE"):
        stack.append(tuple(items))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    elif all(type(key) is str for key in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise InputError("the pickle has a key that is not text, so it is not loaded")
