"""The large models' speed on a GPU, with random weights."""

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


def workload_of(cli, preset, workload, *words):
    flags = ["--random-weights", "--workload", workload, "--slow-images", 0, *words, "--json"]
    [race] = json.loads(cli("bench", "--model", preset.lower(), *flags).out)
    return race


@pytest.fixture
def h100():
    if "H100" not in torch.cuda.get_device_name():
        pytest.skip("the targets are an H100's")


@pytest.mark.parametrize(
    ("model", "workload", "least"),
    [("SmolVLM2-2.2B", "short", 370), ("Qwen3-VL-2B", "short", 600), ("Qwen3-VL-2B", "long", 100)],
)
def test_gpu_targets_of_the_workloads(h100, cli, figures, model, workload, least):
    rate = workload_of(cli, model, workload)["contenders"]["C"]["images_per_second"]
    figures.show(f"H100, `{workload}`, {model}: images/s", f"{rate:.0f}")
    assert rate >= least


def test_gpu_targets_of_fp8(h100, cli, figures):
    race = workload_of(cli, "Qwen3-VL-2B", "short", "--quantize", "fp8")
    assert race["contenders"]["D"]["provenance"]["quantize"] == "fp8"
    figures.show("H100, `short`, Qwen3-VL-2B: fp8 against bfloat16", f"{race['ratios']['D/C']:.2f}")
    assert race["ratios"]["D/C"] >= 1.3


def test_gpu_targets_of_the_pipeline(h100, cli, figures):
    share = workload_of(cli, "SmolVLM2-2.2B", "short", "--pipeline")["pipeline"]["engine_share"]
    figures.show("H100, `--pipeline`, SmolVLM2-2.2B: share of C's rate", f"{share:.0%}")
    assert share >= 0.9
