"""Turns a transformer encoder's blocks into int8 with fixed scales, which cost nothing to apply.

Each channel of a product's input has a scale and an offset of its own. They are folded into the
layer before it and into the product's weights, so at run time an input is only rounded.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# By the name of an activation: [3, channels], the least, the greatest and the mean of each channel.
Ranges = dict[str, Tensor]

_GELU_LEAST = -0.17
# How far a channel's scale follows its range and not its weights: SmoothQuant's alpha. GELU's
# outputs peak rarely and in any channel, so their measured ranges are trusted less.
_ALPHA, _GELU_ALPHA = 0.5, 0.3
_MARGIN, _GELU_MARGIN = 1.15, 1.15  # room beyond the widest range, as what exceeds it is clipped
_TINY = 1e-8


class Layer(NamedTuple):
    """A product or a layer norm, in float32."""

    weight: Tensor
    bias: Tensor

    def in_units(self, zero: Tensor | float, step: Tensor) -> "Layer":
        """The layer that gives `(output - zero) / step`."""
        return Layer((self.weight.t() / step).t(), (self.bias - zero) / step)


@dataclass(frozen=True)
class Block:
    """Attention and a tanh-GELU MLP, each after a layer norm and each added to its input."""

    norm1: Layer
    query: Layer
    key: Layer
    value: Layer
    out: Layer
    norm2: Layer
    up: Layer
    down: Layer


class Product(NamedTuple):
    """`x @ (weight * scales).T + bias`, where `x` holds whole numbers from 0 to 255."""

    weight: Tensor  # int8
    scales: Tensor  # [outputs, 1]
    bias: Tensor


@dataclass(frozen=True)
class Int8Block:
    """The norms and attention give numbers to be rounded to -128..127, and then raised by 128."""

    norm1: Layer
    query: Product  # with `key`, it gives numbers that can be rounded to int8
    key: Product
    score_scale: float  # for the product of those two
    value: Product
    out: Product
    norm2: Layer
    up: Product
    gelu_range: tuple[Tensor, Tensor]  # of each channel: the outputs that become 0 and 255
    down: Product


def measure(block: Block, x: Tensor, heads: int, eps: float) -> tuple[Tensor, Ranges]:
    """Runs [samples, tokens, width] in float32. The last sample is left out of the ranges."""
    ranges = {}

    def seen(name: str, values: Tensor) -> Tensor:
        rows = values[:-1].flatten(0, 1)
        ranges[name] = torch.stack([rows.amin(0), rows.amax(0), rows.mean(0)])
        return values

    normed = seen("norm1", F.layer_norm(x, x.shape[-1:], *block.norm1, eps))
    q, k, v = (
        seen(name, F.linear(normed, *layer)).unflatten(-1, (heads, -1)).transpose(1, 2)
        for name, layer in (("query", block.query), ("key", block.key), ("value", block.value))
    )
    mixed = seen("attention", F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
    x = x + F.linear(mixed, *block.out)
    normed = seen("norm2", F.layer_norm(x, x.shape[-1:], *block.norm2, eps))
    hidden = seen("gelu", F.gelu(F.linear(normed, *block.up), approximate="tanh"))
    return x + F.linear(hidden, *block.down), ranges


def quantize(block: Block, ranges: Ranges, heads: int, limit: int) -> Int8Block:
    """No weight, and no key, is further from zero than `limit`."""
    normed1 = _centred(ranges["norm1"], block.query, block.key, block.value)
    mixed = _centred(ranges["attention"], block.out)
    normed2 = _centred(ranges["norm2"], block.up)
    hidden = _after_gelu(ranges["gelu"], block.down)

    # Softmax ignores what all keys have in common, so they are centred. A channel's two steps
    # have the same product in every channel, which leaves one scale for the scores.
    low, high, _ = ranges["key"]
    keys, queries = _floored((high - low) / 2), _floored(ranges["query"][:2].abs().amax(0))
    widest, balance = _MARGIN * (queries * keys).max().sqrt(), (queries / keys).sqrt()
    query = block.query.in_units(0.0, widest * balance / 127)
    key = block.key.in_units((low + high) / 2, widest / balance / limit)
    return Int8Block(
        norm1=block.norm1.in_units(normed1.middle, normed1.step),
        query=_product(query, normed1, limit),
        key=_product(key, normed1, limit),
        score_scale=float(widest) ** 2 / (127 * limit) * (len(keys) // heads) ** -0.5,
        # Attention averages values, so it keeps whatever units they are in.
        value=_product(block.value.in_units(mixed.middle, mixed.step), normed1, limit),
        out=_product(block.out, mixed, limit),
        norm2=block.norm2.in_units(normed2.middle, normed2.step),
        up=_product(block.up, normed2, limit),
        gelu_range=(hidden.low, hidden.low + 255 * hidden.step),
        down=_product(block.down, hidden, limit),
    )


class _Grid(NamedTuple):
    """For each channel, the number n stands for `low + n * step`."""

    low: Tensor
    step: Tensor
    mean: Tensor  # of the activation

    @property
    def middle(self) -> Tensor:
        return self.low + 128 * self.step


def _centred(ranges: Tensor, *readers: Layer) -> _Grid:
    low, high, mean = ranges
    step = _MARGIN * _smoothed(_floored(high - low), readers, _ALPHA) / 255
    return _Grid((low + high) / 2 - 128 * step, step, mean)


def _after_gelu(ranges: Tensor, reader: Layer) -> _Grid:
    _, high, mean = ranges
    spans = high.clamp(min=max(0.0, float(high.median()))) - _GELU_LEAST
    step = _GELU_MARGIN * _smoothed(spans, (reader,), _GELU_ALPHA) / 255
    return _Grid((_GELU_LEAST / step).round() * step, step, mean)  # most are 0, which stays exact


def _floored(spans: Tensor) -> Tensor:
    """A channel that was quiet for the samples may not be for another picture."""
    return spans.clamp(min=float(spans.median()) / 2 + _TINY)


def _smoothed(spans: Tensor, readers: tuple[Layer, ...], alpha: float) -> Tensor:
    """Spans that cover the given ones, and are narrower where the weights are larger."""
    weights = sum(reader.weight.square().sum(0) for reader in readers) ** 0.5
    shape = spans**alpha / _floored(torch.as_tensor(weights)) ** (1 - alpha)
    return shape * (spans / shape).max()


def _product(layer: Layer, inputs: _Grid, limit: int) -> Product:
    weight = layer.weight * inputs.step
    scales = weight.abs().amax(1, keepdim=True).clamp_(min=_TINY**2) / limit
    weight.div_(scales).round_()
    # The bias makes the mean input give the exact output. That cancels the offsets, and with them
    # the part of the weights' rounding error that would be the same for every token.
    rounded = scales[:, 0] * (weight @ ((inputs.mean - inputs.low) / inputs.step))
    return Product(weight.to(torch.int8), scales, F.linear(inputs.mean, *layer) - rounded)
