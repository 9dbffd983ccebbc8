"""Finds the claims of a caption: the things that it says are in the picture."""

import re
from collections.abc import Iterator

from caption_assets.claims import Claim, vocabulary
from caption_assets.claims.layout import Span, lines
from caption_assets.claims.lexicon import is_name, look_up
from caption_assets.claims.phrases import MARK, NAME, NUMBER, Phrase, Word, chunks, compound

_TOKEN = re.compile(
    r"""(?P<quoted>"[^"\n]{0,300}"|\u201c[^\u201c\u201d\n]{0,300}\u201d|``[^`'\n]{0,300}''"""
    r"""|`[^`\n]{1,300}`|(?<!\w)['\u2018](?:[^'\u2018\u2019\n]|(?<=\w)['\u2019](?=\w)){1,80}+"""
    r"""['\u2019](?!\w)|(?<!\w)["\u201c][^"\u201d\n]{1,300}+$|<\w+>|https?://\S+|www\.\S+|[@#]\w+)"""
    r"|(?P<ending>n['\u2019]t\b|(?<=\w)['\u2019](?:s|re|ve|ll|d|m)\b)"
    r"|(?P<number>\d[^\W_]*+(?:[-.,:/][^\W_]++)*+)"
    r"|(?P<word>(?:(?!n['\u2019]t\b)[^\W_])++(?:(?:['\u2019]s)?-[^\W_]++){0,4}+)"
    r"|[^\s*_]",
    re.I | re.M,
)
_ENDINGS = {"n't": "not", "'re": "are", "'ve": "have", "'ll": "will", "'d": "would", "'m": "am"}
# Without < and [, which could spell one of the verifier's special tokens
_QUOTATION = re.compile(r'["\u201c] *([^\W_][^"<\[]{0,60}?)[ ,.]*["\u201d]')
_FOREIGN = NAME._replace(tag="FW")
_MOST_MODIFIERS = 6
_LONGEST_WORD = 30
_CLAUSE_ENDS = {";", ":", "but", "only", "just", "except", "while", "although", "though", "yet"}
_LISTING = {",", "/", "or", "nor", "and", "of", "such", "as", "like", "'s"}
_SEEMING = {"look", "looks", "looked", "looking", "seem", "seems"}


def find_claims(text: str) -> list[Claim]:
    """In the text's order. One that is made several times is listed each time."""
    sentences = [
        (span, _words(text, span, line.leads_in or line.is_tags))
        for line in lines(text)
        if not line.heading
        for span in line.sentences
    ]
    if not _is_english([word for _, words in sentences for word in words]):
        return []
    if len(sentences) > 1 and (last := sentences[-1][1]) and _is_cut_off(last[-1], text):
        last.pop()
    claims = [
        Claim(_text(said), said[0].start, said[-1].end, *span)
        for span, words in sentences
        for phrase in _asserted(words)
        for said in _statements(phrase, words)
    ]
    claims += (claim for span, words in sentences for claim in _quotations(text, span, words))
    return sorted(claims, key=lambda claim: (claim.start, claim.end))


def _statements(phrase: Phrase, sentence: list[Word]) -> Iterator[list[Word]]:
    """Of "two red buses": buses, red buses, and two buses."""
    if not (thing := _thing(phrase, sentence)):
        return
    yield thing
    if thing[-1] is not phrase.words[-1]:
        return  # the green of "a green kitchen top" is not the kitchen's
    before = sentence[max(0, phrase.first - _MOST_MODIFIERS) : phrase.first]
    modifiers = phrase.words[: -len(thing)]
    if places := [i for i, word in enumerate(modifiers) if word.text in vocabulary.COLOURS]:
        yield _colours([*before, *modifiers[: places[-1] + 1]]) + thing
    is_counted = before and before[-1].text in vocabulary.COUNTS and thing[-1].entry.plural
    if is_counted and not any(word.text == "other" for word in modifiers):
        yield [before[-1], *thing]


def _colours(words: list[Word]) -> list[Word]:
    """Those that the words end with: "black and white"."""
    start = len(words) - 1
    for index in reversed(range(start)):
        if words[index].text in vocabulary.COLOURS:
            start = index
        elif words[index].text not in ("and", ","):
            break
    return [word for word in words[start:] if word.text != ","]


