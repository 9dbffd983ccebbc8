"""How sharp, bright and varied a picture is, from its grey values."""

from typing import NamedTuple

import numpy as np
from PIL import Image

SIDE = 256  # a larger picture is shrunk to this first, so that its size hardly matters
_LEVELS = np.arange(256)


class Measures(NamedTuple):
    sharpness: float  # 0 if it is flat, and 100 for pure noise
    brightness: float  # the mean, from 0 to 255
    entropy: float  # of the histogram, from 0 to 8 bits


def measure(grey: Image.Image) -> Measures:
    """`grey` has mode L, and no side over `SIDE`."""
    shares = np.array(grey.histogram()) / (grey.width * grey.height)
    used = shares[shares > 0]
    entropy = abs(float(used @ np.log2(used)))
    pixels = np.asarray(grey).astype(np.float32)
    return Measures(min(_sharpness(pixels), _sharpness(pixels.T)), float(shares @ _LEVELS), entropy)


def _sharpness(pixels: np.ndarray) -> float:
    """Down the columns: the energy of second differences, over that of first differences.

    Unlike the variance of the Laplacian, that ratio does not fall with contrast, so a dark or
    misty photo is not taken for a blurred one. Camera shake lowers it in one direction only.
    """
    if len(pixels) < 3:
        return 0.0
    slopes = pixels[1:] - pixels[:-1]
    # The ratio is 3 for noise. The 1 is rounding, which is all that a flat picture has.
    return 100 / 3 * _mean_square(slopes[1:] - slopes[:-1]) / (_mean_square(slopes) + 1)


def _mean_square(values: np.ndarray) -> float:
    """Not by `dot`, which would start BLAS's threads in each of the resizing processes."""
    return float(np.einsum("ij,ij->", values, values)) / values.size
