"""Any picture's bytes to an upright sRGB JPEG of the configured size."""

import functools
import io
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from caption_assets.errors import UnreadableImage, describe
from caption_assets.images import colour, damage, deep
from caption_assets.images.measures import measure
from caption_assets.images.resample import Box, resample

pillow_heif.register_heif_opener()
# `max_pixels` below replaces Pillow's own limit, and damaged metadata is not worth a warning.
Image.MAX_IMAGE_PIXELS = None
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write megabytes of XMP
warnings.filterwarnings("ignore", module=r"PIL\.")

# Pillow opens more formats, but some of those run other programs (EPS) or are not pictures.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
_JPEG, _TIFF = ("JPEG", "MPO"), (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|BM|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|.{4}jP  |\xff\x4f\xff\x51"
    rb"|.{4}ftyp(avi[fs]|hei[cx]|m[is]f1)|P[1-6]\s",
    re.DOTALL,
)
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class TooManyPixels(UnreadableImage):
    pass


@dataclass(frozen=True)
class Resized:
    jpeg: bytes
    width: int  # of the original, upright
    height: int
    measures: dict[str, float | None]  # as `measure` gives them


def resize(
    data: bytes,
    *,
    size: int,
    crop: bool,
    quality: int,
    max_pixels: int,
    min_side: int = 0,
    max_aspect: float = 0,
) -> Resized:
    """Raises `UnreadableImage` if the bytes hold no whole picture, or a filter excludes it.

    With `crop`, the centre square at `size`. Without, the whole picture with its longest side at
    most `size`, never enlarged.
    """
    if not data:
        raise UnreadableImage("the file is empty")
    admit = functools.partial(
        _admit, max_pixels=max_pixels, min_side=min_side, max_aspect=max_aspect
    )
    try:
        original, data = _open(data, admit)
        with original:
            picture, (width, height) = _shrink(original, data, size, crop)
            turn = _TO_UPRIGHT.get(_orientation(original))
        if turn is not None:
            picture = picture.transpose(turn)
            if turn not in (_TO_UPRIGHT[2], _TO_UPRIGHT[3], _TO_UPRIGHT[4]):
                width, height = height, width
        picture.info.clear()
        out = io.BytesIO()
        picture.save(out, "JPEG", quality=quality)
    except (UnreadableImage, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a format that can be read") from None
    except Exception as error:  # decoders raise many types on damaged bytes
        raise UnreadableImage(f"damaged image ({describe(error)})") from None
    return Resized(out.getvalue(), width, height, measure(picture))


def decode(jpeg: bytes) -> Image.Image:
    """A stored image as RGB pixels."""
    with Image.open(io.BytesIO(jpeg), formats=_FORMATS) as picture:
        return picture.convert("RGB")


def thumbnail(jpeg: bytes, side: int, quality: int) -> bytes:
    """A stored image as a JPEG whose longer side is at most `side`."""
    with Image.open(io.BytesIO(jpeg), formats=_FORMATS) as picture:
        picture.thumbnail((side, side))
        picture.convert("RGB").save(out := io.BytesIO(), "JPEG", quality=quality)
    return out.getvalue()


def is_flat(data: bytes) -> bool | None:
    """Whether a few colours cover nearly all of it, as in a mask. None if that cannot be told."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > 40_000_000:
                return None
            small = picture.resize((64, 64), Image.Resampling.NEAREST)
    except Exception:  # decoders raise many types on damaged bytes
        return None
    _, counts = np.unique(np.asarray(small).reshape(64 * 64, -1), axis=0, return_counts=True)
    return bool(np.sort(counts)[-8:].sum() >= 0.85 * counts.sum())


def plain_extension(data: bytes) -> str | None:
    """For a JPEG, PNG or WebP that Pillow alone opens as it was captioned; else None."""
    if data.startswith(_TIFF):
        return None
    picture, mended = _open(data, lambda size: None)
    with picture:
        plain = (
            mended is data
            and picture.mode in ("RGB", "L")
            and not picture.has_transparency_data
            and _orientation(picture) not in _TO_UPRIGHT
            and colour.code_points(picture, data) is None
            and deep.eight_bits(picture, data, exact=False) is picture
        )
    extensions = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}
    return extensions.get(picture.format or "") if plain else None


def looks_like_image(data: bytes) -> bool:
    return bool(_MAGIC.match(data))


def _open(data: bytes, admit: Callable[[tuple[int, int]], None]) -> tuple[Image.Image, bytes]:
    """The picture and its bytes, mended if need be. No pixel is decoded before `admit` agrees."""
    if data.startswith(b"\x89PNG"):
        data = damage.without_damaged_chunks(data)
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if not data.startswith(_TIFF):
            raise
        return deep.read_tiff(data, admit), data
    admit(picture.size)
    if isinstance(picture, TiffImagePlugin.TiffImageFile) and not deep.pillow_reads(picture):
        return deep.read_tiff(data, admit), data
    if picture.format in _JPEG and (ended := damage.with_end_marker(data)) is not data:
        return Image.open(io.BytesIO(ended), formats=_FORMATS), ended
    return picture, data


def _admit(size: tuple[int, int], max_pixels: int, min_side: int, max_aspect: float) -> None:
    short, long = sorted(size)
    if short * long > max_pixels:
        raise TooManyPixels(
            f"{size[0]}x{size[1]} pixels is over the limit; "
            f"raise resize.max_pixels ({max_pixels}) to include it"
        )
    if short < min_side:
        raise UnreadableImage(f"its shorter side of {short} px is under min_side ({min_side})")
    if max_aspect and long > max_aspect * short:
        raise UnreadableImage(
            f"its aspect ratio of {long / short:.2f} is over max_aspect ({max_aspect:g})"
        )


def _shrink(
    original: Image.Image, data: bytes, size: int, crop: bool
) -> tuple[Image.Image, tuple[int, int]]:
    """The picture in sRGB at its final size, and the size that it had."""
    if original.format not in _JPEG:
        original.load()  # a TIFF turns itself upright here, which can swap its sides
    width, height = original.size
    scale = size / min(width, height) if crop else min(1.0, size / max(width, height))
    # A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size for much less work.
    draft = original.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
    right, bottom = draft[1][2:] if draft else (width, height)
    if crop:
        side = min(right, bottom)
        box = ((right - side) / 2, (bottom - side) / 2, (right + side) / 2, (bottom + side) / 2)
        target = (size, size)
    else:
        box = (0, 0, right, bottom)
        target = (max(1, round(width * scale)), max(1, round(height * scale)))
    if original.format in _JPEG:
        damage.require_no_grey_fill(data, original)
    return _to_srgb(original, data, target, box), (width, height)


def _to_srgb(original: Image.Image, data: bytes, size: tuple[int, int], box: Box) -> Image.Image:
    """The `box` of it at `size`. Colours are converted last if they can be, as that is cheaper."""
    code, profile = colour.code_points(original, data), original.info.get("icc_profile")
    picture = deep.eight_bits(original, data, exact=bool(code))
    if code is None:
        return colour.from_profile(resample(_flatten(picture), size, box), profile)
    if picture.has_transparency_data:  # the white behind it is sRGB's
        return resample(_flatten(colour.from_code_points(picture, code)), size, box)
    return colour.from_code_points(resample(_flatten(picture), size, box), code)


def _flatten(picture: Image.Image) -> Image.Image:
    """As L, RGB or CMYK, with transparency on white."""
    if picture.has_transparency_data:
        canvas = Image.new("RGBA", picture.size, "white")
        canvas.alpha_composite(picture.convert("RGBA"))
        return canvas.convert("RGB")
    if picture.mode in ("L", "RGB", "CMYK"):
        return picture
    return picture.convert("L" if picture.mode == "1" else "RGB")


def _orientation(picture: Image.Image) -> int:
    try:
        return int(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata must not cost a good picture
        return 1
