"""Where the sentences of a finished caption end, in prose and in Markdown."""

import regex

from caption_assets.replies import sentence_ends

# Beside those of `sentence_ends`: a line's end, and the full stops of other scripts.
_OTHER_END = regex.compile(r"(?<=\S)(?=[^\S\n]*\n)|[\u0964\u0965\u06d4\u061f\u0589\u1362\uff61]")
_CLOSERS = regex.compile(r"[\p{Pe}\p{Pf}\u3002\uff01\uff1f]*")
# A list's number, a heading, a line that leads on to the next, or a mark within a sentence.
_NO_END = regex.compile(
    r"(?m)(?<=^[^\S\n]*(?:\d+\.|#+ [^\n]{0,80}|(?:\d+\. )?\*\*[^\n*]*\*\*|[^\w\n]{1,80}))"
    r"|(?<=[:,\uff1a][*_]*)"
    r"|(?<=\b(?i:etc|inc|ltd|co|bros|ft|in|lbs?|oz|no|ca|fig|vol|ave)\.|\.\.\.|[\"\u201d)])"
    r"(?= [\p{Ll}\d(])"
)


def all_sentence_ends(text: str) -> list[int]:
    """In order. The text's own end is one if it has a full stop, unless that may be 3.5's."""
    followed = text if text[-2:-1].isdigit() else f"{text} "
    found = [*sentence_ends(followed), *(each.end() for each in _OTHER_END.finditer(text))]
    ends = {_CLOSERS.match(text, end).end() for end in found if not _NO_END.match(text, end)}
    return sorted(ends)
