import json
import shutil

import pytest
import torch

from caption_assets import images
from caption_assets.engine.attention import PrefillAttention
from caption_assets.engine.kv_cache import KVCache
from caption_assets.errors import UsageError
from caption_assets_tests.support import checkpoints
from caption_assets_tests.support.captioning import by_id, load, mixed_requests


@pytest.fixture(scope="module")
def geometry_2b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("2b")
    return checkpoints.save_smolvlm(folder, **checkpoints.SMOLVLM_2B_GEOMETRY)


@torch.inference_mode()
def first_logits(captioner, requests):
    model, hardware = captioner.model, captioner.hardware
    prompts = [model.prepare(images.decode(r.image), r.prompt) for r in requests]
    lengths = [len(prompt.token_ids) for prompt in prompts]
    cache = KVCache(hardware, model.cache_shape, len(prompts), max(lengths))
    features = model.encode_tiles(torch.cat([prompt.pixels for prompt in prompts]))
    return model.prefill(prompts, features, PrefillAttention(cache, 0, lengths)).float()


@pytest.mark.parametrize("tiling", [False, True])
def test_tokens_and_pixels_are_the_processors(small_smolvlm, tiling):
    native = load(small_smolvlm, tiling=tiling)
    reference = load(small_smolvlm, tiling=tiling, engine="transformers")
    for request in mixed_requests(40, sides=(2, 300)):
        prompt = native.model.prepare(images.decode(request.image), request.prompt)
        inputs = reference.inputs([request])
        assert prompt.token_ids == inputs["input_ids"][0].tolist()
        torch.testing.assert_close(prompt.pixels / 127.5 - 1, inputs["pixel_values"][0])


@pytest.mark.parametrize("tiling", [False, True])
def test_the_2b_geometry_gives_transformers_tokens(geometry_2b, tiling):
    requests = mixed_requests(3, sides=(100, 600))
    expected = by_id(load(geometry_2b, engine="transformers", tiling=tiling), requests)
    assert by_id(load(geometry_2b, tiling=tiling), requests) == expected


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_the_2b_geometry_gives_transformers_logits(geometry_2b, dtype, tolerance):
    requests = mixed_requests(3)
    reference = load(geometry_2b, engine="transformers")
    with torch.inference_mode():
        expected = torch.cat(
            [reference.model(**reference.inputs([r])).logits[:, -1] for r in requests]
        )
    error = first_logits(load(geometry_2b, dtype=dtype), requests) - expected
    assert error.norm() / expected.norm() < tolerance


def test_a_missing_file_is_named(small_smolvlm, tmp_path):
    folder = shutil.copytree(small_smolvlm, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UsageError, match=r"tokenizer\.json"):
        load(str(folder))


def test_an_unsupported_variant_points_to_the_fallback(small_smolvlm, tmp_path):
    file = shutil.copytree(small_smolvlm, tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    config["text_config"]["rope_parameters"]["rope_type"] = "yarn"
    file.write_text(json.dumps(config))
    with pytest.raises(UsageError, match=r"yarn.*--engine transformers"):
        load(str(file.parent))
