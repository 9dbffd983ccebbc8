"""What can be cut from within a sentence: a doubted colour, count, or item of a list.

Merging runs this on every doubted sentence, so it reads no lexicon. Where a pattern does not fit,
nothing is cut, and the sentence ends early or is dropped.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from caption_assets.claims import Claim, vocabulary

VERB = re.compile(
    r"\b(?:is|are|has|have|depicts|shows|features|captures|showcases|includes|contains|holds"
    r"|wears|sits|stands|lies|rests|walks|reveals"
    r"|(?<!what )(?:appears|seems) to be|(?<=there')s)\b",
    re.I,
)
PLACE = (
    "in front of|on top of|in|on|at|near|next to|beside|behind|under|beneath|above|below|inside"
    "|against|along|around|to the (?:left|right) of"
)
# What may follow a thing and be left out.
ADDITION = re.compile(rf", | (?:and|with|that|which|while|{PLACE}|(?!having)\w{{2,}}(?:ing|ed)) ")
_REACH = 80  # characters before a thing, in which its phrase starts

_COLOUR = "|".join(sorted(vocabulary.COLOURS))
_COLOURS = re.compile(rf"(?:{_COLOUR})(?:(?:,? and|,)? (?:{_COLOUR})\b)*,? ", re.I)
_SHADE = re.compile(r"\b(?:(?:light|dark|bright|deep|pale|vibrant|mostly|solid) )*\Z", re.I)
_JOINED = re.compile(r"(?:,? and|,) \Z")
_ARTICLE = re.compile(r"\b(a)n? \Z", re.I)
_VOWEL_SOUND = re.compile(r"(?!uni|us[eu]|eu|one)[aeiou]|hour|(?-i:[FHLMNRSX][A-Z]{1,2}\b)", re.I)
_QUALIFIED = re.compile(
    r"(?:\b(?:or|to|all|only|just|least|about|around|approximately|than|total of|very) |\S)\Z", re.I
)
_COUNTS_OFF = re.compile(r"\b(?:one|both|the other|the second)\b", re.I)

DETERMINER = r"(?:an?|some|several|a few|a (?:pair|piece|bunch) of|two|three|four|various|other) "
_NO_MODIFIER = (
    "an?|the|its|his|her|their|of|in|on|at|to|by|for|from|with|near|as|like|and|or|but|which|that"
    "|who|while|is|are|has|have|it|they|there|one|each|not|no"
)
MODIFIERS = rf"(?:(?!(?:{_NO_MODIFIER})\b)[\w-]+,? ){{0,4}}"
# With no determiner before it, a word with such an ending may be a verb: "and holding flowers".
_OPENING = rf"(?P<opening>{DETERMINER}{MODIFIERS}|(?!\w+(?:ing|ed|ly|s)\b){MODIFIERS})\Z"
_NEXT_ITEM = re.compile(rf"(?P<separator>,? (?:and|or) |, ){_OPENING}")
_FIRST_ITEM = re.compile(
    r"(?:\b(?:includes?|including|contains?|has|have|features|featuring|shows|depicts|wearing"
    rf"|holding|such as|\w+ed (?:with|by)|(?P<be>[Tt]here(?: is| are|'s)))|, with) {_OPENING}"
)
_NEW_CLAUSE = re.compile(
    rf"{VERB.pattern}|\b(?:was|were|can|appears?|seems?|indicating|suggesting|while|but|and|or)\b|[,:;(]",
    re.I,
)
_LIST_ENDS = re.compile(rf"{ADDITION.pattern}|\.| visible\b|( \w\w?)?\s*\Z")
_ITS_OWN_PHRASE = re.compile(r".*?(?=,| that | which | and |\Z)", re.S)
_OTHER = re.compile(r"(?:(?:some|several|various|a few) )?other ")
_OF_SEVERAL = re.compile(r"\b(?:are|have|both|each|all|them|they|their|these|respectively)\b")


class Cut(NamedTuple):
    """A slice of the caption, and what takes its place."""

    start: int
    end: int
    instead: str = ""


class _Item(NamedTuple):
    separator: int  # where the comma or the "and" before it starts
    start: int
    things: list[Claim]  # its head, and then such as the pillow of "a bed with a pillow"


def modifier_cut(text: str, claim: Claim) -> Cut | None:
    """Makes "an ambulance" of "a white ambulance", and "dogs" of "two dogs"."""
    start, reach = claim.start, max(claim.sentence_start, claim.start - _REACH)
    if (count := claim.claim.partition(" ")[0]) in vocabulary.COUNTS:
        end = start + len(count) + 1
        if text[end - 1] != " " or _COUNTS_OFF.search(text, claim.end, claim.sentence_end):
            return None
    elif colours := _COLOURS.match(text, start, claim.end):
        shade = _SHADE.search(text, reach, start)
        start, end = shade.start() if shade else start, colours.end()
    else:
        return None
    if _QUALIFIED.search(text, reach, start):
        return None
    if article := _ARTICLE.search(text, reach, start):
        return Cut(article.end(1), end, "n " if _VOWEL_SOUND.match(text, end) else " ")
    joined = _JOINED.search(text, reach, start)
    if joined and re.search(rf"\b{DETERMINER}[\w-]+\Z", text[reach : joined.start()], re.I):
        return Cut(joined.start(), end, " ")  # "a large, white dog"
    return Cut(start, end)


def item_cuts(text: str, things: Sequence[Claim], doubts: Collection[Claim]) -> Iterator[Cut]:
    """Takes the `doubts` out of a sentence's lists. A last item is left to ending it early."""
    for items in _lists(text, things):
        is_gone, trims = [], []
        for item, following in itertools.pairwise(items):
            sound = list(itertools.takewhile(lambda each: each not in doubts, item.things))
            if len(sound) == len(item.things):
                is_gone.append(False)
            else:
                is_gone.append(not sound or not ADDITION.match(text, sound[-1].end))
                trims += [] if is_gone[-1] else [Cut(sound[-1].end, following.separator)]
        yield from trims
        yield from _without(text, items, [*is_gone, False])


