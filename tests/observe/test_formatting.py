import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from phoenix._observe.formatting import show_bytes, show_seconds
from phoenix._terminal import plain


@given(st.text(st.characters(exclude_categories=())))
def test_no_control_character_gets_through(text):
    assert not any(unicodedata.category(letter) in ("Cc", "Cs") for letter in plain(text))


def test_controls_are_spelt_out_and_other_text_is_kept():
    assert plain("\x1b[2J\x9b\r\n\u202e") == r"\x1b[2J\x9b\r\n\u202e"
    assert plain("größe\t行\n[bold]\x07", lines=True) == "größe\t行\n[bold]\\x07"


def test_figures_have_three_digits_at_every_boundary():
    assert [show_bytes(n) for n in (0, 999, 999_600, 1.5e9)] == ["0 B", "999 B", "1 MB", "1.5 GB"]
    assert [show_seconds(s) for s in (2e-6, 0.9996, 6000)] == ["2 us", "1 s", "100 min"]
