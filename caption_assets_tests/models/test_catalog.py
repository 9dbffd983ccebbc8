import math
import tomllib
from pathlib import Path

import pytest

from caption_assets.api.configure import configure
from caption_assets.bench.random_model import LAYOUTS, geometry_of
from caption_assets.config.edit import Overrides
from caption_assets.config.schema import CaptionerSettings, Config, Resize
from caption_assets.models.catalog import MOONDREAM, PRESETS
from caption_assets.models.locate import ModelName
from caption_assets.models.options import effective, ignored_options
from caption_assets.store.fingerprints import caption_spec
from caption_assets_tests.support.data import ROOT


def spec(kind, **settings):
    return caption_spec(
        effective(CaptionerSettings(name="c", model="m", **settings), kind), "v", Resize(), {}
    )


@pytest.mark.parametrize(
    ("option", "kinds"),
    [
        ({"tiling": True}, {"smolvlm", "llava"}),
        ({"pixel_budget": 5000}, {"qwen2_5_vl", "llava"}),
        ({"mode": "long"}, {MOONDREAM}),
        ({"max_crops": 1}, {MOONDREAM}),
        ({"quantize": "int8"}, {"smolvlm", "qwen2_5_vl", MOONDREAM}),
        ({"loader_workers": 3, "decode_on_device": True, "check": False, "concurrency": 2}, set()),
    ],
)
def test_an_option_redoes_only_the_models_that_have_it(option, kinds):
    every = ("smolvlm", "qwen2_5_vl", MOONDREAM, "llava", "endpoint")
    assert {kind for kind in every if spec(kind, **option) != spec(kind)} == kinds


def test_a_caption_mode_ignores_the_prompt_and_says_so():
    assert spec(MOONDREAM, mode="short", prompt="a {label}") == spec(MOONDREAM)
    assert spec(MOONDREAM, prompt="a {label}") != spec(MOONDREAM)
    settings = CaptionerSettings(name="moon", model="m", mode="short")
    assert ignored_options(settings, MOONDREAM) == []
    [sentence] = ignored_options(settings.model_copy(update={"prompt": "Hi"}), MOONDREAM)
    assert sentence.startswith("moon ignores the prompt")


def test_the_3bs_licence_is_named_once(photos, tmp_path, small, monkeypatch):
    monkeypatch.setattr(ModelName, "_snapshot", lambda _: Path(small("qwen")))
    notes = []
    for model in ("smolvlm2-256m", "qwen2.5-vl-3b", "Qwen/Qwen2.5-VL-3B-Instruct"):
        flags = Overrides(str(photos), [model])
        configure(tmp_path / "project", flags, notes.append, pin_models=True)
    assert sum("non-commercial" in note for note in notes) == 1


@pytest.mark.parametrize(
    ("preset", "millions"),
    list(zip(PRESETS, (256.5, 507.5, 2246.8, 3754.6, 1867.0), strict=True)),
)
def test_each_preset_has_a_geometry_of_its_size(preset, millions):
    geometry = geometry_of(preset)
    shapes = LAYOUTS[geometry["family"]](geometry).shapes
    assert sum(map(math.prod, shapes.values())) / 1e6 == pytest.approx(millions, rel=0.002)


def test_the_imagenet_example_is_a_valid_project():
    config = Config.model_validate(tomllib.loads((ROOT / "examples/imagenet.toml").read_text()))
    assert [captioner.model for captioner in config.captioners] == list(PRESETS)[2:]
