"""Finds a sentence's noun phrases. Captions are plain enough for a lexicon and a few rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from caption_assets.claims import vocabulary
from caption_assets.claims.lexicon import Entry

MARK = Entry(".", False, False, False)  # punctuation, a quotation, an emoji
NUMBER = Entry("CD", False, False, False)
NAME = Entry("NNP", False, False, False)
_OPEN = ("NN", "JJ", "VB")
_DETERMINERS = ("DT", "PRP$", "CD", "PDT")
_NO_GERUNDS = {"string", "swing", "spring", "sling"}
_PLACING = {"next", "close", "closer", "near", "adjacent", "attached", "connected", "tied"}
_SUBJECTS = {"it", "he", "she", "they", "we", "you", "i", "which", "that", "who"}


class Word(NamedTuple):
    text: str  # in lower case
    start: int
    end: int
    entry: Entry


class Phrase(NamedTuple):
    """A noun and the words that modify it, without their determiner."""

    words: list[Word]
    first: int  # the index of its first word in the sentence


_END = Word("", 0, 0, MARK)


@dataclass
class _Clause:
    has_verb: bool = False
    has_and: bool = False  # before its verb, so its subject may be plural
    determiner: str = ""  # of the phrase being read
    is_joined: bool = False  # it has adjectives before `run`, as "a vibrant green, dotted" has
    is_placing: bool = False  # after "next to", which leads to a thing, as "to" alone seldom does
    run: list[Word] = field(default_factory=list)


def chunks(words: list[Word]) -> Iterator[Phrase | int]:
    """In order: the noun phrases, and the index of each other word."""
    clause, before = _Clause(), _END
    for index, (word, after) in enumerate(
        zip([*words, _END], [*words[1:], _END, _END], strict=False)
    ):
        tag = word.entry.tag
        is_open = (not tag or tag.startswith(_OPEN)) and word is not _END
        is_verb = is_open and _is_verb(word, before, after, clause)
        if is_open and not is_verb and not _starts_anew(word, after, clause.run):
            clause.run.append(word)
        elif _joins_adjectives(word, after, clause.run):
            yield from range(index - len(clause.run), index + 1)
            clause.run, clause.is_joined = [], True
        else:
            yield from _phrase(clause, index, word)
            if clause.run and _is_noun(clause.run[-1]):
                clause.determiner = ""
            clause.run = [word] if is_open and not is_verb else []
            if not clause.run and word is not _END:
                yield index
            _advance(clause, word, is_verb)
            clause.is_placing = (
                word.text == "to" and index > 0 and words[index - 1].text in _PLACING
            )
        if not tag.startswith("RB"):
            before = word


def _advance(clause: _Clause, word: Word, is_verb: bool) -> None:
    tag, clause.is_joined = word.entry.tag, False
    if tag in _DETERMINERS or word.text == "'s":
        clause.determiner = word.text
    elif not tag.startswith("RB"):
        clause.determiner = ""
    if tag in ("BE", "MD") or (is_verb and not word.text.endswith(("ing", "ed"))):
        clause.has_verb = True
    elif tag == "WDT" or word.text in (";", ":", "but"):
        clause.has_verb = clause.has_and = False
    clause.has_and |= word.text == "and"


def _is_noun(word: Word) -> bool:
    """Usually, or once it has been found to be no verb."""
    entry = word.entry
    if word.text in vocabulary.COLOURS or entry.tag.startswith("JJ"):
        return False
    return entry.noun and entry.tag not in ("VBN", "VBD")


def _is_verb(word: Word, before: Word, after: Word, clause: _Clause) -> bool:
    entry, text = word.entry, word.text
    if not entry.verb:
        return False
    follows_noun = bool(clause.run) and (_is_noun(before) or before.entry is NAME)
    if clause.run and before.text in vocabulary.ADJECTIVE_NOUNS and after.entry.tag == "IN":
        follows_noun |= _stem(text) not in vocabulary.ALSO_HEADS  # "an orange sits on"
    takes_object = after.entry.tag in ("DT", "PRP$", "PRP")
    if not follows_noun and (clause.determiner or clause.run):
        # "a sink", but "one holds a cup"
        if not clause.run and clause.determiner in ("one", "another", "each", "this"):
            return entry.plural or not entry.noun or text.endswith("ing")
        return not clause.run and clause.determiner not in ("a", "an", "the") and takes_object
    if text.endswith("ing") and entry.tag != "VB" and len(text) > 4 and text not in _NO_GERUNDS:
        if text in vocabulary.KINDS and before.entry.tag != "BE":
            return not _is_noun(after) or (follows_noun and after.entry.plural) or text == "cooking"
        return text not in vocabulary.ING_NOUNS or takes_object or before.entry.tag == "BE"
    if entry.tag in ("VBN", "VBD") or (text.endswith("ed") and not entry.noun):
        return follows_noun or f"{text} {after.text.removesuffix('s')}" not in vocabulary.COMPOUNDS
    if follows_noun:
        return _is_predicate(word, before, takes_object, clause)
    if entry.tag.startswith("JJ"):
        return False
    if not entry.noun or takes_object or before.entry.tag == "MD" or before.text in _SUBJECTS:
        return True
    if before.text == "to":
        return not entry.plural and not clause.is_placing
    # "and holds", "also features"
    may_be_verb = before.text in ("and", "or", "but", ",") or before.entry.tag == "JJ"
    is_head = _stem(text) in vocabulary.ALSO_HEADS and not entry.tag.startswith("VB")
    return may_be_verb and _is_usual_verb(text) and not is_head


def _is_predicate(word: Word, noun: Word, takes_object: bool, clause: _Clause) -> bool:
    """Whether a word that follows a noun is its verb, or the rest of a compound."""
    text, entry = word.text, word.entry
    if entry.tag.startswith("JJ"):
        return False
    if not entry.noun:
        return True
    agrees = entry.plural != noun.entry.plural
    if takes_object and (agrees or not clause.has_verb):
        return True
    if entry.plural and agrees and clause.determiner in vocabulary.SINGULAR:
        return not any(each.text in ("few", "couple") for each in clause.run)
    if not entry.plural and agrees and entry.tag.startswith("VB"):
        return True
    if not _is_usual_verb(text):
        return False
    if _stem(text) not in vocabulary.ALSO_HEADS:
        return True
    if entry.plural:
        return agrees and not clause.has_verb and bool(clause.determiner)
    return agrees or (clause.has_and and not clause.has_verb and entry.tag.startswith("VB"))


def _stem(verb: str) -> str:
    return next((form for form in vocabulary.stems(verb) if form in vocabulary.VERBS), "")


def _is_usual_verb(text: str) -> bool:
    return bool(_stem(text))


def _starts_anew(word: Word, after: Word, run: list[Word]) -> bool:
    """An adjective after a noun is no part of its phrase: "a window visible"."""
    if not run or not _is_noun(run[-1]) or _is_noun(word):
        return False
    if f"{run[-1].text} {word.text}" in vocabulary.COMPOUNDS:
        return False
    return word.text not in vocabulary.ADJECTIVE_NOUNS or _is_noun(after)


def _joins_adjectives(word: Word, after: Word, run: list[Word]) -> bool:
    """As in "an orange and white cat", which has no orange."""
    if word.text not in (",", "and", "or") or not run or _is_noun(run[-1]):
        return False
    return after.entry.tag.startswith(("JJ", "VBN")) or after.text in vocabulary.COLOURS


def _phrase(clause: _Clause, end: int, after: Word) -> Iterator[Phrase | int]:
    """The run that ends before the word at `end`, as a phrase if it has a noun."""
    run, first = clause.run, end - len(clause.run)
    if not run:
        return
    last = run[-1]
    is_thing = last.text in vocabulary.ADJECTIVE_NOUNS or (last.entry.noun and "-" in last.text)
    is_named = clause.determiner or (len(run) > 1 and _is_noun(run[-2]))
    is_whole = not clause.is_joined and (after.entry.tag in ("IN", "BE") or after.text == ".")
    if clause.determiner in ("a", "an") and is_whole:  # "a convertible in"
        is_thing |= last.text not in vocabulary.COLOURS and last.text not in ("little", "same")
    if _is_noun(last) or last.entry is NAME or (is_thing and is_named and after is not _END):
        yield Phrase(run, first)
    else:
        yield from range(first, end)


def compound(phrase: Phrase) -> list[Word]:
    """The nouns that end it, which name one thing: "fire hydrant" of "old red fire hydrant"."""
    words = phrase.words[-3:]
    start = len(words) - 1
    while start > 0:
        word = words[start - 1]
        pair = f"{word.text} {words[start].text}"
        if pair in vocabulary.COMPOUNDS or pair.removesuffix("s") in vocabulary.COMPOUNDS:
            return words[start - 1 :]
        if word.text.endswith("ing") and word.entry.verb:
            if word.text not in vocabulary.KINDS | vocabulary.ING_NOUNS | _NO_GERUNDS:
                break
        elif not _is_noun(word) or word.text in vocabulary.MATERIALS:
            break
        start -= 1
    return words[start:]
