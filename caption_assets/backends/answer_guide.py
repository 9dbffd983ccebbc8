"""Holds a local model's reply to a schema, and ends it before its tokens run out."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from caption_assets.answers import Schema, subschemas
from caption_assets.backends.grammar import (
    Ending,
    Endings,
    byte_matcher,
    compile_grammar,
    in_string,
)
from caption_assets.engine.sampling import Completion

_NUMBER_TOKENS = 5  # kept back for a number that is yet to come
_MARGIN = 2  # tokens, as a model may split an ending otherwise than its tokenizer
_PROPERTY_TOKENS = 5  # a property's quotes, colon, comma and empty value
_MOST_STUBS = 2048  # a mask with more tokens is no enum's
_LONG_STRING = 64  # bytes. A loop is within such a string, and else in the list around it
_PLAIN_TEXT = re.compile(rb'[^"\\\x80-\xff]+')
_INTEGER = re.compile(rb"[ \[]-?\d+\Z")


class _Options:
    """Has a model choose among an enum's strings by the tokens in which it would write them.

    The grammar allows any spelling. So a model that wants to say "a plane" could take the token
    "a", and would then have to go on to "animal".
    """

    def __init__(self, strings: list[str], tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        # By how a string has begun: each option's remaining bytes, and the first token of those.
        self._next: dict[bytes, dict[bytes, int]] = defaultdict(dict)
        for string in strings:
            whole, done = json.dumps(string, ensure_ascii=False)[1:].encode(), 0
            for token in tokenizer.tokenize_bytes(whole[:-1]):
                self._next[whole[:done]][whole[done:]] = token
                done += len(tokenizer.decode_bytes([token]))
        self._stubs = functools.lru_cache(1024)(self._find_stubs)

    def narrow(self, text: bytes, mask: np.ndarray) -> None:
        """`mask` has a bit for each token that the grammar allows after `text`."""
        begun = text.rpartition(b'"')[2]
        if begun in self._next and in_string(text) and np.count_nonzero(mask) < _MOST_STUBS:
            for token in self._stubs(begun, mask.tobytes()):
                mask[token // 8] ^= 1 << token % 8

    def _find_stubs(self, begun: bytes, mask: bytes) -> list[int]:
        """The allowed tokens that begin an option otherwise than the tokenizer does."""
        bits, options = np.frombuffer(mask, np.uint8), self._next[begun]
        allowed = np.unpackbits(bits, bitorder="little").nonzero()[0].tolist()
        usual, stubs = set(options.values()).intersection(allowed), []
        for token in set(allowed) - usual:
            text = self._tokenizer.decode_bytes([token])
            if any(rest.startswith(text) for rest in options if options[rest] in usual):
                stubs.append(token)
            elif not text.startswith(b'"'):
                return []  # the string is free
        return stubs


class Grammar:
    """One schema for one model. As a `LogitsProcessor`, it masks the tokens that would not fit."""

    def __init__(
        self, schema: Schema, captioner: str, tokenizer: LLTokenizer, executor: LLExecutor
    ) -> None:
        grammar = compile_grammar(schema, captioner)
        self.tokenizer = tokenizer
        self.matcher = LLMatcher(tokenizer, grammar, log_level=0)  # each reply takes a copy
        self.byte_matcher = byte_matcher(grammar)
        self._executor = executor
        parts = list(subschemas(schema))
        values = [value for each in parts for value in each.get("enum", [each.get("const")])]
        lengths = [self._count(json.dumps(value, ensure_ascii=False)) for value in values]
        has_numbers = any(re.search("integer|number", str(each.get("type"))) for each in parts)
        self._choice_tokens = max([*lengths, _NUMBER_TOKENS * has_numbers])
        names = [name for each in parts for name in each.get("properties", ())]
        self._options = _Options([*names, *(v for v in values if isinstance(v, str))], tokenizer)
        self.least_tokens = self.tokens_for(Endings(self.byte_matcher).after(b""))
        # With more left than all its properties take, no token can leave too few.
        self.ample_tokens = self.least_tokens + sum(
            self._count(name) + _PROPERTY_TOKENS + self._choice_tokens for name in names
        )

    def _count(self, text: str) -> int:
        return len(self.tokenizer.tokenize_str(text))

    def tokens_for(self, ending: Ending | None) -> int:
        """Enough to end an answer so, whichever values the model chooses on the way."""
        if ending is None or not ending.text:
            return 0
        tokens = self.tokenizer.tokenize_bytes(ending.text)
        return len(tokens) + ending.choices * self._choice_tokens + _MARGIN

    def __call__(self, logits: Tensor, completions: list[Completion]) -> None:
        """A GPU is still at its step while the masks are made. They go to it packed, at once."""
        width = logits.shape[1]  # may be more than the tokenizer has, or fewer
        words = np.zeros((len(completions), -(-self.tokenizer.vocab_size // 32)), np.int32)
        guides = [cast(AnswerGuide, each.params.guide) for each in completions]
        matchers = [(guide.matcher, row) for row, guide in enumerate(guides)]
        fill_next_token_bitmask_par(self._executor, matchers, words)
        for guide, mask in zip(guides, words, strict=True):
            self._options.narrow(guide.text, mask.view(np.uint8))
        packed = torch.from_numpy(words.view(np.uint8)).to(logits.device)
        bias = F.embedding(packed.int(), _bit_biases(logits.device)).flatten(1)[:, :width]
        logits[:, : bias.shape[1]] += bias
        logits[:, bias.shape[1] :] = -torch.inf


@functools.cache
def _bit_biases(device: torch.device) -> Tensor:
    """[256, 8]: for each byte of a mask, what to add to the logits of its tokens."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return torch.where(bits == 1, 0.0, -torch.inf).to(device)


