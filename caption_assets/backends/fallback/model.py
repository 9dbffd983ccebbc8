"""The models that transformers has a class for, behind one small interface."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from caption_assets.backends.fallback.inputs import AutoPreprocessor, Inputs
from caption_assets.backends.fallback.loading import load_pretrained
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.models.checkpoint import end_ids


class ModelWrapper(Protocol):
    model: Any  # has `generate`
    tower: Any  # the vision tower, or None if it has none that can be told apart
    end_ids: list[int]
    pad_id: int
    banned_ids: list[int]  # after the first token
    max_tokens: int

    def arguments(self, inputs: Inputs) -> Inputs:
        """For `generate`. May do model work that `generate` cannot."""


class AutoModelWrapper:
    def __init__(
        self,
        folder: str,
        kernels: KernelConfig,
        preprocessor: AutoPreprocessor,
        warn: Callable[[str], None],
    ) -> None:
        self.model = load_pretrained(folder, kernels, warn)
        tower = self.model.get_encoder(modality="image")
        self.tower: Any = None if tower is self.model else tower
        tokenizer = preprocessor.tokenizer
        self.end_ids = sorted(end_ids(Path(folder)) or {tokenizer.eos_token_id} - {None})
        self.pad_id: int = tokenizer.pad_token_id
        self.banned_ids: list[int] = []
        text_config = self.model.config.get_text_config(decoder=True)
        self.max_tokens: int = getattr(text_config, "max_position_embeddings", 1 << 30)

    def arguments(self, inputs: Inputs) -> Inputs:
        return inputs


class BlipWrapper(AutoModelWrapper):
    """Runs the tower and the decoder itself, as BLIP's own `generate` cannot take padded rows."""

    def __init__(self, folder: str, *arguments: Any) -> None:
        super().__init__(folder, *arguments)
        config = self.model.config
        self._first_id = config.text_config.bos_token_id
        self.end_ids = [config.text_config.sep_token_id]  # its eos_token_id is a word like any
        self.model = self.model.text_decoder

    @torch.no_grad()
    def arguments(self, inputs: Inputs) -> Inputs:
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        return {
            "input_ids": ids.scatter(1, mask.argmax(1, keepdim=True), self._first_id),
            "attention_mask": mask,
            "encoder_hidden_states": self.tower(inputs["pixel_values"]).last_hidden_state,
        }
