"""A model's tokens as bytes. They are read only if a captioner's settings steer its decoding."""

import functools
from collections.abc import Callable, Collection

import torch
from llguidance import LLExecutor, LLTokenizer
from tokenizers import Tokenizer
from torch import Tensor

from caption_assets.errors import UsageError


class Vocabulary:
    def __init__(
        self, source: Callable[[], Tokenizer | None], end_ids: Collection[int], threads: int = 1
    ) -> None:
        self._source = source
        self._end_ids = end_ids
        self._threads = threads

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        try:
            if (source := self._source()) is None:
                raise ValueError("it has no tokenizer.json")
            plain = Tokenizer.from_str(source.to_str())  # transformers leaves its padding on
            plain.no_padding()
            plain.no_truncation()
            added = plain.get_added_tokens_decoder()
            ends = sorted(id for id in self._end_ids if id in added)
            return LLTokenizer(plain.to_str(), eos_token=ends or None)
        except ValueError as error:
            raise UsageError(
                "This model's tokenizer does not work in bytes, as schema, start_with and "
                f"banned_words need ({str(error)[:100]}). Remove them, or choose another model."
            ) from None

    @functools.cached_property
    def executor(self) -> LLExecutor:
        return LLExecutor(self._threads)

    @functools.cached_property
    def starting_with_space(self) -> Tensor:
        ids = range(self.tokenizer.vocab_size)
        return torch.tensor([id for id in ids if self._bytes(id).startswith(b" ")])

    def encode(self, text: str) -> list[int]:
        """With no space put first, and with the spellings of special tokens as text."""
        tokens = self.tokenizer.tokenize_str(text)
        spells_special = any(map(self.tokenizer.is_special_token, tokens))
        return self.tokenizer.greedy_tokenize(text) if spells_special else tokens

    def ends_with_text(self, token: int) -> bool:
        return bool(self._bytes(token)[-1:].strip())

    def texts(self, decode: Callable[[list[int]], str]) -> list[bytes]:
        """What each token adds to a reply, as `decode` shows it. An end token ends a word too."""
        start = decode([])
        return [
            (self._bytes(id) or decode([id]).removeprefix(start).encode())
            + b" " * (id in self._end_ids)
            for id in range(self.tokenizer.vocab_size)
        ]

    def _bytes(self, token: int) -> bytes:
        """None of a special token."""
        tokenizer = self.tokenizer
        return b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
