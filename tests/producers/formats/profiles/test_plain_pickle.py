import contextlib
import pickle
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


def test_a_huge_memo_index_costs_nothing():
    assert plain_pickle.load(b"\x80\x02}r\xff\xff\xff\x7f.") == {}


def test_a_deeply_nested_key_is_never_hashed():
    with pytest.raises(InputError, match="not text"):
        plain_pickle.load(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.")


def test_the_number_of_items_is_bounded(monkeypatch):
    monkeypatch.setattr(plain_pickle, "MAX_OPCODES", 100)
    with pytest.raises(InputError, match="over 100 items"):
        plain_pickle.load(pickle.dumps([None] * 200))
