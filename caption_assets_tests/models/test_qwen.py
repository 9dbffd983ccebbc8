import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from caption_assets.models.qwen2_5_vl.model import fit
from caption_assets_tests.support import checkpoints
from caption_assets_tests.support.captioning import by_id, load, mixed_requests, prompt_of
from caption_assets_tests.support.pictures import encode, picture

SIDES = st.integers(1, 9000)


@given(height=SIDES, width=SIDES, most=st.integers(3136, 2_000_000))
def test_any_picture_fits_the_budget_as_the_processor_would_have_it(height, width, most):
    rows, columns = fit(height, width, 28, 3136, most)
    assert 1 <= rows * columns <= most // 784
    if max(height, width) <= 200 * min(height, width):
        theirs = smart_resize(height, width, 28, 3136, most)
        assert theirs == (rows * 28, columns * 28) or theirs[0] * theirs[1] > most


def test_tokens_and_positions_are_transformers(small):
    native, reference = load(small("qwen")), load(small("qwen"), engine="transformers")
    for request in mixed_requests(12, sides=(5, 400)):
        prompt, inputs = prompt_of(native, request), reference.inputs([request])
        positions, _ = reference.wrapper.model.model.get_rope_index(**inputs)
        assert prompt.token_ids == inputs["input_ids"][0].tolist()
        assert prompt.positions.T.tolist() == positions[:, 0].tolist()


def test_a_very_thin_picture_gets_a_caption(small):
    thin = dataclasses.replace(mixed_requests(1)[0], image=encode(picture(size=(512, 1))))
    assert by_id(load(small("qwen")), [thin])[0].output_tokens


def test_windows_cost_no_call_each(small, monkeypatch):
    native, calls = load(small("qwen")), []
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda q, *rest, **options: calls.append(len(q)) or sdpa(q, *rest, **options),
    )
    native.model.encode([torch.zeros(3, 9 * 28, 21 * 28, dtype=torch.uint8)] * 5)
    assert calls == [50, 35, 5, 5, 50, 35, 5]  # by window size; the middle block sees all


def test_the_checkpoints_penalty_applies_unless_it_is_set(small, tmp_path):
    folder = shutil.copytree(small("qwen"), tmp_path / "model")
    checkpoints.edit_json(
        folder / "generation_config.json", lambda c: c.update(repetition_penalty=2)
    )
    requests = mixed_requests(8)
    strong = by_id(load(str(folder), batch_size=3), requests)
    assert strong == by_id(load(str(folder), engine="transformers"), requests)
    assert strong == by_id(load(small("qwen"), repetition_penalty=2), requests)
    assert strong != by_id(load(str(folder), repetition_penalty=1), requests)


@pytest.mark.parametrize("original_names", [True, False])
def test_an_untied_checkpoint_that_transformers_saved_again(tmp_path, original_names):
    geometry = {
        **checkpoints.QWEN,
        "text": {**checkpoints.QWEN["text"], "tie_word_embeddings": False},
    }
    first, again = checkpoints.save(tmp_path / "first", geometry), tmp_path / "again"
    model = transformers.AutoModelForImageTextToText.from_pretrained(first)
    model.save_pretrained(again, save_original_format=original_names)
    transformers.AutoProcessor.from_pretrained(first).save_pretrained(again)
    assert "text_config" not in Path(first, "config.json").read_text()
    assert "text_config" in (again / "config.json").read_text()
    requests = mixed_requests(4)
    assert by_id(load(str(again)), requests) == by_id(load(first, engine="transformers"), requests)
