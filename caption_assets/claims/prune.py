"""Takes doubted claims out of a caption."""

from collections.abc import Sequence

from caption_assets.claims import Claim


def prune(text: str, claims: Sequence[Claim], below: float) -> str:
    """Without the sentences that hold a claim whose support is `below` this. It may be empty."""
    spans = {
        (each.sentence_start, each.sentence_end)
        for each in claims
        if each.support is not None and each.support < below
    }
    for start, end in sorted(spans, reverse=True):
        text = text[:start] + text[end:].lstrip()
    return text.strip()
