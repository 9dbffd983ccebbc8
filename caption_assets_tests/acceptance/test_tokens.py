"""With real weights in float32, the native engine gives transformers' tokens."""

import random

import pytest

from caption_assets.backends.base import Request
from caption_assets.sources.labels import read_labels
from caption_assets_tests.support.captioning import by_id, limit, load
from caption_assets_tests.support.data import IMAGENET_PROMPT, real_model, resized, shared

pytestmark = pytest.mark.acceptance
PHOTOS = 16


def real_requests(count):
    """Cropped and whole photos, with prompts from 4 to about 90 tokens."""
    names = read_labels(str(shared("imagenet_classes.txt")))
    files = random.Random(0).sample(sorted(shared("imagenet").glob("*/*")), count)
    prompts = [IMAGENET_PROMPT, "Describe this image.", "What is the {label} doing?"]
    prompts.append(f"{IMAGENET_PROMPT} {IMAGENET_PROMPT} Mention its colour.")
    return [
        Request(
            index,
            resized(file.read_bytes(), *((256, True) if index % 3 else (512, False))).jpeg,
            prompts[index % 4].replace("{label}", names[file.parent.name]),
        )
        for index, file in enumerate(files)
    ]


def test_fp32_tokens_equal_transformers_whatever_the_batch_or_order():
    requests = real_requests(PHOTOS)
    expected = by_id(load(real_model(), engine="transformers", max_new_tokens=40), requests)
    assert len({result.prompt_tokens for result in expected.values()}) > PHOTOS / 4
    for batch_size, order in ((PHOTOS, requests), (5, random.Random(1).sample(requests, PHOTOS))):
        assert (
            by_id(load(real_model(), batch_size=batch_size, max_new_tokens=40), order) == expected
        )
    alone = by_id(load(real_model(), batch_size=1, max_new_tokens=40), requests[:4])
    assert alone == {id: expected[id] for id in alone}


def test_fp32_tokens_equal_transformers_with_shared_prefixes_and_preemption():
    prompts = ["Describe this image in detail.", "What is in the background?", "Write a story."]
    requests = [
        Request(3 * photo.id + n, photo.image, prompt)
        for photo in real_requests(3)
        for n, prompt in enumerate(prompts)
    ]
    expected = by_id(load(real_model(), engine="transformers", max_new_tokens=64), requests)
    shared = load(real_model(), max_new_tokens=64)
    assert by_id(shared, requests) == expected
    assert shared.stats.pictures == 3
    assert shared.stats.prefill_tokens < sum(r.prompt_tokens for r in expected.values()) / 2

    tight = limit(load(real_model(), max_new_tokens=64), cache_blocks=12)
    tight.engine.scheduler._likely_reply = lambda: 1  # so it admits more than can end
    assert by_id(tight, requests) == expected
    assert tight.engine.scheduler.preemptions > 0


def test_fp32_tokens_equal_transformers_with_tiling():
    requests = real_requests(1)
    expected = by_id(load(real_model(), engine="transformers", tiling=True), requests)
    assert all(result.prompt_tokens > 800 for result in expected.values())
    assert by_id(load(real_model(), tiling=True), requests) == expected
