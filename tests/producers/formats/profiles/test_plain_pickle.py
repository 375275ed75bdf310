import contextlib
import pickle
import pickletools
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.errors import InputError
from rankwatch.producers.formats.profiles import plain_pickle

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_loads_as_it_was(value, protocol):
    assert plain_pickle.load(pickle.dumps([value, value], protocol)) == [value, value]


@given(st.integers(0, 60), st.binary(min_size=1, max_size=3))
def test_damage_raises_no_other_error(at, junk):
    data = pickle.dumps({"entries": [(1, "a"), [2.5, None]], "more": {"b": ()}}, 2)
    with contextlib.suppress(InputError):
        plain_pickle.load(data[:at] + junk + data[at + 1 :])


@pytest.mark.parametrize("protocol", range(6))
def test_no_code_is_run(tmp_path, protocol):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(InputError, match="more than plain data"):
        plain_pickle.load(pickle.dumps({"entries": Toucher()}, protocol))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("opcode", pickletools.opcodes, ids=lambda opcode: opcode.name)
def test_the_unpickler_is_given_no_opcode_that_hashes_imports_or_calls(opcode):
    allowed = {"MARK", "NONE", "NEWTRUE", "NEWFALSE", "EMPTY_LIST", "EMPTY_DICT", "EMPTY_TUPLE"}
    allowed |= {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "APPEND", "APPENDS", "BINPERSID", "STOP"}
    allowed |= {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINBYTES", "SHORT_BINBYTES"}
    allowed |= {"BINUNICODE", "SHORT_BINUNICODE", "MEMOIZE", "BINPUT", "LONG_BINPUT"}
    allowed |= {"BINGET", "LONG_BINGET"}
    for size in range(12):
        data = b"N" + opcode.code.encode("latin-1") + bytes(size) + b"."
        try:
            copy = plain_pickle._rewritten(memoryview(data)).getvalue()
        except (InputError, LookupError, pickle.UnpicklingError):
            continue
        steps = list(pickletools.genops(copy))
        assert opcode.name != "BINPERSID"
        assert {step.name for step, _, _ in steps} <= allowed
        assert steps[-1][2] == len(copy) - 1


@pytest.mark.parametrize("protocol", [3, 5])
def test_arguments_are_never_taken_for_opcodes(protocol):
    texts = [letter * size for letter in "us.c\n" for size in (*range(60), 255, 256, 70_000)]
    numbers = [int.from_bytes(b"u" * size, "little") for size in range(12)]
    value = [texts, [text.encode() for text in texts], numbers]
    assert plain_pickle.load(pickle.dumps(value, protocol)) == value


def test_a_pickle_that_is_cut_anywhere_is_damaged():
    data = pickle.dumps({"a": [1, 300, 70_000, 2**60, 0.5, "a", "long" * 20, ("b", None)]}, 2)
    for size in range(len(data)):
        with pytest.raises(InputError, match="cut short"):
            plain_pickle.load(data[:size])


def test_a_long_pickle_keeps_what_it_shares():
    value = [[] for _ in range(2**18 + 9)]
    loaded = plain_pickle.load(pickle.dumps([*value, value[-1]], 2))
    assert len(loaded) == len(value) + 1
    assert loaded[-1] is loaded[-2]


@pytest.mark.parametrize("index", [2**18 - 1, 2**18, 2**24, 2**31 - 1])
def test_a_huge_memo_index_costs_little(index):
    tracemalloc.start()
    try:
        assert plain_pickle.load(b"\x80\x02}r" + index.to_bytes(4, "little") + b".") == {}
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("key", [1, 0.5, None, ("a",), b"a"])
@pytest.mark.parametrize("others", [{}, {"b": 2}])
def test_only_text_is_a_key(key, others):
    with pytest.raises(InputError, match="not text"):
        plain_pickle.load(pickle.dumps([{"a": 1} | others, {key: 1} | others]))


def test_the_length_of_a_key_is_bounded():
    with pytest.raises(InputError, match="over 4,096 characters"):
        plain_pickle.load(pickle.dumps({"k" * 4097: 1}))


def test_a_deeply_nested_key_is_never_hashed():
    with pytest.raises(InputError, match="not text"):
        plain_pickle.load(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.")


def test_the_number_of_items_is_bounded(monkeypatch):
    data = pickle.dumps([None, 300, "text", {"a": 1}] * 900, 2)
    items = len(list(pickletools.genops(data)))
    monkeypatch.setattr(plain_pickle, "MAX_OPCODES", items)
    assert len(plain_pickle.load(data)) == 3600
    monkeypatch.setattr(plain_pickle, "MAX_OPCODES", items - 1)
    with pytest.raises(InputError, match=f"over {items - 1:,} items"):
        plain_pickle.load(data)
