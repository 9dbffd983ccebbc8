"""The real GPU path, against the CPU."""

import dataclasses
import json

import pytest
import torch

from caption_assets.backends.base import Placement, ToScore
from caption_assets.backends.scorer import SiglipScorer
from caption_assets.bench.random_model import save_random_model
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.model import Picture
from caption_assets_tests.backends.test_questions import native_of, questions_about, supports
from caption_assets_tests.backends.test_steering import FACTS
from caption_assets_tests.support import checkpoints
from caption_assets_tests.support.captioning import (
    by_id,
    limit,
    load,
    logits_of,
    mixed_requests,
    prompt_of,
)

FAMILIES = ["smolvlm_2b", "qwen", "qwen3_vl", "joycaption", "moondream"]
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
@pytest.mark.parametrize(
    "settings",
    [
        {"schema": FACTS, "max_new_tokens": 140},
        {"start_with": "A photo of ", "banned_words": ["w300", "w301"], "repetition_penalty": 1.3},
        {"temperature": 0.7, "top_p": 0.9},
    ],
    ids=["schema", "words", "sampled"],
)
def test_steered_replies_are_the_cpus(small, settings):
    gpu, cpu = (load(small("qwen"), device, **settings) for device in ("cuda", "cpu"))
    assert by_id(gpu, REQUESTS[:12]) == by_id(cpu, REQUESTS[:12])


@cuda
def test_shared_pictures_and_preemption_change_no_token(small):
    requests = [dataclasses.replace(r, image=REQUESTS[r.id // 4].image) for r in REQUESTS]
    native = limit(load(small("smolvlm_2b"), "cuda", max_new_tokens=70), cache_blocks=24)
    native.engine.scheduler._likely_reply = lambda: 1  # so that a small cache preempts
    assert by_id(native, requests) == by_id(load(small("smolvlm_2b"), max_new_tokens=70), requests)
    assert native.engine.scheduler.preemptions and native.stats.pictures < len(requests)


@cuda
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.05)])
def test_supports_are_the_cpus(small, family, dtype, tolerance):
    requests = questions_about(REQUESTS[:3])
    found = supports(native_of(small(family), device="cuda", dtype=dtype), requests)
    assert found == pytest.approx(supports(native_of(small(family)), requests), abs=tolerance)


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


@cuda
def test_a_whole_run_captions_answers_verifies_and_scores(cli, photos, small, tmp_path):
    scorer = checkpoints.save_siglip(tmp_path / "siglip", small("smolvlm"))
    (tmp_path / "facts.json").write_text(json.dumps(FACTS))
    save_random_model(tmp_path / "model", checkpoints.SMOLVLM_2B, ["Yes", "No"] * 50)
    model = f'model = "{tmp_path / "model"}"\ncheck = false'
    cli.project.mkdir()
    (cli.project / "captions.toml").write_text(f"""
        shard_size = 4
        [[sources]]
        name = "photos"
        path = "{photos}"
        [[captioners]]
        name = "facts"
        {model}
        schema = "{tmp_path / "facts.json"}"
        max_new_tokens = 140
        [[captioners]]
        name = "long"
        {model}
        prompt = "Describe this {{captions.facts.style}}."
        start_with = "There is a dog on the bench."
        max_new_tokens = 32
        verify = "flag"
        [checks]
        stop_on_garbage = false
        [score]
        model = "{scorer}"
    """)
    assert "long: loaded (engine native, device cuda" in cli("run").err
    assert cli.sql("""
        select (select count(style) from answers_facts) as answers,
            (select count(score) from captions where captioner = 'long') as scores,
            (select count(support) from claims where claim = 'dog') as supports
    """) == [{"answers": 12, "scores": 12, "supports": 12}]
