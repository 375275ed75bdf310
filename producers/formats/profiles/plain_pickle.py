"""Loads a pickle of plain data, and nothing else.

`pickle.Unpickler` is unsafe even if it refuses every class: one memo index makes it allocate
gigabytes, and a nested tuple as a key overflows the C stack when it is hashed. `pickletools.genops`
is safe, and several times slower than the loop here.
"""

import pickle
import pickletools
import struct
from typing import Any

from rankwatch.errors import InputError

MAX_OPCODES = 8_000_000  # A dump of 2,000 calls has about 120,000.

_NAMES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}
_BINGET, _BININT1, _MARK = pickle.BINGET[0], pickle.BININT1[0], pickle.MARK[0]
_EMPTY_LIST, _EMPTY_DICT = pickle.EMPTY_LIST[0], pickle.EMPTY_DICT[0]
_APPENDS, _SETITEMS = pickle.APPENDS[0], pickle.SETITEMS[0]
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_ARGUMENTS = {
    name: struct.Struct(layout)
    for layout, names in {
        "<B": "PROTO BINPUT LONG1 SHORT_BINUNICODE SHORT_BINBYTES",
        "<H": "BININT2",
        "<I": "LONG_BINGET LONG_BINPUT BINUNICODE BINBYTES",
        "<i": "BININT",
        "<Q": "FRAME",
        ">d": "BINFLOAT",
    }.items()
    for name in names.split()
}
"""The number that follows each of these opcodes: a value, a memo index or a length."""
_TEXT_KEYS = frozenset({str})


def load(data: bytes) -> object:
    """Parts of the result may be shared or hold themselves, so never walk it whole."""
    try:
        return _run(data)
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise InputError("the pickle is cut short or damaged: copy or dump it again") from None


def _run(data: bytes) -> object:
    """The commonest opcodes of a dump come first."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, object] = {}
    at = 0
    for _ in range(MAX_OPCODES):
        code = data[at]
        at += 1
        if code == _BINGET:
            stack.append(memo[data[at]])
            at += 1
        elif code == _BININT1:
            stack.append(data[at])
            at += 1
        elif code == _MARK:
            marks.append(len(stack))
        elif code == _EMPTY_LIST:
            stack.append([])
        elif code == _EMPTY_DICT:
            stack.append({})
        elif code == _APPENDS:
            items = _take(stack, marks.pop())
            stack[-1].extend(items)
        elif code == _SETITEMS:
            _set_items(stack, marks.pop())
        elif (name := _NAMES[code]) in _ARGUMENTS:
            layout = _ARGUMENTS[name]
            (number,) = layout.unpack_from(data, at)
            at += layout.size
            if name in ("BININT2", "BININT", "BINFLOAT"):
                stack.append(number)
            elif name == "LONG_BINGET":
                stack.append(memo[number])
            elif name in ("BINPUT", "LONG_BINPUT"):
                memo[number] = stack[-1]
            elif name not in ("PROTO", "FRAME"):
                stack.append(_literal(name, data[at : at + number]))
                at += number  # If that is past the end, so is the next opcode.
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif name in _OPERANDS or name == "TUPLE":
            _build(name, stack, marks.pop() if name == "TUPLE" else -_OPERANDS[name])
        elif name == "STOP":
            return stack.pop()
        else:
            raise InputError(f"the pickle holds more than plain data ({name}), so it is not loaded")
    raise InputError(f"the pickle has over {MAX_OPCODES:,} items: dump fewer entries")


def _literal(name: str, content: bytes) -> object:
    if name == "LONG1":
        return int.from_bytes(content, "little", signed=True)
    return content.decode(errors="surrogatepass") if name.endswith("UNICODE") else content


def _take(stack: list[Any], start: int) -> list[Any]:
    items = stack[start:]
    del stack[start:]
    return items


def _build(name: str, stack: list[Any], start: int) -> None:
    if name == "SETITEM":
        _set_items(stack, start)
        return
    items = _take(stack, start)
    if name == "APPEND":
        stack[-1].extend(items)
    else:
        stack.append(tuple(items))


def _set_items(stack: list[Any], start: int) -> None:
    items = _take(stack, start)
    keys = items[::2]
    if not _TEXT_KEYS.issuperset(map(type, keys)):
        raise InputError("the pickle has a key that is not text, so it is not loaded")
    stack[-1].update(zip(keys, items[1::2], strict=True))
