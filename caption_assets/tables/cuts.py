"""Where a caption may be cut: after a sentence or a tag, or else within its first sentence."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from caption_assets.sentences import all_sentence_ends
from caption_assets.words import UNSPACED

_CLAUSE_END = regex.compile(r"[,;](?!\d)|[\u3001\uff0c\uff1b\u060c]|\s[-\u2013]\s|\u2014")
_WORD_END = regex.compile(rf"(?<=\S)(?=\s)|(?<={UNSPACED}\p{{M}}*)(?!\p{{M}})")
_CHARACTER = regex.compile(r"\X")
_DANGLING = regex.compile(
    r"(?r)(?:[\s,;:(\u3001\uff0c-]|(?<=\s)(?:an?|the|and|or|but|of|in|on|at|to|by|for|from|with"
    r"|as|is|are|has|its|his|her|their|that|which|while))+\Z"
)
_TAG_CHARS = 24  # the mean length of a list's tags, at most


class Cut(NamedTuple):
    text: str
    clipped: bool  # whether it ends within a sentence


def cuts(text: str, most: int) -> Iterator[Cut]:
    """The text's shorter beginnings of at most `most` characters, best first.

    With all of its length as `most`, it is taken to be cut off. It then loses its unfinished
    sentence, tag or clause, and no mere word, as that would leave it cut off still.
    """
    ends = all_sentence_ends(text)
    yield from (Cut(text[:end], False) for end in reversed(ends) if end <= most)

    first = text[: ends[0]] if ends else text
    clauses = [mark.start() for mark in _CLAUSE_END.finditer(first)]
    is_tags = not ends and len(clauses) >= 2 and len(text) <= _TAG_CHARS * (len(clauses) + 1)
    least = 1 if is_tags else most // 2  # "In the foreground" alone is no caption
    for end in reversed(clauses):
        if least <= end <= most and (kept := text[:end].rstrip()):
            yield Cut(kept, not is_tags)

    if most < len(text):
        for pattern in (_WORD_END, _CHARACTER):
            places = [each.end() for each in pattern.finditer(first[: most + 1])]
            for end in reversed(places):
                if end <= most and (kept := _DANGLING.sub("", text[:end], count=1)):
                    yield Cut(kept, True)
