"""Finds the classes of objects that a text names, for CHAIR (Rohrbach et al., 2018)."""

from collections.abc import Iterable, Mapping

import regex

Phrase = tuple[str, ...]

# Punctuation is a token, so that "a baby, dog and cat" holds no "baby dog".
_TOKEN = regex.compile(r"[\p{L}\p{M}\p{N}]+|[.,;:!?()\n]")
_IRREGULAR = {
    "person": "people",
    "child": "children",
    "man": "men",
    "mouse": "mice",
    "goose": "geese",
    "foot": "feet",
    "tooth": "teeth",
    "ox": "oxen",
    "cactus": "cacti",
    "fe": "ves",
    "f": "ves",
}
# Unless they are classes, these hide their words: a home plate is no plate.
_COMPOUNDS = ("hot dog", "teddy bear", "home plate", "train track")
# Before another object, these name no person: a baby elephant, a passenger train.
_QUALIFIERS = {("baby",), ("adult",), ("passenger",)}
_QUALIFIED = ("animal", "cub")  # which need be no class


def phrase(name: str) -> Phrase:
    """Equal for `Hot dog`, `hot-dog` and `hot_dog`."""
    return tuple(token for token in _TOKEN.findall(name.lower()) if token[0].isalnum())


def _plurals(words: Phrase) -> list[Phrase]:
    """It may give forms that English lacks, such as "photoes". No text holds those."""
    *head, last = words
    forms = [last + "es"] if last.endswith(("s", "x", "z", "ch", "sh")) else [last + "s"]
    if last.endswith("o"):
        forms.append(last + "es")
    if last.endswith("y"):
        forms.append(last[:-1] + "ies")
    forms += [last.removesuffix(end) + new for end, new in _IRREGULAR.items() if last.endswith(end)]
    return [(*head, form) for form in forms]


class Vocabulary:
    """The names of some classes."""

    def __init__(self, classes: Iterable[str], synonyms: Mapping[Phrase, str]) -> None:
        names: dict[Phrase, str | None] = dict.fromkeys(map(phrase, (*_COMPOUNDS, *_QUALIFIED)))
        names |= synonyms
        names |= {phrase(name): name for name in classes if phrase(name)}
        # A name as it is written wins over another's plural: "glasses" and "glass".
        self._classes = {form: name for words, name in names.items() for form in _plurals(words)}
        self._classes |= names
        self._longest = max(map(len, self._classes))

    def mentions(self, text: str) -> list[str]:
        """The class of each object that is named, as often as it is."""
        tokens, found, start = tuple(_TOKEN.findall(text.lower())), [], 0
        has_toilet = not {"toilet", "toilets"}.isdisjoint(tokens)
        while start < len(tokens):
            words = self._name_at(tokens, start)
            start += len(words) or 1
            is_qualifier = words in _QUALIFIERS and self._name_at(tokens, start)
            is_toilet_seat = has_toilet and words in (("seat",), ("seats",))
            if not (is_qualifier or is_toilet_seat) and (name := self._classes.get(words)):
                found.append(name)
        return found

    def _name_at(self, tokens: Phrase, start: int) -> Phrase:
        """The longest, so that a hot dog is no dog. Empty if none starts there."""
        spans = (tokens[start : start + length] for length in range(self._longest, 0, -1))
        return next((span for span in spans if span in self._classes), ())
