"""LoRA adapters, against peft running them unmerged."""

import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from caption_assets import CaptionProject
from caption_assets.errors import UsageError
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.locate import ModelName
from caption_assets_tests.support import fallback_models, inline
from caption_assets_tests.support.captioning import by_id, first_logits, load, mixed_requests
from caption_assets_tests.support.checkpoints import edit_json, edit_weights
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import table
from caption_assets_tests.support.sources import write_files

REQUESTS = mixed_requests(2, sides=(30, 90))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def _links_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def train(base, folder, **options):
    """Saves an adapter whose every trainable number has moved, and returns peft's model."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        base, dtype=torch.float32, use_kernels=False
    )
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj"], **options}
    tuned = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return tuned


def fetched(folder):
    model = ModelName.parse(str(folder), Path())
    return model.fetch(model.resolve().version)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolvlm", {"target_modules": "all-linear", "use_dora": True}),
        ("smolvlm", {"target_modules": ["embed_tokens", "patch_embedding", "lm_head"]}),
        ("smolvlm", {"target_modules": ["fc1"], "lora_bias": True, "modules_to_save": ["lm_head"]}),
        ("smolvlm", {"bias": "all", "use_rslora": True}),
        ("qwen3_vl", {"target_modules": "all-linear"}),
        # These checkpoints name their tensors otherwise than transformers its modules.
        ("qwen", {"target_modules": "all-linear", "alpha_pattern": {"0.mlp.up_proj": 40}}),
        ("joycaption", {"target_modules": ["q_proj", "fc2", "linear_1"]}),
        ("llava", {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}}),
    ],
)
@torch.no_grad()
def test_both_engines_give_pefts_logits(small, tmp_path_factory, tmp_path, name, options):
    base = fallback_models.saved(name, tmp_path_factory) if name == "llava" else small(name)
    tuned = train(base, tmp_path / "adapter", **options)
    folder = fetched(tmp_path / "adapter")
    fallback = load(folder, engine="transformers")
    inputs = fallback.inputs(REQUESTS[:1])
    expected = tuned(**inputs).logits[0, -1]
    found = [fallback.wrapper.model(**inputs).logits[0, -1]]
    if name != "llava":
        found.append(first_logits(load(folder, engine="native"), REQUESTS[:1])[0])
    untuned = load(base, engine="transformers").wrapper.model(**inputs).logits[0, -1]
    for logits in found:
        assert (logits - expected).norm() < 1e-3 * (untuned - expected).norm()


@pytest.fixture
def adapter(small_smolvlm, tmp_path):
    train(shutil.copytree(small_smolvlm, tmp_path / "base"), tmp_path / "adapter")
    return tmp_path / "adapter"


def configure(adapter, **keys):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(keys))


def test_an_adapter_that_is_more_than_a_change_of_weights_is_refused(adapter):
    original = (file := adapter / "adapter_config.json").read_text()
    for keys, message in [
        ({"peft_type": "IA3"}, "peft_type = IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
        ({"use_something_new": True}, "use_something_new"),
        ({"base_model_name_or_path": None}, "names no model"),
        ({"base_model_name_or_path": "/gone/model"}, "trained on /gone/model"),
        ({"base_model_name_or_path": str(adapter)}, "builds on another"),
    ]:
        configure(adapter, **keys)
        with pytest.raises(UsageError, match=message):
            fetched(adapter)
        file.write_text(original)
    quantised = {"quantization_config": {"load_in_4bit": True}}
    edit_json(adapter.parent / "base/config.json", lambda config: config.update(quantised))
    with pytest.raises(UsageError, match="quantised with bitsandbytes"):
        fetched(adapter)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_tensor_that_would_not_take_effect_is_refused(adapter, small, tmp_path, engine):
    original = (file := adapter / "adapter_model.safetensors").read_bytes()
    key = min(load_file(file))
    for change, message in [
        (lambda t: t.update({key.replace("layers.0", "layers.7"): t.pop(key)}), "has no tensor"),
        (lambda t: t.update({key: t[key][:, :5].clone()}), "and the base model's"),
        (lambda t: t.update({key: t[key][:3].clone()}), "differ in rank"),
        (lambda t: t.pop(key), "fits nothing else"),
    ]:
        edit_weights(adapter, change)
        with pytest.raises(UsageError, match=message):
            load(fetched(adapter), engine=engine)
        file.write_bytes(original)
    train(small("qwen"), tmp_path / "tied", target_modules=["lm_head"])
    with pytest.raises(UsageError, match="ties to another tensor"):
        load(fetched(tmp_path / "tied"), engine=engine)


def test_the_adapters_own_template_counts_and_one_inside_a_whole_model_does_not(adapter):
    base, before = adapter.parent / "base", by_id(load(fetched(adapter)), REQUESTS)
    template = Checkpoint(base).json("chat_template.json")["chat_template"]
    (adapter / "chat_template.jinja").write_text(f"{template}It is")
    after = by_id(load(fetched(adapter)), REQUESTS)
    assert after == by_id(load(fetched(adapter), engine="transformers"), REQUESTS)
    assert after[0].prompt_tokens > before[0].prompt_tokens

    untuned = by_id(load(str(base)), REQUESTS)
    for file in adapter.glob("adapter_*"):
        shutil.copy(file, base)
    whole = load(fetched(base), engine="transformers", warn=(said := []).append)
    assert "adapter among its files is left out" in said[0]
    assert by_id(whole, REQUESTS) == untuned != before


def test_a_project_follows_its_adapter_and_that_ones_base(cli, adapter, tmp_path, monkeypatch):
    configure(adapter, base_model_name_or_path="base")
    photos = write_photos(tmp_path / "photos", "0.jpg", "1.jpg")
    text = f'[[sources]]\nname = "s"\npath = "{photos}"\n[score]\nenabled = false\n'
    text += f'[checks]\nmax_flagged_rate = 1\n[[captioners]]\nname = "a"\nmodel = "{adapter}"\n'
    write_files(cli.project, {"captions.toml": text + "check = false\nmax_new_tokens = 8\n"})
    seen = []
    for retrained in (None, adapter, tmp_path / "base"):
        if retrained:
            edit_weights(retrained, lambda tensors: [each.mul_(-2) for each in tensors.values()])
        assert inline.run(cli.project, monkeypatch) == []
        seen.append(tuple(table(cli.project, "select caption from captions order by key")))
    assert len(set(seen)) == 3
    shutil.rmtree(tmp_path / "base")
    assert CaptionProject(cli.project).status().next_run == []
