"""Takes doubted claims out of a caption, so that the rest still reads as prose."""

import bisect
import re
from collections.abc import Sequence

from caption_assets.claims import Claim
from caption_assets.claims.clauses import NEXT_CLAUSE
from caption_assets.claims.cuts import VERB
from caption_assets.claims.layout import Line, Span, lines
from caption_assets.claims.shorten import doubted, shortened

_PERSON_PRONOUN = re.compile(r"(?:he|she|his|her)\b", re.I)
_PERSON = re.compile(r"\b(?:he|she|man|woman|boy|girl|person|child|lady|player)\b", re.I)
_PRONOUN = re.compile(r"(?:(its?)|they|their)\b", re.I)
# Openings that make sense only after the sentence before
_REFERS_BACK = re.compile(
    r"(?:(?:he|she|his|her|its?|they|their|these|those|such|others|the (?:other|latter|former))"
    r"|(?:this|that)(?! (?:image|picture|photo|photograph|scene|is an? (?:image|picture|photo))\b)"
    r"|(?:one|both|each|some|all|most|another|the (?:first|second)) (?:is|are|has|have|one)"
    r"|(?:\w+ ){1,4}(?:it|them|him|these|those)(?=,| is| are| has| have| there))\b",
    re.I,
)
_CONNECTIVE = re.compile(
    r"(?:additionally|also|in addition|furthermore|moreover|however|similarly|likewise|meanwhile"
    r"|besides|in contrast),\s+(?=\w)",
    re.I,
)
_ALSO = re.compile(r"\A((?:\S+ ){1,6}?)also ")
FINISHED = re.compile(r"[.!?]\W*\Z")

Kept = dict[Span, str]  # a line's sentences that stay, with their wording


def prune(text: str, claims: Sequence[Claim], below: float) -> str:
    """Without the sentences that hold a claim whose support is `below` this.

    One that can do without that claim is shortened instead. What only they made sense of goes too.
    It is empty if no claim is left.
    """
    if not doubted(claims, below):
        return text
    layout = list(lines(text))
    spans = [span for line in layout for span in line.sentences]
    claims_in: dict[Span, list[Claim]] = {span: [] for span in spans}
    for claim in claims:
        index = bisect.bisect_right(spans, claim.start, key=lambda span: span[0])
        claims_in[spans[max(0, index - 1)]].append(claim)

    kept = _kept_sentences(text, layout, claims_in, below)
    _drop_orphans(layout, kept)
    left = [span for line in kept for span in line if claims_in[span]]
    is_prose = not (layout[-1].is_tags or layout[-1].is_item)
    if not left or (is_prose and left == spans[-1:] and not FINISHED.search(kept[-1][left[0]])):
        return ""
    return _joined(text, layout, kept)


def _kept_sentences(
    text: str, layout: list[Line], claims_in: dict[Span, list[Claim]], below: float
) -> list[Kept]:
    kept: list[Kept] = []
    topic = ""  # what a pronoun would mean after the sentences kept so far
    written_topic = ""  # and what it means as the caption was written
    dropped, has_person, after_gap = "", False, False
    for line in layout:
        kept.append({})
        for span in line.sentences:
            sentence, claims = text[slice(*span)], claims_in[span]
            is_dropped = bool(doubts := doubted(claims, below))
            if doubts and (rest := shortened(text, claims, below)):
                sentence, is_dropped = rest, False
            nouns = {each.end: each.claim for each in claims}.values()  # less colours and counts
            lost = [noun for noun in nouns if doubts and noun not in sentence.lower()]
            if lost and not (line.is_tags or line.is_item or FINISHED.search(sentence)):
                # Of "A man in a hat is", cut off there, only a stub would be left.
                is_dropped |= bool(VERB.search(text, doubts[0].end, span[1]))
            if after_gap and not line.is_tags and not line.heading:
                if connective := _CONNECTIVE.match(sentence):
                    rest = sentence[connective.end() :]
                    sentence = rest[0].upper() + rest[1:]
                if sentence.startswith("Another ") and dropped.startswith("One "):
                    sentence = sentence.replace("Another", "One", 1)
                if not kept[-1]:
                    sentence = _ALSO.sub(r"\1", sentence)
                if _PERSON_PRONOUN.match(sentence):
                    is_dropped |= not has_person
                elif _REFERS_BACK.match(sentence):
                    is_dropped |= not (_PRONOUN.match(sentence) and topic == written_topic != "")
            if not (_PRONOUN.match(sentence) or _PERSON_PRONOUN.match(sentence)):
                written_topic = next(iter(nouns), "")
            if not is_dropped:
                lost_a_subject = written_topic in lost or (lost and NEXT_CLAUSE.search(text, *span))
                kept[-1][span], topic = sentence, "" if lost_a_subject else written_topic
                has_person |= bool(_PERSON.search(sentence))
            has_person &= not any(_PERSON.fullmatch(each.claim) for each in doubts)
            after_gap, dropped = is_dropped or bool(lost), sentence if is_dropped else ""
    return kept


