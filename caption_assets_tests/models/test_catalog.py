import math
import tomllib
from pathlib import Path

import pytest

from caption_assets.api.configure import configure
from caption_assets.bench.random_model import geometry_of
from caption_assets.bench.repositories import LAYOUTS
from caption_assets.config.overrides import Overrides
from caption_assets.config.schema import CaptionerSettings, Config, Resize
from caption_assets.models.catalog import MOONDREAM, PRESETS, native_refusal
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


@pytest.mark.parametrize("kind", ["llava", "qwen3_vl"])
def test_a_type_that_only_transformers_once_ran_keeps_its_fingerprints(kind):
    for option in ({"tiling": True}, {"pixel_budget": 5000}, {"quantize": "int8"}):
        assert spec(kind, **option) == spec("internvl", **option)
    assert spec(kind, quantize="int8", engine="native") != spec(kind)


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


PARAMETERS = {
    "smolvlm2-256m": pytest.approx(256.5e6, rel=0.002),
    "smolvlm2-500m": pytest.approx(507.5e6, rel=0.002),
    "smolvlm2-2.2b": 2_246_784_880,
    "qwen2.5-vl-3b": 3_754_622_976,
    "moondream2": pytest.approx(1867e6, rel=0.002),
    "qwen3-vl-2b": 2_127_532_032,
    "qwen3-vl-4b": 4_437_815_808,
    "qwen3-vl-8b": 8_767_123_696,
    "joycaption": pytest.approx(8.48e9, abs=0.005e9),
}


def test_each_preset_has_a_geometry_of_its_size():
    sizes = {}
    for preset in PRESETS:
        geometry = geometry_of(preset)
        repository = LAYOUTS[geometry["family"]](geometry)
        sizes[preset] = sum(map(math.prod, repository.shapes.values()))
        config = repository.files["config.json"]
        assert (config["model_type"], native_refusal(config)) == (PRESETS[preset].model_type, None)
    assert sizes == PARAMETERS


SIGLIP = {"model_type": "llava", "vision_config": {"model_type": "siglip_vision_model"}}


@pytest.mark.parametrize(
    ("config", "feature"),
    [
        ({"model_type": "gemma4"}, "the model type gemma4"),
        ({"model_type": "qwen3_vl", "quantization_config": {"bits": 4}}, "quantised weights"),
        ({"model_type": "llava"}, "a clip_vision_model tower"),
        ({**SIGLIP, "text_config": {"model_type": "qwen2"}}, "a qwen2 decoder"),
        ({**SIGLIP, "vision_feature_layer": [-2, -1]}, "the vision_feature_layer [-2, -1]"),
        ({**SIGLIP, "projector_hidden_act": "relu"}, "the activation relu"),
        ({"model_type": "llama", "rope_scaling": {"type": "linear"}}, "RoPE of type linear"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "a sliding window"),
    ],
)
def test_a_config_that_the_native_engine_cannot_follow_is_told_apart(config, feature):
    assert native_refusal(config) == f"the native engine does not support {feature}"


def test_the_imagenet_example_is_a_valid_project():
    config = Config.model_validate(tomllib.loads((ROOT / "examples/imagenet.toml").read_text()))
    assert [captioner.model for captioner in config.captioners] == list(PRESETS)[2:5]
