"""Small generated pictures."""

import io
import zlib

import numpy as np
from PIL import Image


def picture(seed=0, size=(48, 32)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def encode(image, format="JPEG", **options):
    out = io.BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def write_photos(folder, *keys):
    """Each key gets a picture of its own."""
    for key in keys:
        path = folder / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(zlib.crc32(key.encode(errors="surrogateescape")))))
    return folder


def distance(a, b):
    """The mean difference of two pictures' values, from 0 to 255."""
    return np.abs(np.asarray(a, dtype=float) - np.asarray(b, dtype=float)).mean()
