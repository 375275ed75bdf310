"""Loads a pickle of plain data, and nothing else.

`pickle.Unpickler` is unsafe even if it refuses every class: one memo index makes it allocate
gigabytes, a nested tuple as a key overflows the C stack when it is hashed, and numbers as keys can
be chosen to collide. A loop in Python is safe, and several times slower.

So the unpickler gets a rewritten copy. That has only opcodes of plain data and small memo indexes,
and no opcode that hashes: each dict is filled by a callback, which first checks the keys.
"""

import io
import pickle
import pickletools
import re
from typing import Any, NoReturn

from rankwatch.errors import InputError

MAX_OPCODES = 8_000_000  # A dump of 2,000 calls has about 120,000.
MAX_KEY_CHARS = 4096  # Equal keys are compared to their ends, however often a pickle repeats them.

_NAMES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}

_SHORT_TEXT = b"|".join(rb"\x%02x\0\0\0.{%d}" % (size, size) for size in range(48))
_UNCHANGED = b"|".join(
    (
        rb"h.",  # BINGET
        rb"K.",  # BININT1
        rb"M..",  # BININT2
        rb"[(\]}e]",  # MARK, EMPTY_LIST, EMPTY_DICT, APPENDS
        rb"J....",  # BININT
        rb"r..[\0-\3]\0",  # LONG_BINPUT, to an index below 2**18
        rb"j....",  # LONG_BINGET
        rb"q.",  # BINPUT
        rb"[Na)t\x85-\x89\x94]",  # NONE, APPEND, the tuples, the booleans, MEMOIZE
        rb"\x8a\x08.{8}",  # LONG1, as long as a time in nanoseconds
        rb"G.{8}",  # BINFLOAT
        rb"X(?:%b)" % _SHORT_TEXT,  # BINUNICODE
    )
)
"""One opcode that is safe as it is, with its argument. The commonest come first."""
_UNCHANGED_RUN = re.compile(b"(?:%b){0,1000}" % _UNCHANGED, re.DOTALL)
"""Bounded, since each repeat takes memory until the match ends."""
_FIXED_LENGTH = b"hKMJjqG"

_LENGTH_BYTES = {
    pickle.BINUNICODE[0]: 4,
    pickle.SHORT_BINUNICODE[0]: 1,
    pickle.BINBYTES[0]: 4,
    pickle.SHORT_BINBYTES[0]: 1,
    pickle.LONG1[0]: 1,
}
"""Opcodes that are followed by a length, and then by that many bytes."""
_DROPPED_BYTES = {pickle.PROTO[0]: 2, pickle.FRAME[0]: 9}
_CALLBACKS = {
    pickle.SETITEMS[0]: pickle.TUPLE + pickle.TUPLE2 + pickle.BINPERSID,
    pickle.SETITEM[0]: pickle.TUPLE2 + pickle.TUPLE2 + pickle.BINPERSID,
}
"""Each calls `persistent_load((dict, (key, value, ...)))`."""
_TEXT_KEYS = frozenset({str})
_DAMAGE = (pickle.UnpicklingError, ValueError, LookupError, TypeError, AttributeError)


class _Unpickler(pickle.Unpickler):
    _checked: tuple[str, ...] = ()
    """The keys of the last dict. The next one often has the same."""

    def persistent_load(self, call: tuple[Any, tuple[Any, ...]]) -> object:
        target, items = call
        keys = items[::2]
        if keys != self._checked:
            _check_keys(keys)
            self._checked = keys
        target.update(zip(keys, items[1::2], strict=True))
        return target

    def find_class(self, module: str, name: str, /) -> NoReturn:
        raise _not_plain("GLOBAL")


def load(data: bytes | bytearray) -> object:
    """Parts of the result may be shared or hold themselves, so never walk it whole."""
    try:
        # Without a buffer to peek into, the unpickler calls `read` for each opcode.
        return _Unpickler(io.BufferedReader(_rewritten(memoryview(data)))).load()
    except _DAMAGE:
        raise InputError("the pickle is cut short or damaged: copy or dump it again") from None


def _rewritten(data: memoryview) -> io.BytesIO:
    """Steps from opcode to opcode exactly as the unpickler will."""
    copy = io.BytesIO()
    counting = len(data) > MAX_OPCODES
    opcodes = copied = at = 0
    while True:
        run = _UNCHANGED_RUN.match(data, at)
        end = run.end() if run else at
        if counting:
            opcodes += len(re.findall(_UNCHANGED, data[at:end], re.DOTALL)) + 1
            if opcodes > MAX_OPCODES:
                raise InputError(f"the pickle has over {MAX_OPCODES:,} items: dump fewer entries")
        code = data[end]
        if code in _CALLBACKS:
            copy.write(data[copied:end])
            copy.write(_CALLBACKS[code])
            copied = at = end + 1
        elif code in _LENGTH_BYTES:
            at = end + 1 + _LENGTH_BYTES[code]
            at += int.from_bytes(data[end + 1 : at], "little")
        elif code in _DROPPED_BYTES:
            copy.write(data[copied:end])
            copied = at = end + _DROPPED_BYTES[code]
        elif code == pickle.LONG_BINPUT[0]:
            at = end + 5
            # Picklers count their indexes from 0, so only a damaged pickle needs a larger one.
            if int.from_bytes(data[end + 1 : at], "little") > min(end, MAX_OPCODES):
                copy.write(data[copied:end])
                copied = at
        elif code == pickle.STOP[0]:
            copy.write(data[copied : end + 1])
            copy.seek(0)
            return copy
        elif end > at:  # The run may have reached its bound.
            at = end
            opcodes -= 1
        elif code in _FIXED_LENGTH:
            raise pickle.UnpicklingError("the last opcode lacks its argument")
        else:
            raise _not_plain(_NAMES[code])


def _check_keys(keys: tuple[Any, ...]) -> None:
    if not _TEXT_KEYS.issuperset(map(type, keys)):
        raise InputError("the pickle has a key that is not text, so it is not loaded")
    if keys and max(map(len, keys)) > MAX_KEY_CHARS:
        raise InputError(f"the pickle has a key of over {MAX_KEY_CHARS:,} characters")


def _not_plain(opcode: str) -> InputError:
    return InputError(f"the pickle holds more than plain data ({opcode}), so it is not loaded")
