"""Makes a picture a new one to every cache: a server's, the engine's and the store's."""

import io
import random

from PIL import Image

from caption_assets import images


def marked(jpeg: bytes, mark: int | str, quality: int = 95) -> bytes:
    """With 8 x 8 pixels of noise in a corner, which `mark` seeds."""
    picture, encoded = images.decode(jpeg), io.BytesIO()
    picture.paste(Image.frombytes("L", (8, 8), random.Random(mark).randbytes(64)))
    picture.save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()
