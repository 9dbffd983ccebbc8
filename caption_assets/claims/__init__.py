"""What a caption says is in the picture, the questions that test it, and the caption without it."""

from typing import NamedTuple

from caption_assets.claims.vocabulary import UNCOUNTED, is_plural

VERSION = 1  # of finding and asking. Stored claims of another version are verified again


class Claim(NamedTuple):
    """Each span is a slice of the caption."""

    claim: str  # dog, red bus, three cats, "STOP"
    start: int
    end: int
    sentence_start: int
    sentence_end: int
    support: float | None = None  # the verifier's probability of Yes rather than No


def question(claim: str) -> str:
    """The claim comes last, as the engine computes the words before it once for a picture."""
    noun = claim.rpartition(" ")[2]
    if claim.startswith('"'):
        claim = f"the text {claim}"
    elif not is_plural(noun) and noun not in UNCOUNTED:
        claim = f"{'an' if claim.startswith(tuple('aeiou')) else 'a'} {claim}"
    return f"Answer Yes or No. Does the image contain {claim}?"
