"""What Pillow misreads or refuses: deep, signed and floating-point samples, and planar TIFFs."""

import io
import logging
import math
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from caption_assets.errors import UnreadableImage

Tag = ExifTags.Base

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _PALETTE, _YCBCR, _ICC_LAB = 0, 1, 3, 6, 9
_MODES = {  # by a TIFF's photometric interpretation
    _WHITE_IS_ZERO: "L",
    _BLACK_IS_ZERO: "L",
    2: "RGB",
    _PALETTE: "P",
    5: "CMYK",
    _YCBCR: "YCbCr",
    8: "LAB",
    _ICC_LAB: "LAB",
}
_ASSOCIATED_ALPHA, _ALPHA = 1, 2
_UNCOMPRESSED, _JPEG, _WEBP = 1, 7, 50001
_BYTES_PER_PIXEL = 16  # four floats; a TIFF with more counts as that many more pixels

for _library in ("tifffile", "imagecodecs"):  # a row's reason says enough
    logging.getLogger(_library).setLevel(logging.CRITICAL)


def pillow_reads(tiff: TiffImagePlugin.TiffImageFile) -> bool:
    """Whether it gives this TIFF's pixels rightly."""
    tags = tiff.tag_v2
    if max(tags.get(Tag.BitsPerSample, [1])) > 8 or max(tags.get(Tag.SampleFormat, [1])) > 1:
        return False
    planar = tags.get(Tag.PlanarConfiguration) == 2
    if tiff.mode == "La" or (planar and tags.get(Tag.ExtraSamples)):
        return False
    if (compression := tags.get(Tag.Compression, _UNCOMPRESSED)) != _UNCOMPRESSED:
        return compression != _WEBP  # libtiff decodes the others
    return not (planar or tags.get(Tag.PhotometricInterpretation) == _YCBCR)


