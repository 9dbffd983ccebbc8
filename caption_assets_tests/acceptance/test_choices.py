"""What `evaluate` says of the recipes' settings, with real weights on the COCO photos."""

import pytest

from caption_assets import CaptionProject
from caption_assets.config.recipes import read_recipe
from caption_assets_tests.support.data import shared

pytestmark = pytest.mark.acceptance


def from_recipe(recipe, name):
    [captioner] = [
        each for each in read_recipe(recipe).unwrap()["captioners"] if each["name"] == name
    ]
    return {key: value for key, value in captioner.items() if key not in ("name", "variant")}


def test_choices_of_the_recipes_are_beaten_by_no_rival(tmp_path, figures):
    short, long = (from_recipe("text-to-image", name) for name in ("short", "long"))
    unpruned = long | {"verify": "off"}
    captioners = {
        "short": short,
        "short_brief": short | {"prompt": "Provide a one-sentence caption for the provided image."},
        "short_penalty": short | {"repetition_penalty": 1.15},
        "short_int8": short | {"quantize": "int8"},
        "lora": from_recipe("lora", "caption"),
        "long": long,
        "long_detail": unpruned
        | {"prompt": "Describe this image in detail.", "max_new_tokens": 200},
        "long_penalty": unpruned | {"repetition_penalty": 1.15},
    }
    project = CaptionProject(tmp_path / "project")
    references = shared("coco/captions_val2017.json")
    project.configure(shared("coco/val2017"), annotations=references, captioners=captioners)
    # As the docs' table is. On a CPU with bfloat16, the default dtype words captions differently.
    project.configure(stop_loops=False, score=False, dtype="float32")
    project.run(quiet=True)

    winners = {}
    for baseline in ("short", "long"):
        found = project.evaluate(
            boxes=shared("truth/instances_val2017.json"),
            synonyms=shared("truth/coco_synonyms.txt"),
            captioner=[
                name for name in captioners if name.startswith("long") == (baseline == "long")
            ],
            baseline=baseline,
            quiet=True,
        )
        for row in found.rows:
            name = f"`{row.name}`"
            figures.show(name, f"{row.cider:.2f}", "CIDEr")
            figures.show(name, f"{row.chair_s:.0%}", "CHAIRs")
            figures.show(name, f"{row.recall:.0%}", "Recall")
            figures.show(name, f"{row.words:.0f}", "Words")
        winners |= {
            (each.name, difference.metric): difference.better
            for each in found.comparisons
            for difference in each.differences
            if difference.better
        }
    assert winners["short_penalty", "cider"] == "short"
    assert winners["long (pruned)", "chair_s"] == "long (pruned)"
    assert not [key for key in winners if key[0] == "short_int8" and winners[key] == "short"]
    assert set(winners.values()) <= {"short", "long", "long (pruned)"}, winners