def _quotations(text: str, span: Span, words: list[Word]) -> Iterator[Claim]:
    """What the sentence says is written in the picture."""
    if any(_is_in(word, vocabulary.WRITING) for word in words):
        for word in words:
            if quoted := _QUOTATION.fullmatch(text, word.start, word.end):
                yield Claim(f'"{quoted[1]}"', word.start, word.end, *span)


def _words(text: str, span: Span, is_title: bool) -> list[Word]:
    tokens = list(_TOKEN.finditer(text, *span))
    spelled = [token[0] for token in tokens if token["word"] and len(token[0]) > 3]
    is_title = is_title or 4 * sum(word[0].isupper() for word in spelled) >= 3 * len(spelled)
    words: list[Word] = []
    for token in tokens:
        lower, before = token[0].lower().replace("\u2019", "'"), words[-1].text if words else ":"
        if token["number"]:
            entry = NUMBER
        elif token["ending"]:
            is_verb = lower == "'s" and before in ("it", "there", "that", "he", "she", "here")
            lower = "is" if is_verb else _ENDINGS.get(lower, lower)
            entry = MARK if lower == "'s" else look_up(lower)
        elif not token["word"]:
            entry = MARK
        elif len(lower) > _LONGEST_WORD or not re.match("[a-z]", lower):
            entry = _FOREIGN
        elif re.search(r"\d", lower):  # a model's number, or a file's name
            entry = NAME
        else:
            entry = look_up(lower)
            if token[0][0].isupper() and entry.tag not in vocabulary.FUNCTION_TAGS:
                if is_title or before == ":" or token[0].isupper():
                    entry = NAME if is_name(lower) else entry
                elif before not in ("a", "an") or entry.tag:  # "a Frisbee" is a thing
                    entry = NAME
        if entry is NAME and words and text[words[-1].start].isupper() and words[-1].entry.noun:
            words[-1] = words[-1]._replace(entry=NAME)  # "Times Square" opens the sentence
        words.append(Word(lower, *token.span(), entry))
    for index in range(len(words) - 2):
        if _text(words[index : index + 3]) == "side by side":  # which ends no compound
            words[index] = words[index]._replace(entry=look_up("together"))
    return [
        word._replace(entry=look_up("tin")) if _is_can(words, index) else word
        for index, word in enumerate(words)
    ]


def _is_can(words: list[Word], index: int) -> bool:
    """The thing, as in "a trash can sits there", and not the verb of "a cat can sit there"."""
    if words[index].text != "can" or not index or words[index - 1].entry.tag == "PRP":
        return False
    after = words[index + 1] if index + 1 < len(words) else None
    if after is None or after.text.endswith(("s", "ed", "ing")):
        return True
    return not (after.entry.verb or after.entry.tag == "RB" or after.text == "be")


def _is_english(words: list[Word]) -> bool:
    spelled = [word for word in words if word.entry not in (MARK, NUMBER, NAME)]
    foreign = sum(word.text in vocabulary.FOREIGN for word in spelled)
    native = [word for word in spelled if word.text not in vocabulary.FOREIGN]
    functional = sum(len(w.text) > 1 and w.entry.tag in vocabulary.FUNCTION_TAGS for w in native)
    known = sum(word.entry.tag not in ("", "FW") for word in native)
    return foreign <= functional + len(spelled) // 10 and 2 * known > len(spelled)


def _is_cut_off(last: Word, text: str) -> bool:
    """A reply that ran out of tokens may end in half a word."""
    return last.end == len(text.rstrip()) and (not last.entry.tag or len(last.text) < 3)


def _asserted(words: list[Word]) -> Iterator[Phrase]:
    """The noun phrases that are neither denied, nor compared with, nor supposed."""
    subjects: list[Phrase] = []  # a "not visible" may still take these back
    denied = ""  # how far a denial reaches: to the end of a "list" of things, or of a "clause"
    named = False  # since the denial
    for chunk in chunks(words):
        if isinstance(chunk, Phrase):
            texts = [word.text for word in chunk.words]
            if vocabulary.DENIALS.isdisjoint(texts):
                subjects += [] if denied else [chunk]
                named = True
            else:  # "a lack of trees", "a missing wheel"
                denied, named = denied or "list", texts[-1] not in vocabulary.DENIALS
            continue
        index, word = chunk, words[chunk]
        following = [each.text for each in words[index + 1 : index + 2]]
        if _takes_back(words, index):
            subjects = subjects[:-1] if words[max(0, index - 2)].text == "which" else []
        if _is_denial(words, index, vocabulary.CLAUSE_DENIALS) and following != ["only"]:
            denied = "clause"
        elif _is_denial(words, index, vocabulary.DENIALS) or _compares(words, index):
            denied, named = denied or "list", False
        elif _ends_clause(words, index):
            yield from subjects
            subjects, denied = [], ""
        elif denied == "list" and named and word.text not in _LISTING:
            is_modifier = word.entry.tag.startswith(("DT", "JJ", "RB", "CD"))
            denied = denied if is_modifier else ""
    yield from subjects


