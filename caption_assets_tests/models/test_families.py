"""Every family against stock transformers classes, in batches of mixed sizes."""

import dataclasses
import random

import pytest
import torch

from caption_assets_tests.support.captioning import (
    by_id,
    first_logits,
    load,
    mixed_requests,
    plain_generate,
)

CASES = {
    "smolvlm-2b": ("smolvlm_2b", {}, 4),
    "smolvlm-2b-tiled": ("smolvlm_2b", {"tiling": True}, 2),
    "qwen": ("qwen", {}, 10),
    "qwen-budget": ("qwen", {"pixel_budget": 20_000}, 10),
    "moondream-prompt": ("moondream", {"mode": "prompt"}, 8),
    "moondream-caption": ("moondream", {"mode": "normal", "max_crops": 4}, 4),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, small):
    name, options, count = CASES[request.param]
    requests = mixed_requests(count, sides=(30, 640))
    return small(name), options, requests, load(small(name), engine="transformers", **options)


def test_tokens_are_transformers(case):
    folder, options, requests, reference = case
    expected = by_id(reference, requests)
    assert len({result.token_ids for result in expected.values()}) > 1
    assert by_id(load(folder, **options), requests) == expected
    few = load(folder, batch_size=3, **options)
    few.engine.budget = dataclasses.replace(few.engine.budget, vision_patches=3000)
    assert by_id(few, random.Random(0).sample(requests, len(requests))) == expected


def test_logits_are_transformers(case):
    folder, options, requests, reference = case
    expected = torch.stack([plain_generate(reference, request)[1] for request in requests[:4]])
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 0.06)):
        error = first_logits(load(folder, dtype=dtype, **options), requests[:4]) - expected
        assert error.norm() / expected.norm() < tolerance


@pytest.mark.parametrize("name", ["smolvlm", "qwen"])
def test_the_reference_is_plain_generate_with_the_checkpoints_defaults(small, name):
    reference, requests = load(small(name), engine="transformers"), mixed_requests(8)
    tokens = [result.token_ids for _, result in sorted(by_id(reference, requests).items())]
    assert tokens == [plain_generate(reference, request)[0] for request in requests]


@pytest.mark.parametrize("name", ["bench_qwen3_vl", "bench_joycaption"])
def test_both_engines_read_the_benchmarks_random_weights_alike(small, name):
    requests = mixed_requests(3)
    expected = by_id(load(small(name), engine="transformers"), requests)
    assert by_id(load(small(name), engine="native"), requests) == expected
