"""HDR and wide gamuts. The signals are worked out here from the standards' encoding formulas."""

import numpy as np
import pytest
from PIL import Image, ImageCms

from caption_assets import images
from caption_assets.errors import UnreadableImage
from caption_assets_tests.support.data import resized
from caption_assets_tests.support.pictures import encode, picture, png, png_chunk

# From linear sRGB; the first is in ITU-R BT.2087.
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
LIGHT = np.array([[0.18, 0.18, 0.18], [0.6, 0.1, 0.05], [0.1, 0.5, 0.2], [0.08, 0.15, 0.7]])


def srgb(light):
    return 1.055 * light ** (1 / 2.4) - 0.055


def pq(light):
    power = (light * 203 / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(light):
    display = light * 203 / 1000
    scene = display * (display @ [0.2627, 0.678, 0.0593])[:, None] ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def patches(signals, top=255):
    samples = (signals * top).round().astype(np.min_scalar_type(top))
    return samples[None].repeat(32, 0).repeat(32, 1)


def tagged(format, signals, primaries, transfer, **options):
    if format.startswith("PNG"):
        chunk = png_chunk(b"cICP", bytes([primaries, transfer, 0, 1]))
        return png(patches(signals, 65535 if format == "PNG16" else 255), chunk)
    source = Image.fromarray(patches(signals))
    if format == "HEIF":
        options |= {"color_primaries": primaries, "transfer_characteristics": transfer}
        return encode(source, format, quality=95, **options)
    srgb_tag, tag = b"nclx\0\x01\0\x0d", b"nclx" + bytes([0, primaries, 0, transfer])
    return encode(source, format, quality=100, speed=10, **options).replace(srgb_tag, tag)


def seen(data):
    return np.asarray(images.decode(resized(data).jpeg))[16, 16::32].astype(int)


@pytest.mark.parametrize("format", ["AVIF", "HEIF", "PNG", "PNG16"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "signals"),
    [
        (9, 16, pq(LIGHT @ TO_2020.T)),
        (12, 16, pq(LIGHT @ TO_P3.T)),
        (9, 18, hlg(LIGHT @ TO_2020.T)),
        (9, 13, srgb(LIGHT @ TO_2020.T)),
        (12, 13, srgb(LIGHT @ TO_P3.T)),
        (1, 8, LIGHT),
    ],
    ids=["pq", "pq-p3", "hlg", "bt2020", "p3", "linear"],
)
def test_tagged_colours_come_out_as_srgb(format, primaries, transfer, signals):
    data = tagged(format, signals, primaries, transfer)
    rounding = {"PNG": 7, "PNG16": 7}.get(format, 12)  # the others round to 8-bit YUV as well
    assert seen(data) == pytest.approx(255 * srgb(LIGHT), abs=rounding)
    assert images.plain_extension(data) is None


def test_hdr_white_is_near_white_and_highlights_keep_their_order_and_hue():
    light = np.array([[1, 1, 1], [2, 2, 2], [20, 20, 20], [8, 2, 0.5]])
    white, brighter, brightest, orange = seen(tagged("PNG16", pq(light), 1, 16))
    assert 235 < white.min() < brighter.min() < brightest.min()
    assert orange == pytest.approx(255 * srgb(light[3] / 8), abs=5)


def test_half_transparent_hdr_lies_on_srgbs_white():
    data = tagged("PNG", np.array([[0, 0, 0, 0.5], [0, 0, 0, 0]]), 9, 16)
    assert seen(data) == pytest.approx(np.array([[127] * 3, [255] * 3]), abs=2)


def test_deep_hdr_grey_is_not_stretched():
    light = np.array([[0.1], [0.4]])
    assert seen(tagged("PNG16", pq(light), 9, 16))[:, :1] == pytest.approx(255 * srgb(light), abs=3)


def test_a_pngs_narrow_range_is_widened():
    samples = patches(np.array([[16] * 3, [235] * 3]) / 255)
    data = png(samples, png_chunk(b"cICP", bytes([1, 13, 0, 0])))
    assert seen(data).tolist() == [[0] * 3, [255] * 3]


def test_a_profile_outranks_a_heifs_code_points():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = tagged("HEIF", srgb(LIGHT), 9, 16, icc_profile=profile)
    assert seen(data) == pytest.approx(255 * srgb(LIGHT), abs=5)


@pytest.mark.parametrize("code", [(1, 13), (1, 1), (2, 2)])
def test_a_tag_for_srgb_or_for_nothing_changes_no_byte(code):
    samples = np.asarray(picture())
    data = png(samples, png_chunk(b"cICP", bytes([*code, 0, 1])))
    assert (resized(data), images.plain_extension(data)) == (resized(png(samples)), "png")


def test_a_colour_space_that_is_not_converted_is_rejected():
    with pytest.raises(UnreadableImage, match="XYZ"):
        resized(tagged("PNG", LIGHT, 10, 17))
