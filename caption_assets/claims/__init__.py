"""What a caption says is in the picture, the questions that test it, and the caption without it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from caption_assets.claims.vocabulary import UNCOUNTED, is_plural

VERSION = 2  # of finding and asking. Stored claims of another version are verified again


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
    # An image that "contains a table" is taken for one of a document.
    verb = "the photo show" if noun in ("table", "tables") else "the image contain"
    return f"Answer Yes or No. Does {verb} {claim}?"


def questions(claims: Sequence[Claim]) -> list[str]:
    """One for each distinct claim, in the text's order."""
    return list(dict.fromkeys(question(each.claim) for each in claims))


def answered(claims: Sequence[Claim], supports: Iterable[float | None]) -> tuple[Claim, ...]:
    """The claims with their supports, which are in the order of `questions`."""
    support = dict(zip(questions(claims), supports, strict=True))
    return tuple(each._replace(support=support[question(each.claim)]) for each in claims)
