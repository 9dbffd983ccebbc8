import json
import shutil

import pytest
import torch

from caption_assets.errors import UsageError
from caption_assets_tests.support.captioning import load, mixed_requests, prompt_of


@pytest.mark.parametrize("tiling", [False, True])
def test_tokens_and_pixels_are_the_processors(small_smolvlm, tiling):
    native = load(small_smolvlm, tiling=tiling)
    reference = load(small_smolvlm, tiling=tiling, engine="transformers")
    for request in mixed_requests(40, sides=(2, 300)):
        prompt = prompt_of(native, request)
        inputs = reference.inputs([request])
        assert prompt.token_ids == inputs["input_ids"][0].tolist()
        torch.testing.assert_close(prompt.picture.tiles / 127.5 - 1, inputs["pixel_values"][0])


def test_a_missing_file_is_named(small_smolvlm, tmp_path):
    folder = shutil.copytree(small_smolvlm, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UsageError, match=r"tokenizer\.json"):
        load(str(folder))


def test_an_unsupported_variant_points_to_the_fallback(small_smolvlm, tmp_path):
    file = shutil.copytree(small_smolvlm, tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    config["text_config"]["rope_scaling"] = {"rope_type": "yarn"}
    file.write_text(json.dumps(config))
    with pytest.raises(UsageError, match=r"yarn.*--engine transformers"):
        load(str(file.parent), engine="native")


def test_a_template_may_use_what_transformers_gives_it(small_smolvlm, tmp_path):
    file = shutil.copytree(small_smolvlm, tmp_path / "model") / "chat_template.json"
    [request], template = mixed_requests(1), json.loads(file.read_text())["chat_template"]
    more = "{% for m in messages %}{%- generation %}{{ eos_token }}{% endgeneration %}{% break %}"
    file.write_text(json.dumps({"chat_template": more + "{% endfor %}" + template}))
    ids = prompt_of(load(str(file.parent)), request).token_ids
    expected = load(str(file.parent), engine="transformers").inputs([request])["input_ids"]
    assert ids == expected[0].tolist() != prompt_of(load(small_smolvlm), request).token_ids
    file.write_text(json.dumps({"chat_template": "{{ raise_exception('no images') }}"}))
    with pytest.raises(UsageError, match="a chat template that fails"):
        load(str(file.parent))