class AnswerGuide:
    """Follows one answer. When tokens run short, it ends the open string, list or object.

    What the schema still requires then follows, and the model chooses those values too.
    """

    def __init__(
        self, grammar: Grammar, limit: int, is_loop: Callable[[list[int]], bool] | None
    ) -> None:
        """With `is_loop`, a string or list that repeats itself is ended at once."""
        self.matcher = grammar.matcher.deep_copy()
        self.text = b""
        self.shortened = False
        self._grammar = grammar
        self._limit = limit
        self._is_loop = is_loop
        self._looping = False
        self._endings = Endings(grammar.byte_matcher)
        self._needed: int | None = None  # tokens for the ending, when that was last looked for

    def take(self, output: list[int], token: int) -> int:
        self._looping = self._looping or bool(self._is_loop and self._is_loop(output))
        ends_loop = self._looping and self._is_good_place_to_end(token)
        if ends_loop or not self._leaves_enough(token, self._limit - len(output) - 1):
            closer = self._closer(token)
            if closer != token and (
                ends_loop or self._needed_after(closer) < self._needed_after(token)
            ):
                token, self.shortened, self._looping, self._needed = closer, True, False, None
        self.matcher.consume_token(token)
        self.text += self._grammar.tokenizer.decode_bytes([token])
        return token

    def _leaves_enough(self, token: int, left: int) -> bool:
        if left >= self._grammar.ample_tokens:
            return True
        # More words in a string make its ending no longer.
        text = self._grammar.tokenizer.decode_bytes([token])
        same = _PLAIN_TEXT.fullmatch(text) and in_string(self.text)
        if not same or self._needed is None or self._needed > left:
            self._needed = self._needed_after(token)
        return self._needed <= left

    def _is_good_place_to_end(self, token: int) -> bool:
        """A list is ended between its items."""
        closes = b'"' in self._grammar.tokenizer.decode_bytes([token])
        return closes or not in_string(self.text) or b'"' not in self.text[-_LONG_STRING:]

    def _needed_after(self, token: int) -> int:
        grammar = self._grammar
        text = grammar.tokenizer.decode_bytes([token])
        return grammar.tokens_for(self._endings.after(self.text, text))

    def _closer(self, token: int) -> int:
        """The first token of the soonest ending. But `token`, if that would invent a value."""
        tokenizer, ending = self._grammar.tokenizer, self._endings.after(self.text)
        if not ending or (_INTEGER.search(self.text) and not in_string(self.text)):
            return token  # 120 is not to be cut to 12
        closer = tokenizer.tokenize_bytes(ending.text)[0]
        return closer if len(tokenizer.decode_bytes([closer])) <= ending.plain else token