def _without(text: str, items: list[_Item], is_gone: list[bool]) -> Iterator[Cut]:
    first, last = is_gone.index(False), items[-1]
    left, head = is_gone.count(False), last.things[0]
    if first:
        lead = _first_item(text, items[0].things[0])
        is_one = [text.startswith(("a ", "an "), items[index].start) for index in (0, first)]
        if not lead or (lead["be"] and is_one[0] != is_one[1]):
            return
        if not _stands_alone(text, items[first]):
            return
        if left == 1 and is_one[1] and _OF_SEVERAL.search(text, head.end, head.sentence_end):
            return
        other = _OTHER.match(text, items[first].start)  # than what is now gone
        yield Cut(items[0].start, other.end() if other else items[first].start)
    for index in range(first + 1, len(items) - 1):
        if is_gone[index]:
            yield Cut(items[index].separator, items[index + 1].separator)
    if left == 2 and any(is_gone) and text[last.separator] == ",":
        yield Cut(last.separator, last.separator + 1)


def _stands_alone(text: str, item: _Item) -> bool:
    """As the saucer of "a cup and saucer" does not."""
    noun = item.things[0].claim.rpartition(" ")[2]
    needs_none = vocabulary.is_plural(noun) or noun in vocabulary.UNCOUNTED
    return needs_none or bool(re.match(DETERMINER, text[item.start : item.things[0].start]))


def _first_item(text: str, thing: Claim) -> re.Match[str] | None:
    return _FIRST_ITEM.search(text, max(thing.sentence_start, thing.start - _REACH), thing.start)


def _lists(text: str, things: Sequence[Claim]) -> Iterator[list[_Item]]:
    """Each ends with the head of the item after its "and" or "or"."""
    items: list[_Item] = []
    end = 0  # of the thing before
    for thing in things:
        link = _NEXT_ITEM.search(text, max(end, thing.start - _REACH), thing.start)
        if items and link and _ends_an_item(text, end, link):
            items.append(_Item(link.start(), link.start("opening"), [thing]))
            if link["separator"] != ", ":
                joins_clauses = len(items) == 2 and link["separator"].startswith(",")
                if not joins_clauses and _ends_a_list(text, thing):
                    yield items
                items = []
        elif (lead := _first_item(text, thing)) and lead.start() >= end:
            items = [_Item(lead.start(), lead.start("opening"), [thing])]
        elif items and not _NEW_CLAUSE.search(text, end, thing.start):
            items[-1].things.append(thing)
        else:
            items = [_Item(thing.start, thing.start, [thing])]
        end = thing.end


def _ends_an_item(text: str, end: int, link: re.Match[str]) -> bool:
    """Right after its last thing, or after such as "in the corner" if a determiner follows."""
    if link.start() == end:
        return True
    is_addition = ADDITION.match(text, end) and not _NEW_CLAUSE.search(text, end, link.start())
    return bool(is_addition and re.match(DETERMINER, link["opening"]))


def _ends_a_list(text: str, head: Claim) -> bool:
    """Rather than opening a clause, as the dog of "and a dog on the mat is asleep" does."""
    phrase = _ITS_OWN_PHRASE.match(text, head.end, head.sentence_end)
    assert phrase is not None
    ends = _LIST_ENDS.match(text, head.end, head.sentence_end)
    return bool(ends) and not _NEW_CLAUSE.search(phrase[0])
