import pytest

from rankwatch.units import counted, duration, to_ns


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(25e-6, "25 µs"), (0.004, "4 ms"), (5.24, "5.2 s"), (480, "8.0 min"), (9000, "2.5 h")],
)
def test_a_duration_takes_the_unit_that_fits(seconds, expected):
    assert duration(to_ns(seconds)) == expected


def test_counts_agree_with_their_noun():
    assert [counted(n, "rank") for n in (0, 1, 1024)] == ["0 ranks", "1 rank", "1,024 ranks"]
