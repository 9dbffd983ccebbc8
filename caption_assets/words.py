"""What it means for a text to hold a word or a phrase, in any case and script."""

from collections.abc import Iterable

import regex

# A character of a script that puts no spaces between words, whose words therefore match anywhere.
# U+30FC is kana's mark for a long vowel, which Unicode assigns to no script.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# Or a digit, or a mark such as a Devanagari vowel sign. A variation selector ends an emoji.
LETTER = regex.compile(rf"(?:(?!{UNSPACED}|\p{{Variation_Selector}})[\p{{L}}\p{{M}}\p{{N}}])")
_SPACE = regex.compile(r"\s+")


def folded(text: str) -> str:
    return _SPACE.sub(" ", text.casefold().replace("\u2019", "'"))


def whole_words(phrases: Iterable[str]) -> regex.Pattern[str]:
    """Finds any of them in a `folded` text, but not within a longer word."""
    by_edges: dict[tuple[bool, bool], list[str]] = {}
    for phrase in sorted(folded(each).strip() for each in phrases):
        edges = bool(LETTER.match(phrase)), bool(LETTER.match(phrase[-1]))
        by_edges.setdefault(edges, []).append(regex.escape(phrase))
    before, after = f"(?<!{LETTER.pattern})", f"(?!{LETTER.pattern})"
    return regex.compile(
        "|".join(
            f"{before * starts}(?:{'|'.join(spellings)}){after * ends}"
            for (starts, ends), spellings in by_edges.items()
        )
    )
