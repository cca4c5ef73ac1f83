import pytest

from snugfit.system.terminal import printable


@pytest.mark.parametrize(
    "text", ["Bonjour\xa0!", "a\u200cb", "好\u3000的", "9.41\u202fAM.png", "two\nlines"]
)
def test_ordinary_text_is_left_alone(text):
    assert printable(text) == text


def test_what_steers_a_terminal_is_spelled_out():
    assert printable("\x1b[2J\r\x9b\u202e\udce9") == r"\x1b[2J\r\x9b\u202e\udce9"
