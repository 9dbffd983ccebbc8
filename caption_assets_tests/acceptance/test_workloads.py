"""`bench`'s workloads on a CPU, with real weights and COCO photos."""

import json

import pytest

from caption_assets_tests.acceptance.test_imagenet import milliseconds
from caption_assets_tests.support.data import shared

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("two_cores")]
SAMPLE = 32  # two of B's batches


def bench(cli, model, *words, images=SAMPLE):
    flags = ["--model", model, "--device", "cpu", "--dtype", "float32", "--slow-images", 0]
    ran = cli("bench", shared("coco/val2017"), *flags, "--images", images, *words, "--json")
    [race] = json.loads(ran.out)
    return race


def share_alike(ours, theirs):
    """Rounding differs with the batch, so a near tie may send a reply another way."""
    return sum(a == b for a, b in zip(ours, theirs, strict=True)) / len(ours)


def test_the_long_workload_is_twice_as_fast_as_generate(cli, figures):
    race = bench(cli, "smolvlm2-500m", "--workload", "long", images=64)  # C runs 64 at a time
    b, c = (race["contenders"][letter] for letter in "BC")
    figures.show("`long`, 500M: B, images/s", f"{b['images_per_second']:.3f}")
    figures.show("`long`, 500M: C, images/s", f"{c['images_per_second']:.3f}")
    figures.show("`long`, 500M: tokens a caption", f"{c['output_tokens']:.0f}")
    for letter, each in (("B", b), ("C", c)):
        row = f"`long`, 500M: {letter}'s vision / prefill / decode, ms an image"
        figures.show(row, milliseconds(each))
    figures.at_least("`long`, 500M: C/B", f"{race['ratios']['C/B']:.2f}")
    assert share_alike(c["captions"], b["captions"]) >= 0.9
    assert race["ratios"]["C/B"] >= 2


def test_the_recipe_workload_costs_little_more_than_one_prompt(cli, figures):
    race = bench(cli, "smolvlm2-256m", "--workload", "recipe")
    b, c, one = (race["contenders"][letter] for letter in "BCO")
    figures.show("`recipe`, 256M: C, images/s", f"{c['images_per_second']:.2f}")
    figures.at_least("`recipe`, 256M: C/B", f"{race['ratios']['C/B']:.2f}")
    figures.at_most("`recipe`, 256M: three prompts against one", f"{race['recipe_cost']:.2f}")
    assert len(c["captions"]) == 3 * SAMPLE
    assert share_alike(c["captions"], b["captions"]) >= 0.9
    assert share_alike(c["captions"][::3], one["captions"]) >= 0.9
    assert race["recipe_cost"] <= 1.4


def test_the_pipeline_share_of_the_engines_rate(cli, figures):
    run = bench(cli, "smolvlm2-256m", "--workload", "short", "--pipeline", images=96)["pipeline"]
    figures.show("`--pipeline`, 256M: fixed cost", f"{run['fixed_seconds']:.0f} s")
    figures.at_least("`--pipeline`, 256M: share of C's rate", f"{run['engine_share']:.0%}")
