"""A picture is kept if every pixel is in its file, and only then."""

import random
import re

import numpy as np
import pytest
from PIL import Image

from caption_assets import images
from caption_assets.errors import UnreadableImage
from caption_assets_tests.support.data import resized
from caption_assets_tests.support.pictures import encode, picture, png_chunk

END = b"\xff\xd9"
GRAIN = Image.frombytes("RGB", (150, 100), random.Random(0).randbytes(45_000))
PHOTO = Image.blend(picture(6, GRAIN.size), GRAIN, 0.15)
FLAT_BELOW = PHOTO.crop((0, 0, 150, 600))
JPEGS = {
    "baseline": encode(PHOTO),
    "progressive": encode(PHOTO, progressive=True),
    "restarts": encode(PHOTO, restart_marker_rows=1),
    "progressive restarts": encode(PHOTO, progressive=True, restart_marker_blocks=7),
    "grey": encode(PHOTO.convert("L")),
    "cmyk": encode(PHOTO.convert("CMYK")),
    "thumbnail": encode(PHOTO, comment=encode(picture())),
}


def cuts(jpeg):
    """Seeded ones, and those on both sides of each marker."""
    start = jpeg.index(b"\xff\xda", jpeg.rfind(END, 0, -2) + 1)
    markers = [m.start() for m in re.finditer(rb"\xff[\xc4\xd0-\xda]", jpeg) if m.start() > start]
    places = random.Random(1).sample(range(start, len(jpeg) - 100), 10)
    return [jpeg[:n] for n in places + [m + d for m in markers[:-1][-12:] for d in (0, 2)]]


@pytest.mark.parametrize("name", JPEGS)
@pytest.mark.parametrize("ending", [b"", b"\xff", b"\n", bytes(500), END + b"\xff\xd8 a video"])
def test_a_jpeg_needs_no_end_marker(name, ending):
    for size in (32, 256):
        assert resized(JPEGS[name][:-2] + ending, size) == resized(JPEGS[name], size)


def test_zeros_that_are_pixels_are_not_taken_for_padding():
    jpeg = encode(FLAT_BELOW, optimize=True)
    assert bytes(20) in jpeg[-30:]
    assert resized(jpeg[:-2]) == resized(jpeg)
    zeros = jpeg[:-3] + b"\0"  # its last bits are spare
    assert resized(zeros) == resized(zeros + END)


def test_a_jpeg_with_no_end_marker_is_not_exported_as_it_is():
    assert images.plain_extension(JPEGS["baseline"][:-2]) is None
    assert images.plain_extension(JPEGS["baseline"] + b"junk") == "jpg"


@pytest.mark.parametrize("name", JPEGS)
@pytest.mark.parametrize("padding", [0, 30_000])
def test_a_cut_jpeg_is_rejected_even_if_padded_with_zeros(name, padding):
    for cut in cuts(JPEGS[name]):
        with pytest.raises(UnreadableImage):
            resized(cut + bytes(padding), 32)


@pytest.mark.parametrize("name", [name for name in JPEGS if "progressive" not in name])
@pytest.mark.parametrize("ending", [END, END + b"junk", b"\xff\xfe\0\x04hi" + END])
def test_a_cut_jpeg_that_was_closed_is_not_stored_half_grey(name, ending):
    for cut in cuts(JPEGS[name]):
        with pytest.raises(UnreadableImage):
            resized(cut + ending, 32)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_picture_that_is_grey_below_is_kept(options):
    boxed = Image.new("RGB", (150, 200), (128, 128, 128))
    boxed.paste(PHOTO)
    assert np.asarray(images.decode(resized(encode(boxed, **options)).jpeg))[-1].min() == 128


def test_a_png_or_gif_needs_nothing_after_its_pixels():
    whole, gif = encode(PHOTO, "PNG"), encode(PHOTO, "GIF")
    pixels, note = whole[:-12], png_chunk(b"tEXt", b"comment\0" + b"x" * 50)
    end, begun = whole[-12:], png_chunk(b"IDAT", b"?")[:8]
    for ending in (b"", note[:30], note[:-1] + b"?" + end, begun, b"JUNK" * 9, end + b"junk" * 9):
        assert resized(pixels + ending) == resized(whole)
    assert resized(gif[:-1]) == resized(gif + b"junk") == resized(gif)


@pytest.mark.parametrize("format", ["PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "JPEG2000"])
def test_other_formats_are_rejected_when_cut(format):
    data = encode(PHOTO, format)
    for share in (0.3, 0.6, 0.95):
        with pytest.raises(UnreadableImage):
            resized(data[: int(len(data) * share)])
