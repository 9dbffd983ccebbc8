"""To sRGB, from an ICC profile or from the code points of ITU-T H.273 (`nclx`, `cICP`)."""

import functools
import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import Image, ImageCms

from caption_assets.errors import UnreadableImage
from caption_assets.images.damage import png_chunks

_PQ, _HLG = 16, 18
_WHITE_NITS = 203  # the white of paper in an HDR picture, by ITU-R BT.2408
_KNEE = 0.75  # of that white; brighter light is compressed into what is left
_BAND_PIXELS = 1 << 20

# The x and y of red, green and blue. Each space's own white becomes sRGB's.
_SRGB = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_SMPTE_C = ((0.63, 0.34), (0.31, 0.595), (0.155, 0.07))
_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_PRIMARIES = {
    4: ((0.67, 0.33), (0.21, 0.71), (0.14, 0.08)),  # NTSC
    5: ((0.64, 0.33), (0.29, 0.60), (0.15, 0.06)),  # PAL
    6: _SMPTE_C,
    7: _SMPTE_C,
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049)),  # film
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    11: _P3,
    12: _P3,
    22: ((0.63, 0.34), (0.295, 0.605), (0.155, 0.077)),  # EBU 3213
}
_XYZ, _LOGARITHMIC = 10, (9, 10)


def _from_srgb(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _from_pq(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    share = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
    return share ** (1 / 0.1593017578125) * 10_000 / _WHITE_NITS


def _from_hlg(signal: np.ndarray) -> np.ndarray:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)


# From a signal to linear light. Video's other curves are shown as sRGB's, as browsers do.
_TRANSFERS: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    _PQ: _from_pq,
    17: lambda signal: signal**2.6 * 52.37 / 48,
    _HLG: _from_hlg,
}


class CodePoints(NamedTuple):
    primaries: int
    transfer: int
    full_range: bool = True


def code_points(picture: Image.Image, data: bytes) -> CodePoints | None:
    """None for sRGB, and where an ICC profile decides. Only PNG ranks them above a profile."""
    code = None
    if picture.format == "PNG":
        for kind, chunk in png_chunks(data):
            if kind == b"cICP" and len(chunk) == 16:
                code = CodePoints(chunk[8], chunk[9], full_range=bool(chunk[11]))
    elif picture.format in ("AVIF", "HEIF") and not picture.info.get("icc_profile"):
        info = picture.info if picture.format == "HEIF" else _avif_info(data)
        if nclx := info.get("nclx_profile"):  # its range is the decoder's business
            code = CodePoints(nclx["color_primaries"], nclx["transfer_characteristics"])
    if code is None:
        return None
    if code.primaries == _XYZ or code.transfer in _LOGARITHMIC:
        raise UnreadableImage("its colours are XYZ or logarithmic; convert it to sRGB")
    srgb = code.primaries not in _PRIMARIES and code.transfer not in _TRANSFERS and code.full_range
    return None if srgb else code


def _avif_info(data: bytes) -> dict:
    """Pillow keeps an AVIF's code points to itself. libheif reads them, and decodes nothing."""
    try:
        return pillow_heif.open_heif(data).info
    except (ValueError, EOFError, SyntaxError, RuntimeError):  # such as a bare sequence
        return {}


def from_code_points(picture: Image.Image, code: CodePoints) -> Image.Image:
    """As RGB, or RGBA if it has transparency."""
    pixels = np.array(picture.convert("RGBA" if picture.has_transparency_data else "RGB"))
    signal = np.arange(256) / 255 if code.full_range else ((np.arange(256) - 16) / 219).clip(0, 1)
    linear = _TRANSFERS.get(code.transfer, _from_srgb)(signal).astype(np.float32)
    to_xyz = _to_xyz(_PRIMARIES.get(code.primaries, _SRGB))
    matrix = np.linalg.solve(_to_xyz(_SRGB), to_xyz).astype(np.float32)
    for band in np.array_split(pixels, 1 + picture.width * picture.height // _BAND_PIXELS):
        light = linear[band[..., :3]]  # (rows, columns, 3); 1 is white
        if code.transfer == _HLG:  # from the scene's light to that of a display of 1,000 nits
            light *= (light @ to_xyz[1])[..., None] ** 0.2 * 1000 / _WHITE_NITS
        light = np.maximum(light @ matrix.T, 0)
        light = _roll_off(light) if code.transfer in (_PQ, _HLG) else np.minimum(light, 1)
        encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        band[..., :3] = (255 * encoded).round()
    return Image.fromarray(pixels)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    columns = np.array([(x, y, 1 - x - y) for x, y in primaries]).T
    return columns * np.linalg.solve(columns, np.array([0.3127, 0.329, 0.3583]) / 0.329)  # D65


def _roll_off(light: np.ndarray) -> np.ndarray:
    """Fits highlights under 1. A pixel's channels are scaled together, which keeps its hue."""
    peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
    over, room = peak - _KNEE, 1 - _KNEE
    return light * (_KNEE + room * over / (over + room)) / peak


def from_profile(picture: Image.Image, profile: object) -> Image.Image:
    """As RGB."""
    transform = _srgb_transform(profile, picture.mode) if isinstance(profile, bytes) else None
    if transform:
        return transform.apply(picture)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@functools.lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB itself, damaged or made for another mode."""
    try:
        opened = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if opened.profile.profile_description == "sRGB IEC61966-2.1":
            return None
        return ImageCms.buildTransform(
            opened,
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # its one-pixel cache is not safe across threads
        )
    except (OSError, ImageCms.PyCMSError):
        return None
