"""Qwen2.5-VL: a windowed tower at any resolution, and a decoder with positions on three axes."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.attention import Attend, packed_attention
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.pointwise import Rotation, gate
from caption_assets.engine.model import Footprint, Picture, Prompt
from caption_assets.errors import UsageError
from caption_assets.models.chat import Chat
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.layers import Norm, Weights, rope_frequencies
from caption_assets.models.llama import LlamaDecoder
from caption_assets.models.pixels import Normalizer, resample

_EPS = 1e-6


@dataclass(frozen=True)
class _Layout:
    """One size of picture. A unit is the square of patches that becomes one token."""

    order: Tensor  # the units, window by window
    back: Tensor  # undoes that order
    angles: Tensor  # [patches, head_size / 2], in that order
    windows: list[int]  # their sizes in patches


class _Block:
    def __init__(self, weights: Weights, heads: int) -> None:
        self._kernels = weights.kernels
        self._heads = heads
        self._norm1, self._norm2 = (Norm(weights / name, _EPS) for name in ("norm1", "norm2"))
        self._qkv = weights.linear("attn.qkv")
        self._out = weights.linear("attn.proj")
        # The published width, 3420, is no multiple of 8, which tensor cores need. Zeros pad it.
        mlp = weights / "mlp"
        down = mlp.stored("down_proj.weight")
        extra = -down.shape[1] % 64
        names = ("gate_proj", "up_proj")
        self._up = Linear(
            weights.kernels,
            torch.cat([F.pad(mlp.stored(f"{name}.weight"), (0, 0, 0, extra)) for name in names]),
            torch.cat([F.pad(mlp.stored(f"{name}.bias"), (0, extra)) for name in names]),
        )
        self._down = Linear(weights.kernels, F.pad(down, (0, extra)), mlp.stored("down_proj.bias"))
        self.parameters = self._qkv.parameters + self._out.parameters + 3 * down.numel()
        self.footprint = 2 * (self._qkv.outputs + self._up.outputs)

    def __call__(self, x: Tensor, delta: Tensor | None, rotate: Rotation, attend: Attend) -> Tensor:
        qkv = self._qkv(self._norm1(x, delta)).unflatten(-1, (3 * self._heads, -1))
        rotate(qkv[:, : -self._heads])
        delta = self._out(attend(*qkv.chunk(3, 1)).flatten(1))
        return self._down(gate(self._kernels, self._up(self._norm2(x, delta))))


class QwenTower:
    def __init__(self, weights: Weights, config: Mapping[str, Any], normalize: Normalizer) -> None:
        if config["hidden_act"] != "silu":
            raise weights.checkpoint.unsupported(f"the activation {config['hidden_act']}")
        self._kernels = kernels = weights.kernels
        self._normalize = normalize
        self._patch, self._merge = config["patch_size"], config["spatial_merge_size"]
        self.unit = self._patch * self._merge  # pixels along a token's side
        self._window = config["window_size"] // self.unit
        self._full = frozenset(config["fullatt_block_indexes"])
        # A still picture fills both frames of the 3D convolution, so their weights add up.
        kernel = weights.stored("patch_embed.proj.weight").float().sum(2).flatten(1)
        self._embed = Linear(kernels, kernel, exact=True)
        heads = config["num_heads"]
        self._blocks = [_Block(weights / f"blocks.{n}", heads) for n in range(config["depth"])]
        self._norm = Norm(weights / "merger.ln_q", _EPS)
        self._merger = [weights.linear(f"merger.mlp.{n}", exact=True) for n in (0, 2)]
        theta = config.get("rope_parameters", {}).get("rope_theta", 10_000.0)
        self._frequencies = rope_frequencies(len(kernel) // heads // 2, theta, torch.device("cpu"))
        self._layout = functools.lru_cache(256)(self._lay_out)
        self.footprint = self._blocks[0].footprint

    def __call__(self, pictures: list[Tensor]) -> list[Tensor]:
        """Each uint8 [3, height, width] -> its [tokens, text width], row by row."""
        patches, layouts = [], []
        for shape, group in itertools.groupby(pictures, lambda picture: picture.shape):
            rows, columns = shape[1] // self.unit, shape[2] // self.unit
            x = self._normalize(list(group))
            x = x.reshape(len(x), 3, rows, self._merge, self._patch, columns, self._merge, -1)
            units = x.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(len(x), rows * columns, -1)
            layouts += [self._layout(rows, columns)] * len(x)
            patches.append(units[:, layouts[-1].order].reshape(-1, 3 * self._patch**2))

        wholes = [len(layout.angles) for layout in layouts]
        windows = [size for layout in layouts for size in layout.windows]
        full = packed_attention(self._kernels, wholes, wholes, causal=False)
        windowed = packed_attention(self._kernels, windows, windows, causal=False)
        rotate = Rotation(self._kernels, torch.cat([layout.angles for layout in layouts]))
        x, delta = self._embed(torch.cat(patches)), None
        for index, block in enumerate(self._blocks):
            delta = block(x, delta, rotate, full if index in self._full else windowed)
        x = self._norm(x, delta).view(len(x) // self._merge**2, -1)
        tokens = self._merger[1](F.gelu(self._merger[0](x)))
        parts = tokens.split([len(layout.order) for layout in layouts])
        return [part[layout.back] for part, layout in zip(parts, layouts, strict=True)]

    def flops(self, height: int, width: int) -> float:
        windows = self._layout(height // self.unit, width // self.unit).windows
        patches, full = sum(windows), len(self._full)
        products = patches * (self._embed.parameters + sum(b.parameters for b in self._blocks))
        products += patches // self._merge**2 * sum(layer.parameters for layer in self._merger)
        pairs = full * patches**2 + (len(self._blocks) - full) * sum(n * n for n in windows)
        return 2 * products + 4 * pairs * self._embed.outputs

    def _lay_out(self, rows: int, columns: int) -> _Layout:
        units = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))  # [units, 2]
        window = units[:, 0] // self._window * columns + units[:, 1] // self._window
        order = window.argsort(stable=True)
        within = torch.cartesian_prod(torch.arange(self._merge), torch.arange(self._merge))
        places = (units[order, None] * self._merge + within).flatten(0, 1)  # [patches, 2]
        angles = (places[:, :, None] * self._frequencies).flatten(1)
        sizes = window.unique(return_counts=True)[1] * self._merge**2
        send = self._kernels.send
        return _Layout(send(order), send(order.argsort()), send(angles), sizes.tolist())


# A saved config leaves out the values that equal its class's defaults.
_VISION_DEFAULTS = {
    "depth": 32,
    "num_heads": 16,
    "hidden_act": "silu",
    "patch_size": 14,
    "spatial_merge_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_TEXT_DEFAULTS = {
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_IMAGE = "<|image_pad|>"


class Qwen:
    banned_ids: frozenset[int] = frozenset()
    unused_tensors: tuple[str, ...] = ()

    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelConfig, settings: CaptionerSettings
    ) -> None:
        # The published checkpoints are flat; later transformers nests the config and the tensors.
        config = checkpoint.json("config.json")
        text = _TEXT_DEFAULTS | config | config.get("text_config", {})
        vision = _VISION_DEFAULTS | config["vision_config"]
        if text.get("use_sliding_window"):
            raise checkpoint.unsupported("a sliding window")
        weights = Weights(checkpoint, kernels)
        nested = "model.language_model.embed_tokens.weight" in weights

        images = checkpoint.image_settings()
        size = images.get("size") or {}
        self._most = (
            settings.pixel_budget or images.get("max_pixels") or size.get("longest_edge", 1003520)
        )
        self._least = min(self._most, images.get("min_pixels") or size.get("shortest_edge", 3136))
        self._filter = Image.Resampling(images.get("resample", Image.Resampling.BICUBIC))
        normalize = Normalizer(kernels, images["image_mean"], images["image_std"])
        tower = "model.visual" if "model.visual.merger.ln_q.weight" in weights else "visual"
        self._tower = QwenTower(weights / tower, vision, normalize)
        self.decoder = LlamaDecoder(
            weights, "model.language_model" if nested else "model", text, sections=[16, 24, 24]
        )
        self._chat = Chat(checkpoint, _IMAGE)

        self.patch_size: int = vision["patch_size"]
        self.footprint = Footprint(
            self._tower.footprint, self.decoder.footprint, self.decoder.vocabulary
        )
        self.end_ids = checkpoint.end_ids()
        self.max_tokens: int = text["max_position_embeddings"]

    def preprocess(self, pixels: Tensor) -> Picture:
        unit = self._tower.unit
        rows, columns = fit(pixels.shape[1], pixels.shape[2], unit, self._least, self._most)
        pixels = resample(pixels, rows * unit, columns * unit, self._filter)
        return Picture(pixels[None], (rows, columns))

    def lay_out(
        self, picture: Picture | None, question: str, settings: CaptionerSettings
    ) -> Prompt:
        if picture is None:
            raise UsageError("This model needs a picture. Remove image = false.")
        rows, columns = picture.grid
        ids = self._chat.encode(_IMAGE * (rows * columns), question, settings.system_prompt)
        layout = _lay_out(len(ids), ids.index(self._chat.image_id), rows, columns)
        return Prompt(ids, *layout, picture)

    def text(self, token_ids: list[int]) -> str:
        return self._chat.decode(token_ids)

    def encode(self, tiles: list[Tensor]) -> list[Tensor]:
        return self._tower(tiles)

    def join(self, picture: Picture, features: list[Tensor]) -> Tensor:
        return features[0]

    def vision_flops(self, picture: Picture) -> float:
        return self._tower.flops(*picture.tiles.shape[2:])


@functools.lru_cache(1024)
def _lay_out(tokens: int, start: int, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The image's rows, and all positions. Text resumes after the image's largest."""
    end = start + rows * columns
    positions = torch.arange(tokens)[:, None].repeat(1, 3)
    axes = (torch.arange(size) for size in (1, rows, columns))
    positions[start:end] = start + torch.cartesian_prod(*axes)
    positions[end:] -= rows * columns - max(rows, columns)
    return torch.arange(start, end), positions


def fit(height: int, width: int, unit: int, least: int, most: int) -> tuple[int, int]:
    """Rows and columns of tokens, with between `least` and `most` pixels in all.

    The roundings are the processor's. It refuses very thin pictures or lets them exceed the
    budget; here they are squeezed into it.
    """
    rows, columns = round(height / unit), round(width / unit)
    if rows * columns * unit**2 > most:
        shrink = math.sqrt(height * width / most)
        rows, columns = (max(1, math.floor(side / shrink / unit)) for side in (height, width))
    elif rows * columns * unit**2 < least:
        grow = math.sqrt(least / (height * width))
        rows, columns = (math.ceil(side * grow / unit) for side in (height, width))
    longest = max(1, most // unit**2)
    return min(rows, longest), min(columns, longest)
