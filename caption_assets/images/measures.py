"""A picture's perceptual hash, and how sharp, bright and varied it is. All go by its grey."""

import numpy as np
from PIL import Image

from caption_assets.images.resample import resample

_SIDE = 256  # a larger picture is shrunk to this first, so that its size hardly matters
_LINES = 40  # sharpness takes at least so many rows and columns, as all would cost too much
_LEVELS = np.arange(256)
_COSINES = np.cos(np.outer(np.arange(8), np.arange(32) + 0.5) * np.pi / 32).astype(np.float32)


def measure(picture: Image.Image) -> dict[str, float | None]:
    """The columns of `schemas.MEASURES`."""
    grey = picture.convert("L")
    if abs((scale := _SIDE / max(grey.size)) - 0.5) < 0.02:  # as at the default size
        grey = grey.reduce(2)  # which is several times as fast
    elif scale < 1:
        size = (max(1, round(grey.width * scale)), max(1, round(grey.height * scale)))
        grey = resample(grey, size)
    pixels, step = np.asarray(grey), max(1, min(grey.size) // _LINES)
    columns, rows = pixels[:, ::step], pixels[::step]
    shares = np.array(grey.histogram(), np.float64) / pixels.size
    used = shares[shares > 0]
    return {
        "phash": _perceptual_hash(grey),
        "sharpness": min(_sharpness(columns), _sharpness(rows.T)),
        "brightness": float(shares @ _LEVELS),
        "entropy": abs(float(used @ np.log2(used))),  # bits
    }


def _perceptual_hash(grey: Image.Image) -> int | None:
    """The signs of its 64 lowest frequencies. None for a flat picture, where they are noise."""
    # A box filter's edges snap to whole pixels, which flips several bits between two sizes.
    small = resample(grey, (32, 32), filter=Image.Resampling.BILINEAR)
    low = (_COSINES @ np.asarray(small, np.float32) @ _COSINES.T).ravel()
    if np.count_nonzero(np.abs(low) > 64) < 16:
        return None
    return int.from_bytes(np.packbits(low > 0).tobytes(), signed=True)


def _sharpness(pixels: np.ndarray) -> float:
    """Down the columns: the energy of second differences, over that of first differences.

    Unlike the variance of the Laplacian, that ratio does not fall with contrast, so a dark or
    misty photo is not taken for a blurred one. Camera shake lowers it in one direction only.
    """
    if len(pixels) < 3:
        return 0.0
    pixels = pixels.astype(np.float32)
    slopes = pixels[1:] - pixels[:-1]
    # The ratio is 3 for noise. The 1 is rounding, which is all that a flat picture has.
    return 100 / 3 * _mean_square(slopes[1:] - slopes[:-1]) / (_mean_square(slopes) + 1)


def _mean_square(values: np.ndarray) -> float:
    """Not by `dot`, which would start BLAS's threads in each of the resizing processes."""
    return float(np.einsum("ij,ij->", values, values)) / values.size
