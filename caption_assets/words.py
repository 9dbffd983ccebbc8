"""What it means for a text to hold a word or a phrase, in any case and script."""

import re
from collections.abc import Iterable

# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between words, so theirs match anywhere.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
LETTER = re.compile(rf"[^\W_{_UNSPACED}]")  # or a digit
_SPACE = re.compile(r"\s+")


def folded(text: str) -> str:
    return _SPACE.sub(" ", text.casefold().replace("\u2019", "'"))


def whole_words(phrases: Iterable[str]) -> re.Pattern[str]:
    """Finds any of them in a `folded` text, but not within a longer word."""
    by_edges: dict[tuple[bool, bool], list[str]] = {}
    for phrase in sorted(folded(each).strip() for each in phrases):
        edges = bool(LETTER.match(phrase)), bool(LETTER.match(phrase[-1]))
        by_edges.setdefault(edges, []).append(re.escape(phrase))
    before, after = f"(?<!{LETTER.pattern})", f"(?!{LETTER.pattern})"
    return re.compile(
        "|".join(
            f"{before * starts}(?:{'|'.join(spellings)}){after * ends}"
            for (starts, ends), spellings in by_edges.items()
        )
    )
