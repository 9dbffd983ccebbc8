"""What a machine cannot run is refused, and early. nvidia-smi is a script here."""

import os
import subprocess
import sys
import tomllib

import pytest
import torch

from caption_assets.api.configure import draft
from caption_assets.config.overrides import Overrides
from caption_assets.config.schema import CaptionerSettings, Compute
from caption_assets.errors import UsageError
from caption_assets.execution import devices
from caption_assets.execution.preflight import require_runnable
from caption_assets.models.locate import ModelName
from caption_assets_tests.support import inline
from caption_assets_tests.support.projects import statuses
from caption_assets_tests.support.sources import write_files

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")

MAIN = """import atexit, sys
atexit.register(lambda: print("torch" in sys.modules))
import caption_assets.__main__"""


@pytest.fixture
def eight_gpus(tmp_path, monkeypatch):
    rows = "".join(f"echo 'GPU-{n}, 81559, 9.0, NVIDIA H100'\n" for n in range(8))
    (script := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{rows}")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_LOCKS", tmp_path)
    return script


@pytest.fixture
def text(photos, small_smolvlm):
    """Of a captions.toml."""
    text = f'[[sources]]\nname = "s"\npath = "{photos}"\n[score]\nenabled = false\n'
    text += f'[[captioners]]\nname = "a"\nmodel = "{small_smolvlm}"\n'
    return text + "check = false\nmax_new_tokens = 2\n"


@pytest.mark.slow
def test_gpus_that_torch_cannot_use_stop_a_new_project(cli, photos, eight_gpus):
    command = [sys.executable, "-c", MAIN, *cli.arguments("run", photos)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (2, "False\n")
    assert "nvidia-smi shows NVIDIA H100, but torch cannot use it" in ran.stderr
    assert "NVIDIA driver" in ran.stderr and "--device cpu" in ran.stderr
    assert not (cli.project / "captions.toml").exists()


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "cpu"])
def test_gpus_that_go_unused_do_not_choose_the_large_model(cli, photos, eight_gpus, device):
    text = draft(cli.project, Overrides.pick({"source": photos, "device": device})).text
    assert [each["model"] for each in tomllib.loads(text)["captioners"]] == ["smolvlm2-500m"]


@pytest.mark.slow
def test_a_project_stops_for_an_unusable_gpu_only_when_it_has_work(
    cli, text, eight_gpus, monkeypatch
):
    write_files(cli.project, {"captions.toml": f'{text}[compute]\ndevice = "cpu"\n'})
    assert inline.run(cli.project, monkeypatch) == []
    cli.edit('"cpu"', '"auto"')
    assert inline.run(cli.project, monkeypatch) == []
    cli.edit("max_new_tokens = 2", "max_new_tokens = 3")
    assert "but torch cannot use it" in inline.run(cli.project, monkeypatch)[0]
    assert statuses(cli.project) == {"pending": 12}


def test_ranks_on_gpus_cannot_fall_back_to_the_cpu(eight_gpus):
    assert devices.lay_out(Compute(), 100).device == "cuda"


def test_a_driver_too_old_for_the_query_still_shows_its_gpus(eight_gpus):
    eight_gpus.write_text("#!/bin/sh\ncase $1 in *compute_cap*) exit 2;; esac\necho 'GPU-a, T4'\n")
    assert [gpu.name for gpu in devices.visible_gpus()] == ["T4"]


def test_int8_on_a_gpu_is_refused_and_changes_nothing(cli, text, eight_gpus):
    write_files(cli.project, {"captions.toml": text})
    assert "int8 runs only on a CPU" in cli("run", "--quantize", "int8", code=2).err
    assert (cli.project / "captions.toml").read_text() == text


@pytest.mark.parametrize(
    ("compute", "settings", "refusal"),
    [
        (Compute(device="mps"), {}, "the device is mps"),
        (Compute(device="cpu"), {"dtype": "float16"}, "float16"),
        (Compute(launcher="slurm"), {}, "the device is cuda"),
        (Compute(launcher="ray", gpus_per_node=8), {}, "the device is cuda"),
        (Compute(launcher="ray"), {}, None),
        (Compute(launcher="slurm", gpus_per_node=0), {}, None),
        (Compute(launcher="slurm", device="cpu"), {}, None),
        (Compute(launcher="slurm"), {"engine": "transformers"}, None),
    ],
)
def test_int8_is_refused_where_it_is_known_not_to_apply(tmp_path, compute, settings, refusal):
    captioner = CaptionerSettings(name="a", model="smolvlm2-256m", quantize="int8", **settings)
    try:
        require_runnable(captioner, ModelName.of(captioner, tmp_path), compute)
    except UsageError as error:
        assert refusal and refusal in str(error)
    else:
        assert refusal is None
