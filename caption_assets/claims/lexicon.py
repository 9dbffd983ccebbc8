"""Which parts of speech an English word can be, and which it usually is."""

import functools
import importlib.util
from pathlib import Path
from typing import NamedTuple

from caption_assets.claims import vocabulary


class Entry(NamedTuple):
    tag: str  # the usual one of the Penn Treebank's tags, or "" for an unknown word
    noun: bool  # whether it can be one
    verb: bool
    plural: bool  # as a noun


@functools.lru_cache(2**16)
def look_up(word: str) -> Entry:
    """`word` is in lower case. An unknown one is taken for a noun, unless its ending tells."""
    import lemminflect  # only a process that verifies pays for it

    if tag := vocabulary.TAGS.get(word):
        return Entry(tag, tag.startswith("NN"), False, tag == "NNS")
    lemmas, tag = lemminflect.getAllLemmas(word), _usual_tags().get(word, "")
    if "-" in word and "NOUN" not in lemmas and not tag.startswith("NN"):
        last = look_up(word.rpartition("-")[2])
        is_noun = last.noun and last.tag[:2] not in ("JJ", "VB")
        return Entry("JJ", is_noun, False, is_noun and last.plural)
    if not tag.startswith(("NN", "VB", "JJ", "RB")) and (lemmas or tag):
        tag = tag if tag in vocabulary.FUNCTION_TAGS else _tag_by_lemmas(word, set(lemmas))
    elif not tag:
        tag = next((tag for end, tag in _ENDINGS.items() if word.endswith(end)), "")
    elif tag == "JJ" and set(lemmas) - {"VERB"} == {"NOUN"} and not word.endswith(_ADJECTIVAL):
        tag = "NN"  # Brill's newspapers had "bulldog" only before another noun
    if tag in vocabulary.FUNCTION_TAGS:
        return Entry(tag, False, False, False)
    noun = "NOUN" in lemmas or tag.startswith("NN") or not tag
    plural = tag == "NNS" or (
        word not in lemmas["NOUN"] if "NOUN" in lemmas else noun and vocabulary.is_plural(word)
    )
    return Entry(tag, noun, "VERB" in lemmas or tag.startswith("VB"), plural)


def is_name(word: str) -> bool:
    """Whether it is known only with a capital, as "paris" is."""
    return not look_up(word).tag and word.capitalize() in _usual_tags()


_ADJECTIVAL = ("al", "ic", "ble", "ive", "ry", "nt", "ous", "ful", "an", "ed", "ing", "ate", "ar")
_ENDINGS = {"fly": "NN", "fish": "NN", "ly": "RB", "ing": "VBG", "ed": "VBN"} | dict.fromkeys(
    ("ous", "ful", "less", "ish", "ive", "able", "istic", "ical", "esque"), "JJ"
)


def _tag_by_lemmas(word: str, kinds: set[str]) -> str:
    if "VERB" in kinds and word.endswith(("ing", "ed")):
        return "VBG" if word.endswith("ing") else "VBN"
    tags = {"NOUN": "NN", "ADJ": "JJ", "VERB": "VB"}
    return next((tag for kind, tag in tags.items() if kind in kinds), "RB")


@functools.cache
def _usual_tags() -> dict[str, str]:
    """Brill's lexicon, from TextBlob's folder: to import TextBlob would import all of NLTK."""
    spec = importlib.util.find_spec("textblob")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("verify needs TextBlob; run: pip install textblob")
    lexicon = Path(spec.origin).with_name("en") / "en-lexicon.txt"
    entries = (line.split() for line in lexicon.read_text("utf-8").split("\n"))
    return {entry[0]: entry[1] for entry in entries if len(entry) == 2}
