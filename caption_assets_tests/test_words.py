"""Which texts hold a word."""

import pytest

from caption_assets.words import folded, whole_words


@pytest.mark.parametrize(
    ("word", "text", "found"),
    [
        ("cat", "The Cat's toy", True),
        ("cat", "a catfish", False),
        ("cat", "a_cat_toy", True),
        ("cat", "\u2764\ufe0fcat", True),
        ("猫", "一只猫在睡觉", True),
        ("𠮷", "𠮷𠮷", True),  # Han beyond the basic plane
        ("ﾈｺ", "ｸﾛﾈｺ", True),  # half-width kana
        ("cat", "キュートーcat", True),
        ("कम", "पानी कम है", True),
        ("कम", "पानी की कमी", False),  # a vowel sign makes it another word
        ("cafe", "a cafe\u0301", False),
    ],
)
def test_a_word_is_found_whole_or_in_a_script_without_spaces_anywhere(word, text, found):
    assert bool(whole_words([word]).search(folded(text))) == found
