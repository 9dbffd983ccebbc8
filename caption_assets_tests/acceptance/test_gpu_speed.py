"""The three large models' speed on a GPU, at 256 px and 25 new tokens."""

import json

import pytest
import torch

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


@pytest.mark.parametrize(
    ("preset", "on_an_h100"), [("smolvlm2-2.2b", 250), ("qwen2.5-vl-3b", 250), ("moondream2", 90)]
)
def test_the_engine_is_three_times_generate_at_its_best(cli, report, preset, on_an_h100):
    flags = ["--random-weights", "--slow-images", 0, "--sweep", "batch-size=64,256", "--json"]
    [race] = json.loads(cli("bench", "--model", preset, *flags).out)
    ours = race["contenders"]["C"]
    waiting = ours["phase_seconds"]["data"] / sum(ours["phase_seconds"].values())
    report(f"{preset}: {ours['images_per_second']:.0f} images/s, {race['ratios']}, {waiting:.1%}")
    assert race["ratios"].get("best S/best B", race["ratios"]["best C/best B"]) >= 3
    assert waiting < 0.05
    if "H100" in torch.cuda.get_device_name():
        assert ours["images_per_second"] >= on_an_h100
