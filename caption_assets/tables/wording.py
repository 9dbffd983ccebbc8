"""A variant's prefix, suffix and replacements. On a text that has them, they change nothing."""

from collections.abc import Mapping

import regex

from caption_assets.config.schema import Variant
from caption_assets.words import UNSPACED

_LETTER = rf"(?:(?!{UNSPACED})\w)"
_IS_LETTER = regex.compile(_LETTER)
# "man" is no word of "woman" or "man-made", but is one of "man's".
_WORD_START = rf"(?<!{_LETTER}-?)"
_WORD_END = rf"(?!-?{_LETTER}|['\u2019](?![sS]\b){_LETTER})"
_ENDS_WORD = regex.compile(_WORD_END)
_FOLLOWS_WORD = regex.compile(r"[,.;:!?]\s|['\u2019][sS]\b")
_SENTENCE_END = regex.compile(r"(?:\A|[\p{Sentence_Terminal}:\n])[\s\p{Pe}\p{Pf}\"']*\Z")
_GAP = "\ufdd0"  # marks where words were deleted; Unicode keeps it for such use
_GAPS = regex.compile(
    rf"([,;]?)(?<![ \t](?=[ \t]))([ \t]*+){_GAP}(?:[ \t,;]*{_GAP})*([ \t]*)([,;.!?]?)"
)


class Wording:
    def __init__(self, settings: Variant) -> None:
        self._prefix, self._suffix = settings.prefix, settings.suffix
        self._replacements = _Replacements(settings.replace)
        prefix, suffix = self._prefix.strip(), self._suffix.strip()
        self._affixes = []
        if prefix:
            self._affixes.append(regex.compile(rf"(?i)\A(?:{_literal(prefix)}\s*)+"))
        if suffix:
            self._affixes.append(regex.compile(rf"(?ir)(?:\s*{_literal(suffix)})+\Z"))

    @property
    def prefix_is_a_sentence(self) -> bool:
        """Whether a new sentence starts after the prefix, as it does after none."""
        return bool(_SENTENCE_END.search(self._prefix))

    def body(self, text: str) -> str | None:
        """The text without prefix or suffix, and with its replacements. None if they delete it."""
        replaced = self._replacements.apply(bare := self.bare(text))
        if replaced == bare:
            return bare
        return self.bare(replaced) if any(map(str.isalnum, replaced)) else None

    def whole(self, body: str) -> str:
        """With a space where two words would become one."""
        text = self.bare(body)
        if _IS_LETTER.match(self._prefix[-1:]) and not _ENDS_WORD.match(text):
            text = f" {text}"
        text = (self._prefix.rstrip() if _FOLLOWS_WORD.match(text) else self._prefix) + text
        if _IS_LETTER.match(text[-1:]) and _IS_LETTER.match(self._suffix):
            text = f"{text} "
        return (text + self._suffix).strip()

    def bare(self, text: str) -> str:
        """Without prefix or suffix."""
        text = text.strip()
        for affix in self._affixes:
            text = affix.sub("", text, count=1)
        return text


class _Replacements:
    """Replaces whole words in one pass, the longest phrase first."""

    def __init__(self, table: Mapping[str, str]) -> None:
        rules = {old.strip(): new.strip() for old, new in table.items()}
        patterns = [regex.compile(_phrase(old)) for old in rules]
        # With dog = "ohwx dog", an "ohwx dog" that is there already must stay as it is.
        done = [new for new in rules.values() if any(each.search(new) for each in patterns)]
        # Of equally long ones, a rule goes before a result, and one with capitals before the rest.
        self._rules: list[tuple[str, str | None]] = sorted(
            [*rules.items(), *((new, None) for new in done)],
            key=lambda rule: (-len(rule[0]), rule[1] is None, rule[0].islower()),
        )
        self._pattern = regex.compile(
            "|".join(f"({_phrase(old, any_case=new is None)})" for old, new in self._rules)
        )

    def apply(self, text: str) -> str:
        if not self._rules:
            return text
        text = self._pattern.sub(self._replace, text)
        return _GAPS.sub(_close_gap, text) if _GAP in text else text

    def _replace(self, match: regex.Match) -> str:
        found, (old, new) = match[0], self._rules[match.lastindex - 1]
        if new is None:
            return found
        if not new:
            return _GAP
        # "A man" becomes "A person". Any other word may be a trigger, whose case counts.
        first = new.split()[0]
        if old.islower() and found.lower().split()[0] == first:
            return found.split()[0] + new[len(first) :]
        return new


def _close_gap(match: regex.Match) -> str:
    """Leaves one space or mark of those around deleted words, and none at the text's ends."""
    before, left, right, after = match.groups()
    if match.start() == 0:
        return ""
    if after or match.end() == len(match.string):
        return after
    return before + (left and right if not before else left or right)


def _phrase(text: str, any_case: bool = False) -> str:
    """A pattern for a phrase. One with no capital letter matches in any case."""
    return f"(?i:{_literal(text)})" if any_case or text.islower() else _literal(text)


def _literal(text: str) -> str:
    """A pattern for the text as it is, but never for a part of a word."""
    return as_whole_words(text, r"\s+".join(map(regex.escape, text.split())))


def as_whole_words(text: str, pattern: str) -> str:
    """Keeps a pattern for the text from matching a part of a word."""
    start = _WORD_START if _IS_LETTER.match(text[0]) else ""
    return start + pattern + (_WORD_END if _IS_LETTER.match(text[-1]) else "")