def read_tiff(data: bytes, admit: Callable[[tuple[int, int]], None]) -> Image.Image:
    """Its first page in 8 bits, with its profile and orientation. `admit` may refuse a size."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if not file.pages:
            raise UnreadableImage("damaged image (the TIFF is truncated, or has no page)")
        page = file.pages.first
        admit((page.imagewidth, page.imagelength))
        photometric = page.tags.valueof(Tag.PhotometricInterpretation, _BLACK_IS_ZERO)
        if photometric not in _MODES or page.dtype is None or page.dtype.kind == "c":
            raise UnreadableImage(
                f"a TIFF of photometric interpretation {photometric:d} and sample format "
                f"{page.sampleformat:d} is not read; convert it to RGB"
            )
        held = max(page.nbytes, math.prod(page.chunks) * page.dtype.itemsize) // _BYTES_PER_PIXEL
        if held > max(page.imagewidth * page.imagelength, 1 << 22):
            admit((math.isqrt(held), math.isqrt(held)))
        ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        if len(ends) < math.prod(page.chunked) or max(ends) > len(data):
            raise UnreadableImage("damaged image (the TIFF is truncated)")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, rows, columns, samples)
        samples = np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], -1)

        mode, bits = _MODES[photometric], np.max(page.bitspersample).item()
        if mode == "YCbCr" and page.compression == _JPEG and len(planes) == 1:
            mode = "RGB"  # the JPEG decoder has converted it
        elif mode == "P":
            mode, bits, samples = "RGB", 16, _looked_up(samples, np.asarray(page.colormap), bits)
        elif photometric == _ICC_LAB:  # its a and b are unsigned
            samples[..., 1:3] ^= 1 << (bits - 1)
        colours = Image.getmodebands(mode)
        extra = page.extrasamples[0] if page.extrasamples else None
        picture = from_samples(
            samples[..., : colours + (extra in (_ASSOCIATED_ALPHA, _ALPHA))],
            mode,
            bits,
            exact=mode == "RGB" and (photometric == _PALETTE or page.iccprofile is not None),
            inverted=photometric == _WHITE_IS_ZERO,
            premultiplied=extra == _ASSOCIATED_ALPHA,
            nodata=page.nodata if "GDAL_NODATA" in page.tags else None,
        )
        picture.info["icc_profile"] = page.iccprofile
        picture.getexif()[Tag.Orientation] = page.tags.valueof(Tag.Orientation, 1)
    return picture


def _looked_up(samples: np.ndarray, palette: np.ndarray, bits: int) -> np.ndarray:
    """A palette's 16-bit colours, then any other samples at that depth."""
    others = samples[..., 1:].astype(np.uint16) * (0xFFFF // (2**bits - 1))
    return np.dstack([palette.T[samples[..., 0].astype(np.uint16)], others])


def eight_bits(picture: Image.Image, data: bytes, *, exact: bool) -> Image.Image:
    """The picture that Pillow has loaded from `data`, or if it is deep, one made from it."""
    grey = picture.mode.startswith(("I", "F"))
    # Pillow keeps the high byte of a PNG's colour samples, which is all but black for 12-bit data.
    deep_png = picture.format == "PNG" and data[24] == 16  # the depth in its header
    if deep_png and (picture.has_transparency_data or (not grey and np.array(picture).max() < 64)):
        import imagecodecs

        samples = imagecodecs.png_decode(data)
        return from_samples(samples, "RGB" if samples.shape[2] > 2 else "L", 16, exact=exact)
    if grey:
        return from_samples(np.asarray(picture)[..., None], "L", 16, exact=exact)
    return picture


def from_samples(
    samples: np.ndarray,
    mode: str,
    bits: int,
    *,
    exact: bool,
    inverted: bool = False,
    premultiplied: bool = False,
    nodata: float | None = None,
) -> Image.Image:
    """From (rows, columns, channels): those of `mode`, then perhaps alpha.

    Sensors rarely fill their samples, so grey and RGB are scaled by the range that they use. With
    `exact`, a colour space says what the numbers mean, and they are scaled by their type's range.
    """
    count = Image.getmodebands(mode)
    colours, alpha = samples[..., :count], samples[..., count:]
    top = 1 if samples.dtype.kind == "f" else 2 ** (bits - (samples.dtype.kind == "i")) - 1
    if mode == "LAB":
        if samples.dtype.kind != "u" or bits not in (8, 16):
            raise UnreadableImage("its Lab samples are not of 8 or 16 bits; convert it to RGB")
        colours = (colours >> (bits - 8)) * (top // 255)  # a and b wrap, so must not be rounded
    if premultiplied:
        colours = colours * (top / np.where(alpha > 0, alpha, top).astype(np.float32))

    low, high = 0.0, float(top)
    if mode in ("L", "RGB") and not exact and (bits > 8 or samples.dtype.kind == "i"):
        shown = np.isfinite(colours) & (colours != nodata if nodata is not None else True)
        if alpha.size:
            shown &= alpha > 0
        low, high = _used_range(colours[shown], top, grey=mode == "L")
    if inverted:
        low, high = high, low
    bands = [_scaled(colours[..., n], low, high) for n in range(count)]
    # As bytes, because Pillow knows how a TIFF signs Lab's a and b.
    picture = Image.frombytes(mode, samples.shape[1::-1], np.dstack(bands).tobytes())
    if alpha.size:
        picture = picture.convert("RGB")
        opaque = top if alpha.max() > high or mode != "RGB" else high  # it may share their range
        picture.putalpha(Image.fromarray(_scaled(alpha[..., 0], 0, opaque)))
    return picture


def _used_range(values: np.ndarray, top: int, *, grey: bool) -> tuple[float, float]:
    """The values that become black and white."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if grey or (low < 0 and values.dtype.kind == "i"):
        return (low, high) if low < high else (0, top)
    if top == 1 and (high <= 1 or np.mean(values > 1.1) < 0.01):  # resampling overshoots a little
        return 0, 1
    if top == 1 and (values != values.round()).any():
        raise UnreadableImage(
            "its colours are floating-point numbers beyond 0 to 1, which do not say what white "
            "is; convert it to 8 or 16 bits"
        )
    white = 4 ** math.ceil(max(8, int(high).bit_length()) / 2) - 1  # of 8, 10, 12, … bits
    return 0, white if top == 1 else min(white, top)


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    with np.errstate(all="ignore"):  # a value for "no data" can be the type's largest
        levels = (values.astype(np.float32) - black) * (255 / (white - black))
    return np.nan_to_num(levels, copy=False).round().clip(0, 255).astype(np.uint8)
