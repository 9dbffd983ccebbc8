"""What the engine needs of a model."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from caption_assets.engine.kv_cache import Attention, CacheShape


@dataclass(frozen=True, eq=False)
class Picture:
    """What the vision tower gets. Prompts that hold the same object share its work."""

    tiles: Tensor  # uint8 [tiles, 3, height, width]
    grid: tuple[int, int] = (1, 1)  # rows and columns, of whatever the family lays out
    serial: int = field(init=False, default_factory=itertools.count(1).__next__)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    image_rows: Tensor  # which of the tokens the image's embeddings replace, in rising order
    positions: Tensor  # [tokens, axes], for the rotary embedding; the last token is text
    picture: Picture | None  # None: only text
    bidirectional_prefix: int = 0  # how many of the first tokens all see each other


class DeepStack(NamedTuple):
    """Further image features, which are added to the outputs of the decoder's first layers."""

    rows: Tensor  # the image's tokens
    features: tuple[Tensor, ...]  # [rows, width] for each layer


@dataclass(frozen=True)
class Footprint:
    """How many numbers are alive at once, at most, for each unit of work."""

    per_patch: int
    per_token: int
    vocabulary: int


class Decoder(Protocol):
    cache_shape: CacheShape

    def embed(self, tokens: Tensor) -> Tensor: ...

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        attention: Attention,
        rows: Tensor | None = None,
        deepstack: DeepStack | None = None,
    ) -> Tensor:
        """[tokens, width] -> the logits of `rows`, or of all tokens. Never waits for the device.

        `positions` is [tokens, axes], or [tokens, 1] if all axes agree. `x` is overwritten.
        """

    def flops(self, prompt_tokens: int, output_tokens: int) -> float: ...


class Model(Protocol):
    @property
    def decoder(self) -> Decoder: ...

    footprint: Footprint
    patch_size: int
    max_tokens: int  # prompt and reply together
    end_ids: frozenset[int]
    banned_ids: frozenset[int]  # after the first token

    def encode(self, tiles: list[Tensor]) -> list[Tensor]:
        """Each tile's features. The tiles are on the device, with equal sizes side by side."""

    def join(self, picture: Picture, features: list[Tensor]) -> Tensor:
        """From the features of one picture's tiles to its [image tokens, width].

        With DeepStack, each further layer's features follow in another `width` columns.
        """

    def vision_flops(self, picture: Picture) -> float: ...
