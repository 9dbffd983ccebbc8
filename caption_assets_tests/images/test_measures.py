"""Sharpness, brightness, entropy and the perceptual hash."""

import numpy as np
import pytest
from PIL import Image, ImageFilter
from skimage import data
from skimage.measure import shannon_entropy

from caption_assets import images
from caption_assets.images.measures import measure
from caption_assets_tests.support.data import resized
from caption_assets_tests.support.pictures import encode


@pytest.fixture(scope="module", params=["chelsea", "coffee", "camera"])
def photo(request):
    return Image.fromarray(getattr(data, request.param)())


def test_blur_and_shake_fall_under_20_and_darkness_does_not(photo):
    assert measure(photo)["sharpness"] > 30
    assert measure(photo.point(lambda value: value // 4))["sharpness"] > 30
    assert measure(photo.filter(ImageFilter.GaussianBlur(4)))["sharpness"] < 12
    for shake in ((12, 0), (0, 12)):
        assert measure(photo.filter(ImageFilter.BoxBlur(shake)))["sharpness"] < 20


@pytest.mark.parametrize(("blur", "tolerance"), [(0, 0.25), (1.8, 0.1)])
def test_they_hardly_depend_on_the_stored_size_or_on_its_jpeg(photo, blur, tolerance):
    photo = photo.filter(ImageFilter.GaussianBlur(blur))
    large = encode(photo.resize((3 * photo.width, 3 * photo.height), Image.Resampling.LANCZOS))
    first, *others = (resized(large, size) for size in (256, 384, 512, 1024))
    for found in [*(each.measures for each in others), measure(images.decode(first.jpeg))]:
        for name in ("sharpness", "brightness", "entropy"):
            assert found[name] == pytest.approx(first.measures[name], rel=tolerance)


@pytest.mark.parametrize("scale", [0.83, 0.5, 0.31])
def test_a_rescaled_and_recompressed_copy_has_a_near_hash(photo, scale):
    copy = photo.resize((round(photo.width * scale), round(photo.height * scale)))
    a, b = (resized(file).measures["phash"] for file in (encode(photo), encode(copy, quality=40)))
    assert ((a ^ b) % 2**64).bit_count() <= 4


def test_noise_has_the_values_that_theory_and_skimage_give():
    pixels = np.random.default_rng(0).integers(0, 200, (200, 256), dtype=np.uint8)
    found = measure(Image.fromarray(pixels))
    assert found["sharpness"] == pytest.approx(100, abs=2)
    assert found["brightness"] == pytest.approx(pixels.mean())
    assert found["entropy"] == pytest.approx(shannon_entropy(pixels))


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (900, 1), (640, 480)])
def test_a_blank_picture_of_any_shape_has_zeros_and_no_hash(size):
    found = measure(Image.new("RGB", size, "white"))
    assert found == {"phash": None, "sharpness": 0, "brightness": 255, "entropy": 0}
