"""Cuts a verified text into the pieces that a page shows: doubted words and dropped sentences."""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from caption_assets.claims import Claim
from caption_assets.claims.shorten import cuts, doubted
from caption_assets.config.schema import Flags
from caption_assets.project import Project
from caption_assets.sql import read_sql
from caption_assets.tables.query import records

# With its punctuation, and with a list's mark before it, as pruning numbers a list anew.
_WORD = re.compile(r"(?m)(?:^[ \t]*(?:\d+[.)]|[-*#]+)[ \t]+)?[^\w\s]{0,4}(\w+)[^\w\s]*")


class Piece(NamedTuple):
    """The macro `marked` in parts.html shows a list of them."""

    text: str
    dropped: bool = False  # by pruning
    doubts: tuple[Claim, ...] = ()  # that these words make, the least supported first
    invented: bool = False


def read_claims(project: Project, ids: Collection[str]) -> dict[tuple[str, str], list[Claim]]:
    """The claims of these images, by image id and captioner. Any other key gives none."""
    found = defaultdict(list)
    for row in records(project, read_sql("api/claims"), ids=list(ids)):
        found[row.pop("image_id"), row.pop("captioner")].append(Claim(**row))
    return found


def mark(text: str, claims: Sequence[Claim], pruned: str | None, settings: Flags) -> list[Piece]:
    """Pieces that join up to `text`. It and `pruned` may both be cut at one length."""
    below = max(settings.prune_below, settings.invented_below)
    weak = sorted(doubted(claims, below), key=lambda each: each.support or 0)
    dropped = [False] * len(text)
    if pruned is not None:
        dropped = _dropped(text, claims, settings.prune_below, pruned)
    in_doubt = [False] * len(text)
    for each in weak:
        _fill(in_doubt, each.start, each.end)

    pieces, start = [], 0
    for (is_dropped, _), run in itertools.groupby(zip(dropped, in_doubt, strict=True)):
        end = start + len(list(run))
        doubts = tuple(each for each in weak if each.start < end and start < each.end)
        invented = bool(doubted(doubts, settings.invented_below))
        pieces.append(Piece(text[start:end], is_dropped, doubts, invented))
        start = end
    return pieces


def _fill(characters: list[bool], start: int, end: int) -> None:
    characters[start:end] = [True] * len(characters[start:end])


def _dropped(text: str, claims: Sequence[Claim], below: float, pruned: str) -> list[bool]:
    """For each character, whether `pruned` lacks it."""
    dropped = [False] * len(text)
    for start in {each.sentence_start for each in doubted(claims, below)}:
        own = [each for each in claims if each.sentence_start == start]
        for cut in cuts(text, own, below):
            _fill(dropped, cut.start, cut.end)
    # Pruning may take more, such as a heading with nothing left under it.
    words = []
    for word in _WORD.finditer(text):
        if dropped[word.start(1)]:
            _fill(dropped, *word.span())
        else:
            words.append(word)
    before, after = [word[1].lower() for word in words], _WORD.findall(pruned.lower())
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    for change, first, last, _, _ in changes:
        if change == "delete":
            _fill(dropped, words[first].start(), words[last - 1].end())
    return dropped
