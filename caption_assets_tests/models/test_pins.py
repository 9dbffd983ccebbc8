"""What a store has pinned stays its model, whatever happens to the files or the Hub."""

import json
import os
import shutil

import pytest

from caption_assets.errors import UsageError
from caption_assets.execution.preflight import require_runnable
from caption_assets.models import adapters
from caption_assets.models.catalog import read_chat_template
from caption_assets.models.locate import ModelName
from caption_assets.project import Project
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Pin


def opened(folder, keys):
    text = f'[[sources]]\nname = "s"\npath = "."\n[[captioners]]\nname = "c"\n{keys}\n'
    (folder / "captions.toml").write_text(text)
    workspace = Workspace(Project.open(folder))
    return workspace, workspace.config.captioners[0]


def write(folder, weights, name, **config):
    folder.mkdir(parents=True)
    (folder / name).write_text(json.dumps(config))
    (folder / weights).write_text("weights")
    return folder


def model(folder, kind="llama"):
    return write(folder, "model.safetensors", "config.json", model_type=kind)


def adapter(folder, base):
    config = {"peft_type": "LORA", "base_model_name_or_path": base}
    return write(folder, adapters.WEIGHTS[0], adapters.CONFIG, **config)


def runnable(workspace, captioner):
    require_runnable(captioner, workspace.model(captioner), workspace.config.compute)


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch, tmp_path):
    def unreachable(*_):
        raise UsageError("no Hub")

    monkeypatch.setattr(ModelName, "_snapshot", unreachable)
    monkeypatch.setattr(ModelName, "_download_files", unreachable)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


def test_a_pinned_model_needs_no_hub_until_it_has_work(tmp_path):
    workspace, captioner = opened(tmp_path, 'model = "owner/pets"')
    with pytest.raises(UsageError, match="no Hub"):
        runnable(workspace, captioner)
    workspace.store.pin("hub:owner/pets@main", Pin("owner/pets@abc", "llama"))
    runnable(*opened(tmp_path, 'model = "owner/pets"'))


def test_an_adapter_keeps_its_pin_when_it_is_touched_and_its_base_is_gone(tmp_path):
    model(tmp_path / "models/base")
    adapter(tmp_path / "lora", "models/base")
    workspace, captioner = opened(tmp_path, 'model = "./lora"')
    pin = workspace.pin(captioner)
    shutil.rmtree(tmp_path / "models")
    os.utime(tmp_path / "lora" / adapters.CONFIG, (1, 1))
    workspace, captioner = opened(tmp_path, 'model = "./lora"')
    assert workspace.pinned(captioner) == workspace.pin(captioner) == pin
    with pytest.raises(UsageError, match=r"models/base.*does not exist"):
        workspace.model(captioner).fetch(pin.version)


def test_a_folder_with_a_later_presets_name_keeps_its_fingerprint(tmp_path):
    model(tmp_path / "joycaption", "llava")
    specs = []
    for name in ("joycaption", "./joycaption"):
        workspace, captioner = opened(
            tmp_path, f'model = "{name}"\nquantize = "int8"\ntiling = true'
        )
        specs.append(workspace.spec(captioner, "s"))
    assert specs[0] == specs[1] and specs[0]["tiling"] and "quantize" not in specs[0]


@pytest.mark.parametrize(
    ("name", "reason"), [("./base", "no chat template"), ("joycaption", "needs a picture")]
)
def test_a_native_model_that_cannot_run_is_refused_by_its_small_files(tmp_path, name, reason):
    model(tmp_path / "base")
    with pytest.raises(UsageError, match=reason):
        runnable(*opened(tmp_path, f'model = "{name}"\nimage = false'))


def test_a_template_in_an_adapters_tokenizer_replaces_the_bases(tmp_path):
    base, tuned = model(tmp_path / "base"), adapter(tmp_path / "lora", "base")
    (base / "chat_template.jinja").write_text("base")
    (tuned / "tokenizer_config.json").write_text('{"chat_template": "tuned"}')
    assert read_chat_template(adapters.join(base, tuned)) == "tuned"
