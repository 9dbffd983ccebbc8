"""A sentence's main clauses, and the phrases before a verb that a clause can do without."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from caption_assets.claims import Claim
from caption_assets.claims.cuts import DETERMINER, MODIFIERS, PLACE, VERB, Cut
from caption_assets.claims.vocabulary import is_plural

_STARTS_A_CLAUSE = re.compile(r"(?:while|as|although|though|when|if|because|what)\b", re.I)
_HAS_ITS_OWN_VERB = re.compile(r"\b(?:which|that|who|where)\s+(?:\w+\s+){0,3}\Z", re.I)
_SUBORDINATE = (
    r"(?:which|that|what|who|whose|where|while|as|when|if|because"
    r"|suggesting|indicating|saying|showing)\b"
)
_LAST_SUBORDINATE = re.compile(rf".*\b(?<!such ){_SUBORDINATE}", re.I | re.S)
NEXT_CLAUSE = re.compile(
    r"(?:, (?:and|but|while|whereas)|;) (?=there(?:'s| is| are)\b"
    rf"|(?:{DETERMINER}|(?:the|its?|they|their|he|his|she|her|one|another) )"
    rf"(?:(?!and |{_SUBORDINATE})[\w'-]+ ){{0,10}}?(?:is|are|has|have|appears?|seems?|can be)\b)"
)
_QUOTES = re.compile(r'["\u201c\u201d()]')
_PRONOUNS = "its?|they|them|these|those|he|him|she|her"
_PRONOUN = re.compile(rf"\b(?:{_PRONOUNS})\b", re.I)
# Words that may mean a thing that was named before them, or what was said of it
REFERS_BACK = re.compile(
    rf"\b(?:{_PRONOUNS}|his|their|also|too|as well|another|the (?:other|same|two)|second|not$"
    r"|(?:one|some|two|three|others) (?:is|are|has|have|of))\b|\bnot\.",
    re.I,
)
# Without these, what follows would lose its label, or pass from a guess or a likeness to a fact.
FRAMES = re.compile(
    r"[*:]|\b(?:perhaps|maybe|seems|that|drawing|painting|illustration|cartoon|poster|mural"
    r"|(?:picture|photo) of|(?:on|in) (?:[\w-]+ ){1,3}(?:screen|television|tv|monitor|mirror|sign)"
    r"|on (?:[\w-]+[ -]){1,3}shirt)\b",
    re.I,
)

_WHERE = re.compile(
    rf"(?:{PLACE}) [\w' -]+, (?=there(?:'s| is| are) (?!no)|(?:an?|several|two|three) )", re.I
)
_SUBJECT = re.compile(rf"(?:{DETERMINER}|the |one ){MODIFIERS}", re.I)
_ATTACHED = re.compile(
    rf"(?P<comma>,)? (?:{PLACE}|of|with|wearing|holding|carrying|\w+ed (?:in|with)|(?P<and>and)) "
    rf"(?:{DETERMINER}|the )?{MODIFIERS}"
)


class Clause(NamedTuple):
    link: int  # where the ", and" before it starts
    start: int
    end: int
    things: list[Claim]  # each has the clause for its sentence


def clauses(text: str, things: Sequence[Claim]) -> Iterator[Clause]:
    """Of the sentence that names these things. Each could be a sentence of its own."""
    link = start = things[0].sentence_start
    end = things[0].sentence_end

    def until(stop: int) -> Clause:
        own = (each for each in things if start <= each.start < stop)
        spans = [each._replace(sentence_start=start, sentence_end=stop) for each in own]
        return Clause(link, start, stop, spans)

    for following in NEXT_CLAUSE.finditer(text, start, end):
        if _is_whole(text, before := until(following.start())):
            yield before
            link, start = following.span()
    yield until(end)


def _is_whole(text: str, clause: Clause) -> bool:
    """As "it shows that a bed, a cot" is not."""
    last = _LAST_SUBORDINATE.match(text, clause.start, clause.end)
    if last and not VERB.search(text, last.end(), clause.end):
        return False
    is_quoted = len(_QUOTES.findall(text, clause.start, clause.end)) % 2
    return not is_quoted and main_verb(text, clause) is not None


def main_verb(text: str, clause: Clause) -> re.Match[str] | None:
    """None unless it is plain to see."""
    verb = VERB.search(text, clause.start, clause.end)
    if not verb or _STARTS_A_CLAUSE.match(text, clause.start):
        return None
    return None if _HAS_ITS_OWN_VERB.search(text, clause.start, verb.start()) else verb


def opening_cuts(text: str, clause: Clause, doubts: Collection[Claim]) -> Iterator[Cut]:
    """Of "By a lake, there is a dog" the lake can go, and of "A man in a hat is here" the hat."""
    if not (verb := main_verb(text, clause)):
        return
    start, things = clause.start, [each for each in clause.things if each.end <= verb.start()]
    if where := _WHERE.match(text, start, clause.end):
        start = where.end()
        is_doubted = any(each in doubts for each in things if each.start < start)
        is_needed = FRAMES.search(where[0]) or REFERS_BACK.search(text, start, clause.end)
        if is_doubted and not is_needed:
            yield Cut(clause.start, start)
        things = [each for each in things if each.start >= start]
    if things and (cut := _subject_cut(text, start, things, doubts, verb)):
        yield cut


def _subject_cut(
    text: str, start: int, things: Sequence[Claim], doubts: Collection[Claim], verb: re.Match[str]
) -> Cut | None:
    """Takes all that lies between a subject's head and its verb."""
    head, *attached = things
    if head in doubts or not any(each in doubts for each in attached):
        return None
    links = [
        _ATTACHED.fullmatch(text, before.end, each.start)
        for before, each in zip(things, attached, strict=False)
    ]
    if not (_SUBJECT.fullmatch(text, start, head.start) and links[0] and all(links)):
        return None
    agrees = is_plural(head.claim.rpartition(" ")[2]) != verb[0].endswith("s")
    closing = ", " if links[0]["comma"] else " "
    if links[0]["and"] or not agrees or text[things[-1].end : verb.start()] != closing:
        return None
    if FRAMES.search(text, head.end, verb.start()):
        return None
    if _PRONOUN.search(text, verb.end(), head.sentence_end) or _tells_apart(text, head, things[1]):
        return None
    return Cut(head.end, verb.start() - 1)


def _tells_apart(text: str, head: Claim, attached: Claim) -> bool:
    """As the hat of "the man in the hat" does, if the caption also has "the man in the coat"."""
    phrase, noun = text[head.end : attached.end], head.claim.rpartition(" ")[2]
    link = phrase.strip(", ").partition(" ")[0]
    others = re.finditer(rf"\b{re.escape(noun)}(?=,? {link} (?:an?|the) )", text)
    return any(not text.startswith(phrase, each.end()) for each in others)
