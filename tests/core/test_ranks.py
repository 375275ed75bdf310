import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch import ranks


@given(st.sets(st.integers(0, 60)).map(sorted))
def test_compressing_keeps_the_ranks(members):
    items = ranks.compress(members)
    assert ranks.expand(items) == members
    assert ranks.count(items) == len(members)


def test_a_strided_group_is_one_range():
    assert ranks.compress(range(3, 16_384, 8)) == [(3, 16_380, 8)]


def test_overlapping_items_expand_once_and_count_twice():
    items = [5, (0, 6, 1)]
    assert ranks.expand(items) == [0, 1, 2, 3, 4, 5]
    assert ranks.count(items) == 7


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ([3, 3], "rank 3"),
        ([7, 0, 1, 2, 4, 6], "ranks 0-2, 4, 6-7"),
        (range(0, 4000, 2), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 1,992 more"),
    ],
)
def test_ranks_are_named_briefly(members, expected):
    assert ranks.name_ranks(members) == expected
