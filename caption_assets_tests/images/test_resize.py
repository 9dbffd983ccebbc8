import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from caption_assets import images
from caption_assets.errors import UnreadableImage
from caption_assets_tests.support.data import resized, shared
from caption_assets_tests.support.pictures import distance, encode, picture


def pixels(data, **options):
    return images.decode(resized(data, **options).jpeg)


@given(st.integers(1, 700), st.integers(1, 700), st.integers(16, 300), st.booleans())
def test_size_follows_the_rule(width, height, size, crop):
    result = resized(encode(picture(size=(width, height))), size, crop)
    out = images.decode(result.jpeg).size
    assert (result.width, result.height) == (width, height)
    if crop:
        assert out == (size, size)
    else:
        scale = min(1, size / max(width, height))
        assert max(out) == min(size, max(width, height))
        assert out == pytest.approx((width * scale, height * scale), abs=1)


@pytest.mark.parametrize("size", [(1203, 801), (801, 1203), (90, 60)])
def test_a_draft_decoded_crop_is_the_centre_square(size):
    source = picture(1, size)
    expected = ImageOps.fit(source, (64, 64))
    assert distance(pixels(encode(source, quality=95), size=64, crop=True), expected) < 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    source = picture(2, (120, 80))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encode(source, "PNG", exif=exif))))
    result = resized(encode(source, format, exif=exif, quality=95, compression="jpeg"))
    assert (result.width, result.height) == expected.size
    assert distance(images.decode(result.jpeg), expected) < 6
    assert not Image.open(io.BytesIO(result.jpeg)).getexif()


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "BMP", "JPEG2000", "PPM"])
def test_formats_are_read_by_their_bytes(format):
    source = picture(3, (128, 96))
    assert distance(pixels(encode(source, format)), source) < 6


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert np.asarray(pixels(encode(Image.new(mode, (20, 20)), "PNG", **options))).min() > 250


def test_a_colour_profile_is_applied():
    # Exchanging the tags of two primaries gives a profile in which "red" is green.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    red = Image.new("RGB", (20, 20), (255, 0, 0))
    assert pixels(encode(red, icc_profile=swapped)).getpixel((9, 9)) == pytest.approx(
        (0, 255, 0), abs=12
    )


def test_damaged_metadata_costs_no_picture():
    source = picture(4)
    data = encode(source, quality=95, icc_profile=b"not a profile", exif=b"Exif\0\0II*\0\xff\xff")
    assert distance(pixels(data), source) < 8


def test_the_first_frame_is_taken():
    first, second = Image.new("RGB", (20, 20), "red"), Image.new("RGB", (20, 20), "blue")
    for format in ("GIF", "TIFF", "WEBP"):
        data = encode(first, format, save_all=True, append_images=[second])
        assert distance(pixels(data), first) < 4


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode(picture(size=(400, 400)))[:2500], "truncated"),
    ],
    ids=["empty", "html", "postscript", "half"],
)
def test_bad_bytes_are_rejected_with_a_reason(data, reason):
    with pytest.raises(UnreadableImage, match=reason):
        resized(data)


def test_too_many_pixels_names_the_limit():
    with pytest.raises(UnreadableImage, match=r"48x32 .*resize\.max_pixels"):
        resized(encode(picture()), max_pixels=1000)


@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "BMP"]), st.randoms())
def test_mangled_bytes_give_a_picture_or_a_reason(format, rng):
    data = bytearray(encode(picture(), format))
    for _ in range(3):
        data[rng.randrange(len(data))] = rng.randrange(256)
    try:
        assert pixels(bytes(data), max_pixels=10**6).mode == "RGB"
    except UnreadableImage as error:
        assert str(error)


def test_the_real_awkward_files():
    files = {path.name: path.read_bytes() for path in shared("formats").iterdir()}
    results = {name: pixels(data) for name, data in files.items()}
    for number in (3, 6, 8):
        assert distance(results[f"Landscape_{number}.jpg"], results["Landscape_1.jpg"]) < 3
    deep = np.asarray(results["16bit.cropped.tif"])
    assert deep.std() > 15
    assert 30 < deep.mean() < 225
    assert min(results["pil123rgba.png"].getpixel((0, 0))) > 245
    assert min(results["pil123p.png"].getpixel((0, 0))) > 245


def test_a_pngs_huge_or_damaged_notes_cost_no_picture():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "x" * 3_000_000, zip=True)
    notes.add_text("comment", "whole")
    data = encode(picture(), "PNG", pnginfo=notes).replace(b"whole", b"wrong")
    assert resized(data) == resized(encode(picture(), "PNG"))
