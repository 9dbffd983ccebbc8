"""The large models' geometries at full size, with random weights. Needs 20 GB of memory in fp32."""

import math
import tempfile
from pathlib import Path

import pytest

from caption_assets.backends.base import Request
from caption_assets.bench.random_model import geometry_of, save_random_model
from caption_assets.config.schema import DEFAULT_PROMPT
from caption_assets.models.checkpoint import Checkpoint
from caption_assets_tests.support.captioning import load
from caption_assets_tests.support.pictures import encode, picture

pytestmark = pytest.mark.acceptance


@pytest.mark.parametrize(
    ("preset", "parameters", "image_tokens"),
    [
        ("smolvlm2-2.2b", 2_246_784_880, 81),
        ("qwen2.5-vl-3b", 3_754_622_976, 81),
        ("moondream2", pytest.approx(1.87e9, abs=0.005e9), 729),
        ("qwen3-vl-2b", 2_127_532_032, 64),
    ],
)
def test_it_has_the_published_size_and_captions(
    preset, parameters, image_tokens, monkeypatch, report
):
    read, get = {}, Checkpoint.__getitem__

    def counting(checkpoint, name):
        tensor = get(checkpoint, name)
        read[name] = math.prod(tensor.shape)
        return tensor

    monkeypatch.setattr(Checkpoint, "__getitem__", counting)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(Path(folder), geometry_of(preset), [DEFAULT_PROMPT])
        captioner = load(folder, dtype="auto", max_new_tokens=5, batch_size=1)
    [result] = captioner.caption([Request(0, encode(picture(size=(256, 256))), DEFAULT_PROMPT)])
    report(f"{preset}: {sum(read.values()):,} parameters, {captioner.stats.flops / 1e12:.2f} TFLOP")
    assert sum(read.values()) == parameters
    assert (result.error, result.output_tokens) == (None, 5)
    assert result.caption
    assert image_tokens < result.prompt_tokens < image_tokens + 45
