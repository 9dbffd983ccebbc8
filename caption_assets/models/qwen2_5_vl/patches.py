"""How Qwen's towers cut pictures. A unit is the square of patches that becomes one token."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from caption_assets.models.entry import ModelConfig, rope_settings
from caption_assets.models.layers import Weights, rope_frequencies
from caption_assets.models.pixels import Normalizer


class Patches:
    def __init__(self, config: ModelConfig, normalize: Normalizer) -> None:
        self._normalize = normalize
        self.size: int = config["patch_size"]
        self.merge: int = config["spatial_merge_size"]
        self.unit = self.size * self.merge  # pixels along a token's side
        head_size = config["hidden_size"] // config["num_heads"]
        theta = rope_settings(config)["rope_theta"] or 10_000.0
        self._frequencies = rope_frequencies(head_size // 2, theta, torch.device("cpu"))

    def kernel(self, weights: Weights) -> Tensor:
        """A still picture fills both frames of the 3D convolution, so their weights add up."""
        return weights.stored("patch_embed.proj.weight").float().sum(2).flatten(1)

    def cut(self, pictures: list[Tensor]) -> Iterator[tuple[Tensor, tuple[int, int]]]:
        """Each run of equal sizes as [pictures, units, patches, numbers], and its grid of units."""
        for shape, group in itertools.groupby(pictures, lambda picture: picture.shape):
            rows, columns = shape[1] // self.unit, shape[2] // self.unit
            x = self._normalize(list(group))
            x = x.reshape(len(x), 3, rows, self.merge, self.size, columns, self.merge, -1)
            x = x.permute(0, 2, 5, 3, 6, 1, 4, 7)
            yield x.reshape(len(x), rows * columns, self.merge**2, -1), (rows, columns)

    def angles(self, rows: int, columns: int) -> Tensor:
        """[units, patches, head_size / 2] on the host: half for the row, half for the column."""
        units = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        within = torch.cartesian_prod(torch.arange(self.merge), torch.arange(self.merge))
        places = units[:, None] * self.merge + within
        return (places[..., None] * self._frequencies).flatten(2)
