from hypothesis import given
from hypothesis import strategies as st

from rankwatch.text import printable


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\nb\u202e") == r"a\x1b[2J\nb\u202e"


def test_other_scripts_are_kept():
    assert printable("訓練 größe\n") == r"訓練 größe\n"


@given(st.text(st.characters()))
def test_any_text_becomes_printable(text):
    assert printable(text).isprintable()
