"""What is fetched from a Hub on loopback, by a process that must import no torch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from caption_assets_tests.support import fallback_models
from caption_assets_tests.support.data import ROOT
from caption_assets_tests.support.hub import Hub

CLIENT = """import json, sys
from pathlib import Path
from caption_assets.config.schema import CaptionerSettings, Compute
from caption_assets.errors import UsageError
from caption_assets.execution.preflight import require_runnable
from caption_assets.models.locate import ModelName

for line in sys.stdin:
    given = json.loads(line)
    version = given.pop("version", None)
    settings = CaptionerSettings(name="a", **given)
    model = ModelName.of(settings, Path())
    try:
        if not version:
            require_runnable(settings, model, Compute(device="cpu"))
            version = model.resolve().version
        answer = [version, model.fetch(version)]
    except UsageError as error:
        answer = str(error)
    assert "torch" not in sys.modules
    print(json.dumps(answer), flush=True)"""
WEIGHTS = {"model.safetensors": b"weights"}
SMOLVLM = {"config.json": '{"model_type": "smolvlm"}', "chat_template.jinja": "{{ messages }}"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Hub() as hub:
        environment = hub.environment(tmp_path_factory.mktemp("home"))
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, **options) as client:

            def fetch(model="owner/pets", **settings):
                """The version and the folder, or the refusal."""
                hub.reset_counts()
                print(json.dumps({"model": model, **settings}), file=client.stdin, flush=True)
                return json.loads(client.stdout.readline())

            yield hub, fetch


def adapter_of(commit, **keys):
    config = {"peft_type": "LORA", "base_model_name_or_path": "owner/pets", "revision": commit}
    return {"adapter_config.json": json.dumps(config | keys), "adapter_model.safetensors": b"lora"}


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "gemma4"}, {"engine": "native"}, "load owner/pets: the native engine does"),
        ({"quantization_config": {"quant_method": "eetq"}}, {}, "kernels that are downloaded"),
        ({"quantization_config": {"quant_method": "fp8"}}, {"quantize": "int8"}, "--quantize none"),
        ({}, {}, "has no chat template"),
        ({"model_type": "moondream1"}, {}, "not Moondream2's release"),
    ],
)
def test_a_config_that_cannot_run_costs_no_weights(served, config, settings, message):
    hub, fetch = served
    hub.commit({"config.json": json.dumps({"model_type": "smolvlm", **config}), **WEIGHTS})
    assert message in fetch(**settings)
    assert "model.safetensors" not in hub.gets


@pytest.mark.acceptance
def test_transformers_is_asked_before_the_weights_come(served, tmp_path_factory):
    hub, fetch = served
    folder = Path(fallback_models.saved("florence2", tmp_path_factory))
    hub.commit({file.name: file.read_bytes() for file in folder.iterdir()})
    assert "takes nothing with <OD>" in fetch(prompt="<OD> cats")
    assert "model.safetensors" not in hub.gets


@pytest.mark.acceptance
def test_transformers_lets_a_good_model_through_and_no_own_code(served, tmp_path_factory):
    hub, fetch = served
    folder = Path(fallback_models.saved("gemma4", tmp_path_factory))
    hub.commit({file.name: file.read_bytes() for file in folder.iterdir()})
    assert Path(fetch(system_prompt="Be brief.")[1], "model.safetensors").exists()
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    hub.commit({"config.json": json.dumps(config), "own.py": "", **WEIGHTS})
    assert "own code is never run" in fetch()
    assert hub.gets.keys() == {"config.json"}


def test_pickled_weights_are_fetched_only_where_there_are_no_others(served):
    hub, fetch = served
    hub.commit({**SMOLVLM, **WEIGHTS, "pytorch_model.bin": b"pickle"})
    assert not Path(fetch()[1], "pytorch_model.bin").exists()
    hub.commit({**SMOLVLM, "pytorch_model.bin": b"pickle"})
    assert Path(fetch()[1], "pytorch_model.bin").exists()
    hub.commit({**SMOLVLM, "model.gguf": b"other"})
    assert "has no .safetensors or PyTorch weights" in fetch()


def test_an_adapters_base_is_pinned_with_it(served, tmp_path):
    hub, fetch = served
    hub.commit({**SMOLVLM, "model.safetensors": b"first"})
    first = hub.main
    for name, data in adapter_of(None).items():
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    version, _ = fetch(str(tmp_path))
    hub.commit({**SMOLVLM, "model.safetensors": b"second"})
    assert Path(fetch(str(tmp_path))[1], "model.safetensors").read_bytes() == b"second"
    _, folder = fetch(str(tmp_path), version=version)
    assert Path(folder, "model.safetensors").read_bytes() == b"first"

    for more in ({}, SMOLVLM):  # trainers may upload the base's config too
        hub.commit({**adapter_of(first), **more})
        version, folder = fetch()
        assert version == f"owner/pets@{hub.main}+owner/pets@{first}"
        assert Path(folder, "model.safetensors").read_bytes() == b"first"
        assert Path(folder, ".lora/adapter_model.safetensors").read_bytes() == b"lora"
    hub.commit({**adapter_of(first), **SMOLVLM, **WEIGHTS})
    assert fetch()[0] == f"owner/pets@{hub.main}"
    hub.commit(adapter_of(first, peft_type="PREFIX_TUNING"))
    assert "cannot be merged" in fetch()
    hub.commit(adapter_of(None))
    assert "builds on another" in fetch()