def _drop_orphans(layout: list[Line], kept: list[Kept]) -> None:
    """Empties in `kept` the items under a dropped one, and the lead-ins that lead to nothing."""
    parents = _parents(layout)
    for index, parent in enumerate(parents):
        if parent is not None and layout[parent].is_item and not kept[parent]:
            kept[index].clear()
    has_children: dict[int | None, bool] = {}  # by a parent's index: whether any is left
    for index, line in reversed(list(enumerate(layout))):
        if line.leads_in and kept[index] and not has_children.get(index, True):
            for span in line.sentences if line.heading else line.sentences[-1:]:
                kept[index].pop(span, None)
        is_left = bool(kept[index]) or has_children.get(index, False)
        has_children[parents[index]] = has_children.get(parents[index], False) or is_left


def _parents(layout: list[Line]) -> list[int | None]:
    """For each line, the index of the heading, lead-in or item that it stands under."""
    parents: list[int | None] = []
    open_: list[int] = []
    for index, line in enumerate(layout):
        while open_ and not _is_under(line, layout[open_[-1]], open_[-1] == index - 1):
            open_.pop()
        parents.append(open_[-1] if open_ else None)
        open_.append(index)
    return parents


def _is_under(line: Line, parent: Line, is_next: bool) -> bool:
    if parent.heading or line.heading:
        return bool(parent.heading) and not 0 < line.heading <= parent.heading
    if parent.is_item:
        is_bullet_of_number = line.is_item and parent.number and not line.number
        return line.indent > parent.indent or bool(parent.leads_in and is_bullet_of_number)
    return parent.leads_in and (line.is_item or is_next)


def _joined(text: str, layout: list[Line], kept: list[Kept]) -> str:
    parts: list[str] = []
    gap, end = "", 0  # the widest since the last line that stays, so that paragraphs stay apart
    lost: dict[int, tuple[int, int]] = {}  # by a list's indent: its latest number, and items lost
    for line, sentences in zip(layout, kept, strict=True):
        gap, end = max(gap, text[end : line.start], key=lambda each: each.count("\n")), line.end
        mark = text[line.start : line.sentences[0][0] if line.sentences else line.end]
        if line.number:
            number = int(digits := text[slice(*line.number)])
            latest, count = lost.get(line.indent, (0, 0))
            count = count if number > latest else 0
            lost[line.indent] = number, count + (not sentences)
            mark = mark.replace(digits, str(number - count), 1) if count else mark
        if sentences:
            parts += [gap if parts else "", mark, _line(text, line, sentences)]
            gap = ""
    return "".join(parts).strip()


def _line(text: str, line: Line, sentences: Kept) -> str:
    parts, end = list[str](), line.start
    for span in line.sentences:
        if span in sentences:
            parts += [text[end : span[0]] if parts else "", sentences[span]]
        end = span[1]
    return "".join(parts) + text[end : line.end]