def _is_denial(words: list[Word], last: int, denials: frozenset[str]) -> bool:
    """Whether one of them ends with this word."""
    texts = [word.text for word in words[max(0, last - 1) : last + 1]]
    return texts[-1] in denials or " ".join(texts) in denials


def _compares(words: list[Word], index: int) -> bool:
    """A cloud that "looks like a dog" is no dog, but "what looks like a dog" is a guess at one."""
    if words[index].text != "like":
        return False
    before = [word.text for word in words[max(0, index - 2) : index]]
    if before and before[-1] in _SEEMING:
        return before[0] not in ("what", "it", "this", "picture", "image", "photo") and index > 1
    return not (index and (words[index - 1].entry.plural or before[-1] == ","))  # "such as"


def _takes_back(words: list[Word], index: int) -> bool:
    """As in "the driver is not visible"."""
    if not index or (
        words[index - 1].entry.tag not in ("BE", "MD") and words[index].text != "cannot"
    ):
        return False
    if words[index].text in ("not", "cannot"):
        following = {word.text for word in words[index + 1 : index + 4]}
        return bool(following & vocabulary.SEEN) and not following & {
            "clearly",
            "fully",
            "entirely",
        }
    is_last = index + 1 == len(words) or words[index + 1].entry.tag != "DT"
    return words[index].text in vocabulary.UNSEEN and is_last


def _ends_clause(words: list[Word], index: int) -> bool:
    text, following = words[index].text, words[index + 1 : index + 3]
    if text not in (",", "and") or not following:
        return text in _CLAUSE_ENDS
    after = following[0]
    if after.entry.tag in ("DT", "PRP", "PRP$", "EX", "CD", "BE", "VBZ", "WDT"):
        return after.text != "any"
    return text == "," and (after.entry.tag == "VBG" or after.text in ("with", "so"))


def _text(words: list[Word]) -> str:
    return " ".join(word.text for word in words)


def _thing(phrase: Phrase, sentence: list[Word]) -> list[Word]:
    """The words to ask about, which may be none."""
    words = compound(phrase)
    if not vocabulary.COMPOUNDS.isdisjoint(vocabulary.stems(_text(words[-2:]))):
        return words
    if _is_idiom(phrase, sentence) or _is_quality(phrase, sentence):
        return []
    while len(words) > 1 and _is_in(words[-1], vocabulary.PLACES):
        words = words[:-1]
    head = words[-1]
    is_action = head.entry.tag == "VBG" and head.text not in vocabulary.ING_NOUNS
    if head.entry is NAME or len(head.text) < 2 or is_action or _is_abstract(head):
        return []
    while _is_abstract(words[0]):
        words = words[1:]
    return [] if len(words) == 1 and _is_in(head, vocabulary.IMPLIED) else words


def _is_idiom(phrase: Phrase, sentence: list[Word]) -> bool:
    last = phrase.first + len(phrase.words) - 1
    pairs = (_text(sentence[max(0, start) : start + 2]) for start in (last - 1, last))
    return not vocabulary.IDIOMS.isdisjoint(pairs)


def _is_quality(phrase: Phrase, sentence: list[Word]) -> bool:
    """As in "the tiles are square", but not in "there is grass"."""
    before = sentence[max(0, phrase.first - 2) : phrase.first]
    is_bare = len(phrase.words) == 1 and not phrase.words[0].entry.plural
    follows_be = len(before) == 2 and before[1].entry.tag == "BE" and before[0].text != "there"
    return is_bare and follows_be and phrase.words[0].text not in vocabulary.UNCOUNTED


def _is_abstract(word: Word) -> bool:
    if _is_in(word, vocabulary.ABSTRACT):
        return True
    has_ending = any(
        form.endswith(vocabulary.ABSTRACT_ENDINGS) for form in vocabulary.stems(word.text)
    )
    return has_ending and not _is_in(word, vocabulary.CONCRETE)


def _is_in(word: Word, nouns: frozenset[str]) -> bool:
    return not nouns.isdisjoint(vocabulary.stems(word.text))
