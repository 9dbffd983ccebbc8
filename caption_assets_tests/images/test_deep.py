"""Deep, signed, floating-point and planar samples."""

import itertools
import random

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from caption_assets import images
from caption_assets.errors import UnreadableImage
from caption_assets_tests.support.data import resized
from caption_assets_tests.support.pictures import distance, encode, picture, png, png_chunk, tiff

SOURCE = ImageOps.autocontrast(picture(5, (120, 72)))
RGB = np.asarray(SOURCE) / 255
GREY = np.asarray(ImageOps.autocontrast(SOURCE.convert("L")))[..., None] / 255
ALPHA = np.broadcast_to(np.linspace(0, 1, 120)[:, None], GREY.shape)
TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]
LAYOUTS = [
    {"planar": planar, "byteorder": order, **storage}
    for planar, order, storage in itertools.product(
        (False, True), "<>", ({"rowsperstrip": 16}, {"compression": "lzw"}, {"tile": (32, 32)})
    )
]


def typed(shares, dtype):
    if np.dtype(dtype).kind == "f":
        return shares.astype(dtype)
    return (shares * np.iinfo(dtype).max).round().astype(dtype)


def error(data, shares):
    return distance(images.decode(resized(data).jpeg), 255 * shares)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("photometric", "extra", "stored", "seen"),
    [
        ("rgb", [], [RGB], RGB),
        ("rgb", ["unspecified"], [RGB, ALPHA], RGB),
        ("rgb", ["unassalpha"], [RGB, ALPHA], RGB * ALPHA + 1 - ALPHA),
        ("rgb", ["assocalpha"], [RGB * ALPHA, ALPHA], RGB * ALPHA + 1 - ALPHA),
        ("separated", [], [1 - RGB, 0 * GREY], RGB),
        ("minisblack", [], [GREY], GREY),
        ("miniswhite", [], [1 - GREY], GREY),
        ("minisblack", ["unassalpha"], [GREY, ALPHA], GREY * ALPHA + 1 - ALPHA),
        ("minisblack", ["assocalpha"], [GREY * ALPHA, ALPHA], GREY * ALPHA + 1 - ALPHA),
        ("minisblack", ["unspecified"] * 6, [GREY, RGB, RGB], GREY),
    ],
)
def test_a_tiff_looks_the_same_however_it_is_stored(photometric, extra, stored, seen, dtype):
    samples = typed(np.dstack(stored), dtype).squeeze()
    errors = [error(tiff(samples, photometric, extrasamples=extra, **way), seen) for way in LAYOUTS]
    assert max(errors) < 3


@pytest.mark.parametrize("compression", ["zlib", "packbits", "lzma", "zstd", "jpeg2000"])
def test_planar_tiffs_of_other_compressions(compression):
    assert error(tiff(typed(RGB, "u2"), planar=True, compression=compression), RGB) < 3


@pytest.mark.parametrize("planar", [False, True])
def test_lab_and_ycbcr_tiffs(planar):
    lab = np.frombuffer(SOURCE.convert("LAB").tobytes(), np.uint8).reshape(RGB.shape)
    deep = lab.astype(np.uint16) << 8
    ycbcr = np.asarray(SOURCE.convert("YCbCr"))
    for data in (
        tiff(lab, "cielab", planar),
        tiff(deep, "cielab", planar),
        tiff(deep ^ np.uint16([0, 0x8000, 0x8000]), "icclab", planar),
        tiff(ycbcr, "ycbcr", planar, subsampling=(1, 1)),
        tiff(ycbcr, "ycbcr", planar, subsampling=(1, 1), compression="lzw"),
    ):
        assert error(data, RGB) < 3


def test_a_tiff_of_webp_strips():
    assert error(tiff(typed(RGB, "u1"), compression="webp"), RGB) < 3


