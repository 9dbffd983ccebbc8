"""Keeps words and phrases out of a local model's reply, however its tokens would spell them.

Only the token after "water" tells it from "watermelon". So our engine lets a word be written, and
takes it back if it ends as a banned one. transformers' loop cannot go back. There, masks keep a
reply from ending a banned word, and a penalty keeps it from getting that far.
"""

import bisect
import codecs
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from caption_assets.engine.sampling import Completion, Rewind
from caption_assets.words import LETTER, folded, whole_words

# For a token that ends on a banned word. At -8, SmolVLM2 made "imageframe" of a banned "image".
_PENALTY = -20.0
_REWINDS_PER_TOKEN = 2  # of the limit. After so many, masks take over
_CACHED_ROWS = 256


class _Context(NamedTuple):
    """All that matters of a reply so far."""

    text: str = "\0"  # folded. A character, and the start of a banned phrase if one follows it
    unfinished: bytes = b""  # the first bytes of a character

    def extended(self, token: bytes) -> "_Context":
        data = self.unfinished + token
        text, used = codecs.utf_8_decode(data, "replace", False)
        return _Context(folded(self.text + text), data[used:])


class BannedWords:
    """A `LogitsProcessor` for one list of words and one model."""

    def __init__(self, words: Collection[str], tokens: Sequence[bytes]) -> None:
        """`tokens` has the text that each token adds to a reply."""
        self._tokens = tokens
        phrases = {folded(word).strip() for word in words}
        self._pattern = whole_words(phrases)
        self._rests = defaultdict(list)  # of the phrases, by how they start
        for phrase in phrases:
            for length in range(1, len(phrase) + 1):
                self._rests[phrase[:length]].append(phrase[length:])
        texts = [folded(token.decode(errors="replace")) for token in tokens]
        self._sorted = sorted(zip(texts, itertools.count()))
        self._ends_word = np.array([not LETTER.match(text) for text in texts])
        self._mid_character = [id for id, t in enumerate(tokens) if b"\x80" <= t[:1] < b"\xc0"]
        self._holding = [id for id, text in enumerate(texts) if self._pattern.search(text)]
        self._plain_row = functools.cache(self._make_plain_row)
        self._row = functools.lru_cache(_CACHED_ROWS)(self._make_row)
        self.step = functools.lru_cache(1 << 16)(self._step)

    def __call__(self, logits: Tensor, completions: list[Completion]) -> None:
        guides = [cast(WordGuide, each.params.guide) for each in completions]
        device, width = logits.device, logits.shape[1]
        if tried := [(row, id) for row, guide in enumerate(guides) for id in guide.taken_back]:
            logits[tuple(torch.tensor(tried, device=device).T)] = -torch.inf
        if masked := [row for row, guide in enumerate(guides) if not guide.rewinds_left]:
            rows = [self._row(guides[r].context, guides[r].at_last, width, device) for r in masked]
            logits.index_add_(0, torch.tensor(masked, device=device), torch.stack(rows).float())

    def ends_on_one(self, context: _Context) -> bool:
        return any("" in self._rests[start] for start in self._starts(context.text))

    def continues_a_word(self, context: _Context, token: int) -> bool:
        text = self._text(token).decode(errors="ignore") or "a"  # it may be part of a letter
        return bool(context.unfinished or (LETTER.match(context.text[-1]) and LETTER.match(text)))

    def _text(self, token: int) -> bytes:
        return self._tokens[token] if token < len(self._tokens) else b""

    def _step(self, context: _Context, token: int) -> tuple[_Context, float]:
        """The context after the token, and the token's bias."""
        text, unfinished = context.extended(self._text(token))
        kept = len(next(iter(self._starts(text)), ""))
        after = _Context(_kind(text[-kept - 1]) + text[len(text) - kept :], unfinished)
        return after, self._bias(context, token)

    def _starts(self, text: str) -> list[str]:
        """The starts of phrases with which it ends, the longest first."""
        return [
            text[at:]
            for at in range(1, len(text))
            if text[at:] in self._rests
            and not (LETTER.match(text, at - 1) and LETTER.match(text, at))
        ]

    def _bias(self, context: _Context, token: int) -> float:
        text, unfinished = context.extended(self._text(token))
        text += "\ufffd" * bool(unfinished)  # which may turn out to be no letter
        if not self._pattern.search(text, 1):
            return 0.0
        return -np.inf if self._pattern.search(f"{text}a", 1) else _PENALTY

    def _make_plain_row(self, before: str) -> np.ndarray:
        """For the tokens that hold a whole phrase."""
        row = np.zeros(len(self._tokens), np.float16)
        row[self._holding] = [self._bias(_Context(before), id) for id in self._holding]
        return row

    def _make_row(self, context: _Context, last: bool, width: int, device: torch.device) -> Tensor:
        """What to add to each logit. After the `last` token, no word can grow."""
        row = self._plain_row("\0" if context.unfinished else _kind(context.text[-1])).copy()
        rests = {rest for start in self._starts(context.text) for rest in self._rests[start]}
        rests |= {f" {rest}" for rest in rests if context.text.endswith(" ")}
        suspects = [id for rest in rests - {""} for id in self._starting_with(rest)]
        suspects += self._mid_character if context.unfinished else []
        row[suspects] = [self._bias(context, id) for id in suspects]
        if "" in rests:
            row[self._ends_word] = -np.inf
        if last:
            row[row < 0] = -np.inf
        row = np.pad(row[:width], (0, max(0, width - len(row))), constant_values=-np.inf)
        return torch.from_numpy(row).to(device)

    def _starting_with(self, text: str) -> list[int]:
        first, end = (bisect.bisect_left(self._sorted, (text + s,)) for s in ("", "\U0010ffff"))
        return [id for _, id in self._sorted[first:end]]


def _kind(character: str) -> str:
    return "a" if LETTER.match(character) else "\0"


class WordGuide:
    """Follows one reply."""

    def __init__(self, banned: BannedWords, limit: int, opening: int, may_rewind: bool) -> None:
        """The first `opening` tokens are forced."""
        self.rewinds_left = _REWINDS_PER_TOKEN * limit if may_rewind else 0
        self._banned = banned
        self._limit = limit
        self._opening = opening
        # Before each token, and the next: the context, and the tokens that were taken back there.
        self._places: list[tuple[_Context, list[int]]] = [(_Context(), [])]

    @property
    def context(self) -> _Context:
        return self._places[-1][0]

    @property
    def taken_back(self) -> list[int]:
        return self._places[-1][1]

    @property
    def at_last(self) -> bool:
        return len(self._places) >= self._limit

    @property
    def must_go_on(self) -> bool:
        return self._banned.ends_on_one(self.context)

    def take(self, output: list[int], token: int) -> int | Rewind:
        after, bias = self._banned.step(self.context, token)
        is_banned = bias == -np.inf or (bias < 0 and self.at_last)
        if not (is_banned and self.rewinds_left and len(output) >= self._opening):
            self._places.append((after, []))
            return token
        # To where the word began. Of a phrase, that is its last word.
        tokens = [*output, token]
        start = max(self._opening, len(output) - self.must_go_on)
        while start > self._opening and self._banned.continues_a_word(
            self._places[start][0], tokens[start]
        ):
            start -= 1
        del self._places[start + 1 :]
        self.taken_back.append(tokens[start])
        self.rewinds_left -= 1
        return Rewind(start)
