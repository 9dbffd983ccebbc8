"""The three large models' speed on a GPU, at 256 px and 25 new tokens."""

import json

import pytest
import torch

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


def race_of(cli, report, preset):
    flags = ["--random-weights", "--slow-images", 0, "--json"]
    flags += ["--sweep", "generate-batch-size=64,256"]
    [race] = json.loads(cli("bench", "--model", preset, *flags).out)
    ours = race["contenders"]["C"]
    report(
        f"{preset} on {torch.cuda.get_device_name()}: {ours['images_per_second']:.0f} images/s, "
        f"{race['ratios']}, seconds an image {ours['phase_seconds']}, {ours['provenance']}"
    )
    assert race["ratios"]["best C/best B"] > 1
    return race


@pytest.mark.parametrize("model", ["SmolVLM2-2.2B", "Qwen2.5-VL-3B"])
def test_gpu_speed_against_generate_at_its_best(cli, report, figures, model):
    race = race_of(cli, report, model.lower())
    if "H100" not in torch.cuda.get_device_name() or "S" not in race["contenders"]:
        pytest.skip("it beats `generate`, but the docs' figures are an H100's without flash-attn")
    b, s, c = (race["contenders"][letter] for letter in "BSC")
    batched = ", ".join(f"{each['images_per_second']:.0f}" for each in (b, *race["sweep"]))
    waiting = c["phase_seconds"]["data"] / sum(c["phase_seconds"].values())
    figures.show(model, batched, "B in batches of 16, 64, 256")
    figures.show(model, f"{s['images_per_second']:.0f}", "S")
    figures.show(model, f"{c['images_per_second']:.0f}", "C")
    figures.show(model, f"{waiting:.1%}", "C waits for data")
    figures.at_least(model, f"{race['ratios']['best S/best B']:.1f}", "S / best B")
    figures.at_least(model, f"{race['matmul_share']['C']:.0%}", "Share of the matmul rate")


def test_gpu_speed_of_moondream2_is_above_generate(cli, report):
    race_of(cli, report, "moondream2")
