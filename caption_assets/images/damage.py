"""Tells a JPEG or PNG that has lost pixels from one that is damaged only around them."""

import io
import random
import re
import zlib
from collections.abc import Iterator

from PIL import Image

from caption_assets.errors import UnreadableImage

_END_OF_IMAGE = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")  # not a restart marker, which is within a scan
_START_OF_SCAN, _PROGRESSIVE_FRAMES = 0xDA, (0xC2, 0xCA)
_FRAMES = (0xC0, 0xC1, 0xC3, 0xC9, *_PROGRESSIVE_FRAMES)
# Longer than any block, and again after each restart marker, to which a decoder may skip.
_NOISE = b"".join(
    bytes(random.Random(n).choices(range(255), k=512)) + bytes([0xFF, 0xD0 + n % 8])
    for n in range(9)
)
_PNG_PIXELS = (b"IHDR", b"PLTE", b"IDAT")
_TRUNCATED = "damaged image (the JPEG is truncated)"


def with_end_marker(jpeg: bytes) -> bytes:
    """The same object if it has one. Raises `UnreadableImage` if more than that is missing."""
    # Something may follow the marker, such as a motion photo's video.
    if jpeg.endswith(_END_OF_IMAGE) or any(
        kind == _END_OF_IMAGE[1] for kind, *_ in _segments(jpeg)
    ):
        return jpeg
    # Zeros decode as pixels, and a stopped download may be padded with them. So they count only if
    # there are few, or if the picture ends exactly where they do.
    scans = _up_to_last_scan(jpeg)
    unpadded = scans[: len(scans.rstrip(b"\0")) + 2]
    if _has_every_block(unpadded):
        return unpadded + _END_OF_IMAGE
    if unpadded != scans and _has_every_block(scans) and not _has_every_block(scans[:-2]):
        return scans + _END_OF_IMAGE
    raise UnreadableImage(_TRUNCATED)


def require_no_grey_fill(jpeg: bytes, decoded: Image.Image) -> None:
    """Where a marker follows a cut, libjpeg paints the rest mid-grey, and Pillow does not say."""
    corner = decoded.getpixel((decoded.width - 1, decoded.height - 1))
    grey = set(corner if isinstance(corner, tuple) else [corner]) <= {127, 128}  # CMYK is inverted
    if grey and not _has_every_block(_up_to_last_scan(jpeg), reduce=8):
        raise UnreadableImage(_TRUNCATED)


def _segments(jpeg: bytes) -> Iterator[tuple[int, bytes, int]]:
    """The marker, content and end of each. A scan ends after its coded pixels."""
    found = _MARKER.search(jpeg, 2)
    while found:
        kind, start = found[0][1], found.end()
        end = start + int.from_bytes(jpeg[start : start + 2])
        found = _MARKER.search(jpeg, end) if found[0] != _END_OF_IMAGE else None
        yield kind, jpeg[start + 2 : end], found.start() if found else len(jpeg)


def _up_to_last_scan(jpeg: bytes) -> bytes:
    """Through the scan that brings the last bit of the last of each component's 64 coefficients."""
    missing, progressive = set(), False
    for kind, content, end in _segments(jpeg):
        if kind in _FRAMES:
            missing = {(component, n) for component in content[6::3] for n in range(64)}
            progressive = kind in _PROGRESSIVE_FRAMES
        elif kind == _START_OF_SCAN and content and len(content) == 4 + 2 * content[0]:
            first, last, bits = content[-3:] if progressive else (0, 63, 0)
            if bits & 0x0F == 0:
                missing -= {(c, n) for c in content[1:-3:2] for n in range(first, last + 1)}
            if not missing:
                return jpeg[:end].rstrip(b"\xff")  # half of a marker
    raise UnreadableImage(_TRUNCATED)


def _has_every_block(unended: bytes, reduce: int = 1) -> bool:
    """If the last scan is whole, what follows it cannot change a pixel."""

    def pixels(ending: bytes) -> bytes:
        with Image.open(io.BytesIO(unended + ending), formats=["JPEG"]) as picture:
            picture.draft(None, (picture.width // reduce or 1, picture.height // reduce or 1))
            return picture.tobytes()

    return pixels(_END_OF_IMAGE) == pixels(_NOISE + _END_OF_IMAGE)


def png_chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's type, and all of its bytes: length, type, content and checksum."""
    start, kind = 8, b""
    while kind != b"IEND" and (kind := png[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(png[start : start + 4])
        yield kind, memoryview(png)[start:end]
        start = end


def without_damaged_chunks(png: bytes) -> bytes:
    """The same object, unless an optional chunk is cut or fails its checksum: Pillow minds that."""
    chunks = list(png_chunks(png))
    kept = [
        chunk
        for kind, chunk in chunks
        if (kind in _PNG_PIXELS and len(chunk) > 8)
        or zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
    ]
    return png if len(kept) == len(chunks) else b"".join([png[:8], *kept])
