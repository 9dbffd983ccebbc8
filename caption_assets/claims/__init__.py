"""What a caption says is in the picture, the questions that test it, and the caption without it."""

from typing import NamedTuple

from caption_assets.claims.vocabulary import is_plural

VERSION = 1  # of finding and asking. Stored claims of another version are verified again


class Claim(NamedTuple):
    """Each span is a slice of the caption."""

    claim: str  # "dog", "red bus"
    start: int
    end: int
    sentence_start: int
    sentence_end: int
    support: float | None = None  # the verifier's probability of Yes rather than No


def question(claim: str) -> str:
    """All start alike, as the engine computes those words once for a picture."""
    if is_plural(claim.rpartition(" ")[2]):
        return f"Answer Yes or No. Are there {claim} in the image?"
    article = "an" if claim.startswith(tuple("aeiou")) else "a"
    return f"Answer Yes or No. Is there {article} {claim} in the image?"
