"""How a sentence can do without its doubted details, so that the true ones stay."""

import re
from collections.abc import Collection, Sequence

from caption_assets.claims import Claim
from caption_assets.claims.clauses import (
    FRAMES,
    REFERS_BACK,
    Clause,
    clauses,
    main_verb,
    opening_cuts,
)
from caption_assets.claims.cuts import ADDITION, VERB, Cut, item_cuts, modifier_cut
from caption_assets.claims.vocabulary import stems

# Words that need more to follow: the verb of a new clause, or the second of a pair.
_OPENS = re.compile(
    r"\b(?:(?:which|that|who)(?! (?:is|are|has|have)\b)|whose|where|while|as|although|though"
    r"|when|if|because|but|yet|so|between|both|either|only|from|mix|combination|one)\b"
    r"|, and\b|[:;(\"\u201c]",
    re.I,
)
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


def cuts(text: str, claims: Sequence[Claim], below: float) -> list[Cut]:
    """In order, those that rid a sentence of its doubted claims. `claims` are that sentence's."""
    found, done = list[Cut](), claims[0].sentence_start
    for clause, own in _kept(text, claims, below):
        found += [Cut(done, clause.link if found else clause.start), *own]
        done = clause.end
    found.append(Cut(done, claims[0].sentence_end))
    return [cut for cut in found if cut.start < cut.end or cut.instead]


def shortened(text: str, claims: Sequence[Claim], below: float) -> str:
    """The sentence of these claims without the doubted ones, or nothing."""
    sentence, has_its_end = "", False
    for clause, own in _kept(text, claims, below):
        wording, done = "", clause.start
        for cut in own:
            wording, done = wording + text[done : cut.start] + cut.instead, cut.end
        wording = _finished(wording) if done == clause.end else wording + text[done : clause.end]
        sentence += (text[clause.link : clause.start] if sentence else "") + wording
        has_its_end = done < clause.end == claims[0].sentence_end
    if sentence and not text[claims[0].sentence_start].islower():
        sentence = sentence[0].upper() + sentence[1:]
    if not sentence or has_its_end:
        return sentence
    return sentence + (".**" if sentence.count("**") % 2 else ".")


def _kept(text: str, claims: Sequence[Claim], below: float) -> list[tuple[Clause, list[Cut]]]:
    """The clauses that stay, each with its cuts. None do unless they name a thing."""
    things = list({each.end: each for each in sorted(claims, key=lambda c: c.start)}.values())
    doubted_ends, modifiers = _modifier_cuts(text, things, doubted(claims, below))
    kept, has_lost, named = list[tuple[Clause, list[Cut]]](), False, set[str]()
    for clause in clauses(text, things):
        doubts = {each for each in clause.things if each.end in doubted_ends}
        own = [cut for cut in modifiers if clause.start <= cut.start < clause.end]
        found = _clause_cuts(text, clause, doubts, own)
        if found is not None and (not has_lost or _outlives_a_loss(text, clause, found, named)):
            kept.append((clause, found))
            named.update(each.claim for each in _uncut(clause.things, found))
        elif not kept and FRAMES.search(text, clause.start, clause.end):
            return []
        has_lost |= bool(doubts)
    return kept if named else []


def _outlives_a_loss(text: str, clause: Clause, found: list[Cut], named: Collection[str]) -> bool:
    """Whether it names a new thing, and needs none of the words that were cut before it."""
    if all(each.claim in named for each in _uncut(clause.things, found)):
        return False
    end = found[-1].start if found and found[-1].end == clause.end else clause.end
    return not REFERS_BACK.search(text, clause.start, end)


def _modifier_cuts(
    text: str, things: Sequence[Claim], weak: Sequence[Claim]
) -> tuple[set[int], list[Cut]]:
    """The ends of the things that must go, and the cuts of the others' colours and counts."""
    ends, named, found = set[int](), set[str](), list[Cut]()
    for thing in things:
        nouns = stems(thing.claim.rpartition(" ")[2])
        for claim in (each for each in weak if each.end == thing.end):
            # Without its colours, "a red car and a blue car" would say the same twice.
            if claim != thing and named.isdisjoint(nouns) and (cut := modifier_cut(text, claim)):
                found.append(cut)
            else:
                ends.add(thing.end)
        named.update(nouns)
    return ends, found


def _clause_cuts(
    text: str, clause: Clause, doubts: Collection[Claim], modifiers: list[Cut]
) -> list[Cut] | None:
    """In order, and apart. None if it must go whole."""
    found = [*modifiers, *opening_cuts(text, clause, doubts)]
    found += item_cuts(text, _uncut(clause.things, found), doubts)
    left = _uncut(clause.things, found)
    if in_doubt := [each.start for each in left if each in doubts]:
        ends = _early_ends(text, clause, left, min(in_doubt))
        if not (ends := [end for end in ends if not any(c.start < end < c.end for c in found)]):
            return None
        found.append(Cut(max(ends), clause.end))
    apart: list[Cut] = []
    for cut in sorted(found, key=lambda each: (each.start, -each.end)):
        if not apart or cut.start >= apart[-1].end:
            apart.append(cut)
        elif cut.end > apart[-1].end:  # as those of "two" and "white" may
            apart[-1] = cut._replace(start=apart[-1].start)
    return apart


def _uncut(things: Sequence[Claim], found: Sequence[Cut]) -> list[Claim]:
    return [each for each in things if not any(c.start <= each.start < c.end for c in found)]


def _early_ends(text: str, clause: Clause, things: Sequence[Claim], doubt: int) -> list[int]:
    """The places before the `doubt` at which a clause is whole, and has named a thing.

    "A bed is in a room with a TV." can end after "room".
    """
    if not (verb := main_verb(text, clause)):
        return []
    opened = _OPENS.search(text, verb.end(), doubt)
    latest = opened.start() if opened else doubt
    ends = [each.end for each in things if ADDITION.match(text, each.end)]
    ends += (each.start() for each in _AFTERTHOUGHT.finditer(text, things[0].end, doubt))
    return [end for end in ends if verb.end() < end <= latest]


def _finished(opening: str) -> str:
    """A clause's first part as a clause. "A bed, a lamp" becomes "A bed and a lamp"."""
    verb = VERB.search(opening)
    last = _LAST_OF_A_LIST.search(opening, verb.end() if verb else 0)
    return f"{opening[: last.start()]} and {opening[last.end() :]}" if last else opening
