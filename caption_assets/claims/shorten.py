"""Where a sentence can end early, so that a doubted detail does not take the true ones with it."""

import re
from collections.abc import Sequence

from caption_assets.claims import Claim

_VERB = re.compile(
    r"\b(?:is|are|has|have|depicts|shows|features|captures|showcases|includes|contains|holds"
    r"|wears|sits|stands|lies|rests|walks)\b",
    re.I,
)
# Words that need more to follow: the verb of a new clause, or the second of a pair.
_OPENS = re.compile(
    r"\b(?:which|that|who|whose|where|while|as|although|though|when|if|because|but|yet|so"
    r"|between|both|either|only|from|mix|variety|combination|one)\b|, and\b|[:;(\"\u201c]",
    re.I,
)
_STARTS_A_CLAUSE = re.compile(r"(?:while|as|although|though|when|if|because|what)\b", re.I)
_HAS_ITS_OWN_VERB = re.compile(r"\b(?:which|that|who|where)\s+(?:\w+\s+){0,3}\Z", re.I)
# What may follow a thing and be left out.
_ADDITION = re.compile(
    r", | (?:and|with|that|which|while|in|on|at|near|next to|beside|behind|under|against|along"
    r"|(?!having)\w{2,}(?:ing|ed)) "
)
_LAST_OF_A_LIST = re.compile(r", (?=(?:an?|some|two|three|several) (?:(?!and\b)[\w -])+\Z)")


def doubted(claims: Sequence[Claim], below: float) -> list[Claim]:
    return [each for each in claims if each.support is not None and each.support < below]


def early_end(text: str, claims: Sequence[Claim], below: float) -> int | None:
    """After the last thing before a sentence's first doubted one, if it is whole by then.

    `claims` are that sentence's. "A bed is in a room with a TV." can end after "room".
    """
    start, doubt = claims[0].sentence_start, min(each.start for each in doubted(claims, below))
    verb = _VERB.search(text, start, doubt)
    if not verb or _STARTS_A_CLAUSE.match(text, start):
        return None
    if _HAS_ITS_OWN_VERB.search(text, start, verb.start()):
        return None
    opened = _OPENS.search(text, verb.end(), doubt)
    latest = opened.start() if opened else doubt
    ends = [each.end for each in claims if verb.end() < each.end <= latest]
    return next((end for end in sorted(ends, reverse=True) if _ADDITION.match(text, end)), None)


def finished(opening: str) -> str:
    """A sentence's first part as a sentence. "A bed, a lamp" becomes "A bed and a lamp"."""
    verb = _VERB.search(opening)
    last = _LAST_OF_A_LIST.search(opening, verb.end() if verb else 0)
    return f"{opening[: last.start()]} and {opening[last.end() :]}." if last else f"{opening}."
