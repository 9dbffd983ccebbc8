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


def tiff(samples, photometric="rgb", planar=False, **options):
    """From (rows, columns) or (rows, columns, channels)."""
    import tifffile

    if samples.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
        samples = np.moveaxis(samples, -1, 0) if planar else samples
    out = io.BytesIO()
    tifffile.imwrite(out, samples, photometric=photometric, **options)
    return out.getvalue()


def png_chunk(kind, content):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def png(samples, *chunks):
    """From (rows, columns, channels) of 8 or 16 bits, with these chunks before the pixels."""
    height, width, channels = samples.shape
    layout = [8 * samples.itemsize, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0]
    rows = b"".join(b"\0" + row.astype(f">u{samples.itemsize}").tobytes() for row in samples)
    head = png_chunk(b"IHDR", width.to_bytes(4) + height.to_bytes(4) + bytes(layout))
    tail = png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    return b"".join([b"\x89PNG\r\n\x1a\n", head, *chunks, tail])
