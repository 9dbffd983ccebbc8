"""A caption as lines of sentences, with Markdown's list marks set apart."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from caption_assets.sentences import all_sentence_ends

Span = tuple[int, int]

_LINE = re.compile(r"[^\n]+")
_MARK = re.compile(r"([^\S\n]*+)(?:(#{1,6})|([-*+\u2022])|(\d{1,3})[.)])(?:[^\S\n]++|$)|\s*+")
_BOLD = re.compile(r"\*\*[^*]+\*\*:?")
_COLON = re.compile(r":[*_]*\Z")
_TAG = re.compile(r"[^,\s](?:(?:[^,]|(?<=\d),(?=\d))*[^,\s])?")
_PROSE = re.compile(r"\b(?:is|are|was|were|has|have|the)\b|, (?:and|or|with|which)\b|[.!?:] ", re.I)
_QUOTE = re.compile(r'(?<!\w)["\u201c]([^"\u201c\u201d]{1,300}+)["\u201d]')
_TAG_WORDS = 3  # in the mean tag, at most


class Line(NamedTuple):
    start: int
    end: int  # short of trailing white space
    sentences: list[Span]  # without the line's mark. In a list of tags, each tag is one
    indent: int
    heading: int  # the count of its #s. A line that is all bold ranks below those
    is_item: bool
    number: Span | None  # of a numbered item
    leads_in: bool  # what follows it belongs to it: it is a heading, or ends in a colon
    is_tags: bool


def lines(text: str) -> Iterator[Line]:
    """Those that are not blank."""
    for line in _LINE.finditer(text):
        start, end = line.start(), line.start() + len(line[0].rstrip())
        if start == end:
            continue
        mark = _MARK.match(text, start, end)
        assert mark is not None
        body = text[mark.end() : end]
        is_item, is_bold = bool(mark[3] or mark[4]), bool(_BOLD.fullmatch(body))
        heading = len(mark[2] or "") or (7 if is_bold and not is_item else 0)
        leads_in = bool(heading or is_bold or _COLON.search(body))
        tags = [] if leads_in else _tags(body)
        yield Line(
            start,
            end,
            [(mark.end() + first, mark.end() + last) for first, last in tags or _sentences(body)],
            len(mark[0] if mark[1] is None else mark[1]),
            heading,
            is_item,
            mark.span(4) if mark[4] else None,
            leads_in,
            bool(tags),
        )


def _tags(body: str) -> list[Span]:
    """Empty for prose."""
    if body.count(",") < 2 or _PROSE.search(body):
        return []
    tags = [tag.span() for tag in _TAG.finditer(body.removesuffix("."))]
    return tags if len(tags) > 2 and len(body.split()) <= _TAG_WORDS * len(tags) else []


def _sentences(body: str) -> Iterator[Span]:
    quoted = {index for quote in _QUOTE.finditer(body) for index in range(*quote.span(1))}
    ends = [end for end in all_sentence_ends(body) if end not in quoted]
    for start, end in itertools.pairwise([0, *ends, len(body)]):
        if sentence := body[start:end].lstrip():
            yield end - len(sentence), end
