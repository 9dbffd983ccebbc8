"""How a sentence can do without its doubted details, so that the true ones stay."""

import re
from collections.abc import Sequence

from caption_assets.claims import Claim
from caption_assets.claims.cuts import ADDITION, VERB, Cut, item_cuts, modifier_cut
from caption_assets.claims.vocabulary import stems

# Words that need more to follow: the verb of a new clause, or the second of a pair.
_OPENS = re.compile(
    r"\b(?:which|that|who|whose|where|while|as|although|though|when|if|because|but|yet|so"
    r"|between|both|either|only|from|mix|variety|combination|one)\b|, and\b|[:;(\"\u201c]",
    re.I,
)
_STARTS_A_CLAUSE = re.compile(r"(?:while|as|although|though|when|if|because|what)\b", re.I)
_HAS_ITS_OWN_VERB = re.compile(r"\b(?:which|that|who|where)\s+(?:\w+\s+){0,3}\Z", re.I)
_AFTERTHOUGHT = re.compile(
    r", (?:which|(?:some|one) of wh\w+|with|while|possibly|likely|and there|suggesting|indicating"
    r"|adding|creating|providing|making|giving|allowing|revealing) "
)
_LAST_OF_A_LIST = re.compile(
    r", (?=(?:an?|some|two|three|several) "
    r"(?:[\w-]+, (?!(?:an?|some|two|three|several) ))*(?:(?!and\b)[\w -])+\Z)"
)


def doubted(claims: Sequence[Claim], below: float) -> list[Claim]:
    return [each for each in claims if each.support is not None and each.support < below]


def cuts(text: str, claims: Sequence[Claim], below: float) -> list[Cut] | None:
    """In order, those that rid a sentence of its doubted claims. None if it must go whole.

    `claims` are that sentence's.
    """
    things = {each.end: each for each in sorted(claims, key=lambda each: each.start)}
    doubts, named, found = set[Claim](), set[str](), list[Cut]()
    weak = set(doubted(claims, below))
    for claim in sorted(claims, key=lambda each: (each.end, each.start)):
        thing = things[claim.end]
        nouns = stems(thing.claim.rpartition(" ")[2])
        if claim in weak:
            # Without its colours, "a red car and a blue car" would say the same twice.
            if claim != thing and named.isdisjoint(nouns) and (cut := modifier_cut(text, claim)):
                found.append(cut)
            else:
                doubts.add(thing)
        if claim == thing:
            named.update(nouns)
    found += item_cuts(text, list(things.values()), doubts)
    left = [t for t in things.values() if not any(c.start <= t.start < c.end for c in found)]
    if in_doubt := [each.start for each in left if each in doubts]:
        if not (end := _early_end(text, left, min(in_doubt))):
            return None
        found.append(Cut(end, claims[0].sentence_end, "."))
    apart: list[Cut] = []
    for cut in sorted(found, key=lambda each: (each.start, -each.end)):
        if not apart or cut.start >= apart[-1].end:
            apart.append(cut)
        elif cut.end > apart[-1].end:  # as those of "two" and "white" may
            apart[-1] = cut._replace(start=apart[-1].start)
    return apart


def shortened(text: str, claims: Sequence[Claim], below: float) -> str:
    """The sentence of these claims without the doubted ones, or nothing."""
    if not (found := cuts(text, claims, below)):
        return ""
    start, end = claims[0].sentence_start, claims[0].sentence_end
    sentence, done = "", start
    for cut in found:
        sentence, done = sentence + text[done : cut.start] + cut.instead, cut.end
    sentence += text[done:end]
    if not text[start].islower():
        sentence = sentence[0].upper() + sentence[1:]
    return _finished(sentence[:-1]) if done == end else sentence


def _early_end(text: str, things: Sequence[Claim], doubt: int) -> int | None:
    """The last place before the `doubt` at which a sentence is whole, and has named a thing.

    "A bed is in a room with a TV." can end after "room".
    """
    start = things[0].sentence_start
    verb = VERB.search(text, start, doubt)
    if not verb or _STARTS_A_CLAUSE.match(text, start):
        return None
    if _HAS_ITS_OWN_VERB.search(text, start, verb.start()):
        return None
    opened = _OPENS.search(text, verb.end(), doubt)
    latest = opened.start() if opened else doubt
    ends = [each.end for each in things if ADDITION.match(text, each.end)]
    ends += (each.start() for each in _AFTERTHOUGHT.finditer(text, things[0].end, doubt))
    return max((end for end in ends if verb.end() < end <= latest), default=None)


def _finished(opening: str) -> str:
    """A sentence's first part as a sentence. "A bed, a lamp" becomes "A bed and a lamp"."""
    verb = VERB.search(opening)
    last = _LAST_OF_A_LIST.search(opening, verb.end() if verb else 0)
    return f"{opening[: last.start()]} and {opening[last.end() :]}." if last else f"{opening}."
