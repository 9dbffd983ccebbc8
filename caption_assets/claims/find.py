"""Finds the claims of a caption."""

import re

from caption_assets.claims import Claim


def find_claims(text: str) -> list[Claim]:
    """In the text's order. One that is made several times is listed each time."""
    return [
        Claim(noun[1], *noun.span(1), *sentence.span())
        for sentence in re.finditer(r"\S[^.\n]*\.?", text)
        for noun in re.compile(r"\b[Aa]n? (\w+)").finditer(text, *sentence.span())
    ]
