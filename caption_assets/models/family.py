"""What a model family provides. Its constructor takes (checkpoint, kernels, settings)."""

import functools
from typing import Protocol

import torch
from tokenizers import Tokenizer
from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.model import Model, Picture, Prompt

# Constants that old releases of transformers saved with the weights.
OLD_BUFFERS: tuple[str, ...] = (r"\.inv_freq$", r"\.position_ids$")


class Family(Model, Protocol):
    unused_tensors: tuple[str, ...]  # patterns of those in its checkpoints that no caption needs
    tokenizer: Tokenizer

    def preprocess(self, pixels: Tensor) -> Picture:
        """From uint8 [3, height, width], on either device. Called from several threads."""

    def lay_out(
        self, picture: Picture | None, question: str, settings: CaptionerSettings
    ) -> Prompt:
        """`settings` are the request's. Raises `UsageError` for those that it cannot follow."""

    def text(self, token_ids: list[int]) -> str:
        """The tokens as text, without special ones but those that mark reasoning."""


def plain_prompt(token_ids: list[int], image_id: int, picture: Picture | None) -> Prompt:
    """With positions that count the tokens, and the image wherever `image_id` is."""
    return Prompt(token_ids, *_plain_layout(tuple(token_ids), image_id), picture)


@functools.lru_cache(1024)
def _plain_layout(token_ids: tuple[int, ...], image_id: int) -> tuple[Tensor, Tensor]:
    """Remembered, as each torch call in a loader thread passes the GIL around."""
    rows = [row for row, id in enumerate(token_ids) if id == image_id]
    return torch.tensor(rows, dtype=torch.long), torch.arange(len(token_ids))[:, None]
