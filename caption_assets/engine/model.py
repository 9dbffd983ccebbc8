"""What the engine needs of a model."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from caption_assets.engine.attention import Attention
from caption_assets.engine.kv_cache import CacheShape


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    pixels: Tensor  # uint8 [tiles, 3, height, width], on the CPU


class Model(Protocol):
    cache_shape: CacheShape
    end_ids: frozenset[int]
    max_tokens: int  # prompt and reply together

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        """The embeddings of the tiles' image tokens, in order: [image tokens, width]."""

    def prefill(self, prompts: list[Prompt], images: Tensor, attention: Attention) -> Tensor:
        """The logits after each prompt: [prompts, vocabulary]."""

    def decode(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The logits after one more token of each sequence: [sequences, vocabulary]."""

    def flops(self, prompt: Prompt, output_tokens: int) -> float:
        """The arithmetic that one caption needs."""
