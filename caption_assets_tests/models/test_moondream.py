"""Prompts and crops. The expected values are those that the maker's own code gives."""

import dataclasses
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from caption_assets.config.schema import DEFAULT_PROMPT
from caption_assets.errors import UsageError
from caption_assets.models import pixels
from caption_assets.models.locate import ModelName
from caption_assets.models.moondream import release as moondream_release
from caption_assets.models.moondream.inputs import crop_grid
from caption_assets_tests.support import checkpoints
from caption_assets_tests.support.captioning import by_id, load, mixed_requests, prompt_of
from caption_assets_tests.support.pictures import picture

REQUEST = mixed_requests(1)[0]


@pytest.mark.parametrize(
    ("settings", "length"),
    [({"prompt": DEFAULT_PROMPT}, 12492), ({"mode": "normal"}, 6382), ({"mode": "long"}, 4059)],
)
def test_a_caption_mode_has_its_own_prompt(small, settings, length):
    prompt = prompt_of(load(small("moondream"), **settings), REQUEST)
    assert prompt.token_ids[:1] + prompt.token_ids[730:] == [0, 1, 32708, 2, length, 3]
    assert prompt.image_rows.tolist() == list(range(1, 730))


def test_any_other_prompt_is_a_question_and_stays_text(small):
    native = load(small("moondream"), prompt="What is it?")
    ids = prompt_of(native, dataclasses.replace(REQUEST, prompt="Why <|endoftext|>")).token_ids
    assert ids[730:733] + ids[-2:] == [1, 15381, 2, 3, 3]
    assert native.model.text(ids[733:-2]) == "Why <|endoftext|>"


def test_the_answer_token_can_only_come_first(small, tmp_path):
    folder = shutil.copytree(small("moondream"), tmp_path / "model")
    checkpoints.edit_weights(folder, lambda t: t["model.text.lm_head.bias"][3:4].fill_(50))
    tokens = by_id(load(str(folder)), [REQUEST])[0].token_ids
    assert tokens[0] == 3
    assert len(tokens) > 1
    assert 3 not in tokens[1:]


@pytest.mark.parametrize(
    ("size", "grid"),
    [((378, 378), (1, 1)), ((757, 333), (1, 1)), ((685, 794), (3, 3)), ((680, 465), (2, 4))],
)
def test_crops_overlap_and_a_duplicate_is_skipped(small, size, grid):
    original = picture(size=size)
    cut = load(small("moondream")).model.preprocess(pixels.to_tensor(original))
    large = original.resize((grid[1] * 266 + 112, grid[0] * 266 + 112), Image.Resampling.LANCZOS)
    corners = [(x * 266, y * 266) for y in range(grid[0]) for x in range(grid[1])]
    crops = [large.crop((x, y, x + 378, y + 378)) for x, y in corners if len(corners) > 1]
    whole = original.resize((378, 378), Image.Resampling.LANCZOS)
    expected = torch.stack([pixels.to_tensor(crop) for crop in [whole, *crops]])
    assert (cut.grid, cut.tiles.shape) == (grid, expected.shape)
    assert (cut.tiles.int() - expected).abs().max() <= 2


def test_crops_are_stitched_without_their_inner_margins(small):
    torch.manual_seed(0)
    whole, scene = torch.randn(729, 5), torch.randn(2 * 19 + 8, 3 * 19 + 8, 5)
    crops = []
    for y, x in ((y, x) for y in range(2) for x in range(3)):
        crop = torch.full((27, 27, 5), torch.nan)
        kept = slice(4 * (y > 0), 23 if y < 1 else 27), slice(4 * (x > 0), 23 if x < 2 else 27)
        crop[kept] = scene[y * 19 : y * 19 + 27, x * 19 : x * 19 + 27][kept]
        crops.append(crop.view(729, 5))
    pooled = F.adaptive_avg_pool2d(scene.permute(2, 0, 1), 27).flatten(1).T
    paired = load(small("moondream")).model._inputs.pair([whole, *crops], (2, 3))
    torch.testing.assert_close(paired, torch.cat([whole, pooled], 1))


@given(height=st.integers(-111, 9000), width=st.integers(-111, 9000), most=st.integers(1, 20))
def test_there_are_never_too_many_crops(height, width, most):
    rows, columns = crop_grid(height, width, 266, most)
    assert 1 <= rows * columns <= most


@pytest.fixture
def published(small, tmp_path):
    """As on the Hub: an earlier release's tokenizer.json, and code that names the right one."""
    folder = shutil.copytree(small("moondream"), tmp_path / "model")
    vocabulary = {"<|endoftext|>": 50256}
    old = {"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<|endoftext|>"}}
    (folder / "tokenizer.json").write_text(json.dumps(old))
    (folder / "moondream.py").write_text('raise SystemExit("moondream/starmie-v1")')
    return folder


def test_the_right_tokenizer_is_fetched_and_no_code_is_run(small, published, monkeypatch):
    asked = []

    def download(repository, name, revision):
        asked.append((repository, len(revision)))
        return f"{small('moondream')}/{name}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert by_id(load(str(published)), [REQUEST]) == by_id(load(small("moondream")), [REQUEST])
    assert asked == [("moondream/starmie-v1", 40)]


def test_other_releases_are_refused(published, tmp_path):
    (published / "moondream.py").write_text('tokenizer = "vikhyatk/moondream2"')
    with pytest.raises(UsageError, match=moondream_release.RELEASE):
        load(str(published))
    (published / "moondream.py").unlink()
    with pytest.raises(UsageError, match=moondream_release.RELEASE):
        load(str(published))
    with pytest.raises(UsageError, match="Revision 2025-04-14 is not"):
        ModelName.parse("moondream2", tmp_path, "2025-04-14").resolve()
