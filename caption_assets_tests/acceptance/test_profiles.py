"""Where the time and memory go, for docs/performance.md."""

import cProfile
import pstats
import re
from collections import Counter

import pytest
import torch

from caption_assets.backends.base import Request
from caption_assets_tests.support.captioning import load, prompt_of
from caption_assets_tests.support.data import real_model, resized, shared

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("two_cores")]


def share(seconds, pattern):
    """Of the time, in the functions whose names match."""
    spent = sum(spent for name, spent in seconds.items() if re.search(pattern, name))
    assert spent, f"no {pattern} among {sorted(seconds, key=seconds.get, reverse=True)[:10]}"
    return f"{spent / sum(seconds.values()):.0%}"


@torch.inference_mode()
def test_profile_of_the_vision_tower(figures):
    native, photo = load(real_model()), min(shared("imagenet").glob("*/*"))
    tiles = list(
        prompt_of(native, Request(0, resized(photo.read_bytes()).jpeg, "Hi")).picture.tiles
    )
    native.model.encode(tiles)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(5):
            native.model.encode(tiles)
    seconds = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    figures.at_least("256M: the vision tower's time in products", share(seconds, "mm|linear"))
    figures.show("256M: the vision tower's time in attention", share(seconds, "attention"))


def test_profile_of_resizing(figures):
    photos = [file.read_bytes() for file in shared("imagenet").glob("*/*")]
    resized(photos[0], 256, True)
    with cProfile.Profile() as profile:
        for data in photos * 4:
            resized(data, 256, True)
    seconds = Counter()
    for (_, _, name), (_, _, own, *_) in pstats.Stats(profile).stats.items():
        seconds[name] += own
    each = 1000 * seconds.total() / len(photos) / 4
    figures.show("One core resizes an image, under the profiler", f"{each:.1f} ms")
    figures.show("Of that, decoding", share(seconds, "decode"))
    shares = (share(seconds, pattern) for pattern in ("encode", "resize", "cms|Cms"))
    figures.show("Encoding / resampling / colour profiles", " / ".join(shares))
    assert "decode" in max(seconds, key=seconds.get)