def test_deep_grey_that_does_not_say_has_black_for_zero():
    data = tiff(typed(GREY, "f4").squeeze(), "minisblack", byteorder="<")
    untagged = data.replace(b"\x06\x01\x03\0", b"\x07\x01\x03\0", 1)  # tag 262 becomes 263
    assert untagged != data and error(untagged, GREY) < 3


def test_a_deep_palette_is_looked_up():
    palette = np.zeros((3, 65536), np.uint16)
    palette[:, 1000] = (0x3000, 0x2000, 0x1000)
    data = tiff(np.full((16, 16), 1000, np.uint16), "palette", colormap=palette)
    assert error(data, np.array([0x30, 0x20, 0x10]) / 255) < 2


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("pack", [tiff, png])
def test_colour_that_fills_few_of_its_16_bits_is_not_black(pack, bits):
    samples = (RGB * (2**bits - 1)).astype(np.uint16)
    assert error(pack(samples), RGB) < 3
    assert images.plain_extension(pack(samples)) == ("png" if (pack, bits) == (png, 16) else None)


def test_a_dark_picture_with_a_profile_stays_dark():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert error(tiff(typed(RGB / 5, "u2"), iccprofile=profile), RGB / 5) < 3


def test_a_deep_pngs_transparency_becomes_white():
    assert error(png(typed(np.dstack([GREY / 16, ALPHA]), "u2")), GREY * ALPHA + 1 - ALPHA) < 3
    for shares in (GREY, RGB):
        samples = typed(shares, "u2")
        samples[:32] = 0x1234
        data = png(samples, png_chunk(b"tRNS", b"\x12\x34" * samples.shape[2]))
        assert np.asarray(images.decode(resized(data).jpeg))[:16].min() > 250


def test_no_data_does_not_set_the_range():
    heights, seen = (GREY * 900).astype(np.float32).squeeze(), GREY.copy()
    heights[0, 0], seen[0, 0] = -99999, 0
    assert error(tiff(heights, "minisblack", extratags=[(42113, "s", 0, "-99999")]), seen) < 3


def test_a_planar_tiff_is_turned_upright():
    result = resized(tiff(typed(RGB, "u2"), planar=True, extratags=[(274, "H", 1, 6)]))
    assert (result.width, result.height) == (72, 120)
    assert distance(images.decode(result.jpeg), 255 * np.rot90(RGB, -1)) < 3


def test_floats_from_0_to_255_are_read():
    assert error(tiff(np.asarray(SOURCE, np.float32)), RGB) < 3


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (tiff(np.float32(RGB * 7.3)), "do not say what white is"),
        (tiff(np.complex64(GREY.squeeze()), "minisblack"), "sample format 6"),
        (tiff(typed(GREY.squeeze(), "u2"), "cfa"), "photometric interpretation 32803"),
        (tiff(typed(RGB, "u2"), planar=True)[:-100], "truncated"),
        (tiff(typed(RGB, "f4"), compression="lzw")[:-100], "truncated"),
        (encode(Image.new("F", (40, 40)), "TIFF", compression="tiff_lzw")[:30], "truncated"),
        (png(typed(RGB / 16, "u2"))[:-100], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_rightly_is_rejected(data, reason):
    with pytest.raises(UnreadableImage, match=reason):
        resized(data)


def test_limits_hold_for_a_tiff_that_pillow_cannot_open():
    with pytest.raises(images.TooManyPixels, match="120x72"):
        resized(tiff(np.float32(RGB)), max_pixels=1000)


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
def test_a_mangled_tiff_header_gives_a_picture_or_a_reason(caplog):
    rng = random.Random(0)
    for layout in LAYOUTS * 15:
        data = bytearray(tiff(np.float32(RGB[:20, :20]), **layout))
        for _ in range(2):
            data[rng.randrange(4, 230)] = rng.randrange(256)
        try:
            assert images.decode(resized(bytes(data), max_pixels=10**6).jpeg).mode == "RGB"
        except UnreadableImage as reason:
            assert str(reason)
    assert not [record for record in caplog.records if record.name == "tifffile"]
