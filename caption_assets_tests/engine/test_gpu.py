"""The real GPU path, against the CPU."""

import dataclasses

import pytest
import torch

from caption_assets.backends.base import Placement, ToScore
from caption_assets.backends.scorer import SiglipScorer
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.model import Picture
from caption_assets_tests.support import checkpoints
from caption_assets_tests.support.captioning import (
    by_id,
    load,
    logits_of,
    mixed_requests,
    prompt_of,
)

FAMILIES = ["smolvlm_2b", "qwen", "moondream"]
REQUESTS = mixed_requests(40, sides=(30, 500))
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)]
)
def test_float32_gives_the_cpus_tokens(small, family, device):
    native = load(small(family), device, batch_size=12)
    if device == "cuda":
        assert (native.provenance["decode"], native.provenance["copies"]) == ("graphs", "pinned")
    assert by_id(native, REQUESTS) == by_id(load(small(family)), REQUESTS)


@cuda
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("on_device", [False, True])
def test_every_fast_path_passes_its_check_and_keeps_the_logits(small, family, on_device):
    native = load(small(family), "cuda", dtype="auto", decode_on_device=on_device)  # no warning
    assert (native.provenance["packed_attention"] == "sdpa") == (native.kernels.dtype.itemsize == 4)
    # The device's JPEG decoder smooths colour differently, so the CPU gets the device's pixels.
    prompts = [prompt_of(native, request) for request in REQUESTS[:8]]
    cpu, moved = load(small(family)), []
    for prompt, request in zip(prompts, REQUESTS, strict=False):
        tiles = prompt.picture.tiles.cpu()
        assert (tiles.float() - prompt_of(cpu, request).picture.tiles).abs().mean() < 4
        moved.append(dataclasses.replace(prompt, picture=Picture(tiles, prompt.picture.grid)))
    expected = logits_of(cpu, moved)
    assert (logits_of(native, prompts) - expected).norm() / expected.norm() < 0.05
    assert not any(result.error for result in by_id(native, REQUESTS).values())


@cuda
def test_a_real_shortage_shrinks_the_batch(small):
    expected = by_id(load(small("qwen")), REQUESTS)
    native = load(small("qwen"), "cuda", warn=(warnings := []).append)
    native.engine.budget = dataclasses.replace(native.engine.budget, cache_blocks=1 << 25)
    assert by_id(native, REQUESTS) == expected
    assert "Out of memory" in warnings[0]


@cuda
def test_the_scorer_agrees_with_the_cpu(small_smolvlm, tmp_path):
    folder = checkpoints.save_siglip(tmp_path, small_smolvlm)
    requests = [ToScore(r.id, r.image, None, [r.prompt, "A dog. " * 40]) for r in REQUESTS]

    def scores(device):
        scorer = SiglipScorer(
            folder, CaptionerSettings(name="s", model="s"), Placement(device, warn=pytest.fail)
        )
        return torch.tensor([result.scores for result in scorer.score(requests)])

    expected = scores("cpu")
    assert expected.std() > 0.02
    torch.testing.assert_close(scores("cuda"), expected, atol=0.02, rtol=0)
