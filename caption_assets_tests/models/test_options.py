"""Which engine a checkpoint gets, and what its settings then put into a fingerprint."""

import importlib.util
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from caption_assets.config.schema import CaptionerSettings, Resize
from caption_assets.errors import UsageError
from caption_assets.models.options import effective, ignored_options
from caption_assets.store.fingerprints import caption_spec
from caption_assets_tests.support import fallback_models
from caption_assets_tests.support.captioning import by_id, load, mixed_requests
from caption_assets_tests.support.checkpoints import edit_json, edit_weights

REQUESTS = mixed_requests(3)
BLOCK = 16


def declare(folder, **quantization):
    edit_json(folder / "config.json", lambda c: c.update(quantization_config=quantization))


def in_fp8(folder, *, expanded):
    """The decoder's MLPs, with a scale for each block. `expanded` keeps only the rounding."""

    def quantise(tensors):
        for name in [name for name in tensors if "text_model" in name and ".mlp." in name]:
            blocks = tensors[name].float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            rounded = (blocks / scale).to(torch.float8_e4m3fn)
            if expanded:
                tensors[name] = (rounded.float() * scale).reshape(tensors[name].shape)
            else:
                tensors[name] = rounded.reshape(tensors[name].shape)
                tensors[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()

    edit_weights(folder, quantise)
    if not expanded:
        declare(folder, quant_method="fp8", weight_block_size=[BLOCK, BLOCK])
    return str(folder)


def test_auto_gives_transformers_a_quantised_checkpoint(small_smolvlm, tmp_path):
    folder = in_fp8(shutil.copytree(small_smolvlm, tmp_path / "fp8"), expanded=False)
    rounded = in_fp8(shutil.copytree(small_smolvlm, tmp_path / "rounded"), expanded=True)
    captioner = load(folder, warn=(said := []).append)
    assert captioner.provenance["engine"] == "transformers"
    assert by_id(captioner, REQUESTS) == by_id(load(rounded, engine="native"), REQUESTS)
    assert said == ["Its fp8 weights are expanded at load, so they save no memory."]
    with pytest.raises(UsageError, match=r"quantised weights\. Run it with --engine transformers"):
        load(folder, engine="native")
    with pytest.raises(UsageError, match="int8 needs the native engine"):
        load(folder, quantize="int8")


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "awq"}, "pip install gptqmodel"),
        ({"quant_method": "vptq"}, "pip install -U vptq"),
        ({"quant_method": "nvfp4"}, "kernels that are downloaded"),
        ({"quant_method": "exl2"}, "exl2, which transformers cannot read"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),  # MLX's
    ],
)
def test_a_quantisation_that_cannot_run_says_why(small_smolvlm, tmp_path, quantization, message):
    if "pip" in message and importlib.util.find_spec(message.split()[-1]):
        pytest.skip("its package is installed")
    declare(folder := shutil.copytree(small_smolvlm, tmp_path / "m"), **quantization)
    with pytest.raises(UsageError, match=message):
        load(str(folder))


def test_pickled_weights_go_to_transformers(small_smolvlm, tmp_path):
    [file] = (folder := shutil.copytree(small_smolvlm, tmp_path / "m")).glob("*.safetensors")
    torch.save(load_file(file), folder / "pytorch_model.bin")
    for each in folder.glob("*.safetensors*"):
        each.unlink()
    assert by_id(load(str(folder)), REQUESTS) == by_id(load(small_smolvlm), REQUESTS)


@pytest.mark.parametrize(("kind", "preset"), [("llava", "joycaption"), ("qwen3_vl", "qwen3-vl-2b")])
def test_a_family_that_became_native_keeps_its_fingerprints(kind, preset):
    def options(model, **more):
        given = {"tiling": True, "pixel_budget": 784, "quantize": "int8", "max_crops": 2, **more}
        settings = CaptionerSettings(name="a", model=model, **given)
        spec = caption_spec(effective(settings, kind), "m@1", Resize(), {})
        return spec.keys() & given.keys(), " ".join(ignored_options(settings, kind))

    hashed, said = options("owner/tuned")
    assert hashed == {"tiling", "pixel_budget"}  # as for any model that transformers runs
    assert "needs --engine native" in said and "no tiling setting" in said
    assert "quantize" in options("owner/tuned", engine="native")[0]
    assert "quantize" in options("owner/tuned", quantize="fp8")[0]
    assert options(preset)[0] - {"pixel_budget"} == {"quantize"}


def ask_for_remote_code(folder):
    """In each way that a checkpoint can. Its own code would leave a file named `ran`."""
    code = f"open({str(folder / 'ran')!r}, 'w')\ndef generate(*_, **__): ...\n"
    (folder / "custom_generate").mkdir()
    for name in ("custom_generate/generate.py", "own.py"):
        (folder / name).write_text(code)
    keys = {"attn_implementation": "owner/kernel", "experts_implementation": "sonicmoe"}
    keys["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    edit_json(folder / "config.json", lambda config: config.update(keys))
    (folder / "generation_config.json").write_text(
        '{"penalty_alpha": 0.6, "top_k": 4, "do_sample": true, "dola_layers": "high"}'
    )
    return str(folder)


OFFLINE = """import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("network", flush=True)
        raise OSError
sys.addaudithook(refuse)
from caption_assets_tests.support.captioning import load, mixed_requests
[result] = load(sys.argv[1]).caption(mixed_requests(1))
import transformers
print(result.token_ids, transformers.utils.is_kernels_available())"""


@pytest.mark.slow
@pytest.mark.acceptance
def test_a_worker_fetches_and_runs_no_code_that_a_checkpoint_asks_for(tmp_path_factory, tmp_path):
    plain = fallback_models.saved("qwen3_5", tmp_path_factory)
    [expected] = load(plain).caption(mixed_requests(1))
    folder = ask_for_remote_code(shutil.copytree(plain, tmp_path / "m"))
    ran = subprocess.run([sys.executable, "-c", OFFLINE, folder], capture_output=True, text=True)
    assert ran.stdout == f"{expected.token_ids} False\n", ran.stderr
    assert not (tmp_path / "m/ran").exists()
