"""What a model family provides. Its constructor takes (checkpoint, hardware, settings)."""

from typing import Protocol

from PIL import Image

from caption_assets.engine.model import Model, Prompt


class Family(Model, Protocol):
    def prepare(self, picture: Image.Image, question: str) -> Prompt:
        """Preprocesses on the CPU. Called from several threads."""

    def text(self, token_ids: list[int]) -> str:
        """The tokens as text, without special ones."""
