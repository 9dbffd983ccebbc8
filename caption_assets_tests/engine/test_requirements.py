"""A worker refuses a device or a setting that it cannot use. The GPUs here are mocks."""

import pytest
import torch

from caption_assets.engine.kernels import linear
from caption_assets.engine.kernels.config import KernelConfig, choose_device
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.errors import UsageError
from caption_assets_tests.support.captioning import load

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        ("13.0", "CUDA 13.0, which needs NVIDIA driver 580 or newer"),
        ("12.6", "CUDA 12.6, which needs NVIDIA driver 525 or newer"),
        ("99.0", "CUDA 99.0, which needs an NVIDIA driver"),
        (None, "Install a CUDA build of torch"),
    ],
)
def test_a_missing_gpu_names_the_driver_or_build_that_is_needed(monkeypatch, build, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(UsageError, match=f"{advice}.*--device cpu"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("capability", "built", "refusal"),
    [
        ((7, 0), CUDA_13, "sm_70.*an older CUDA"),
        ((12, 0), ["sm_80", "sm_90a"], "sm_120.*a newer CUDA"),
        ((8, 9), CUDA_13, None),
        ((13, 0), CUDA_13, None),
        ((9, 4), ["gfx942"], None),
    ],
)
def test_a_gpu_needs_kernels_for_its_architecture(monkeypatch, capability, built, refusal):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "Card",
        "get_device_capability": capability,
        "get_arch_list": built,
        "set_device": None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if refusal:
        with pytest.raises(UsageError, match=f"Card needs .*{refusal}.*--device cpu"):
            choose_device("auto", "float32")
    else:
        assert choose_device("auto", "float32").device == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("quantize", "device", "dtype"),
    [
        ("int8", "cuda", torch.bfloat16),
        ("int8", "mps", torch.float32),
        ("int8", "cpu", torch.float16),
        ("fp8", "cpu", torch.bfloat16),
        ("fp8", "mps", torch.bfloat16),
        ("fp8", "cuda", torch.float16),
        ("fp8", "cuda", torch.float32),
    ],
)
def test_quantising_is_refused_where_it_has_no_kernel(quantize, device, dtype):
    with pytest.raises(UsageError, match=rf"{quantize} (runs only|does not run) .*--quantize none"):
        KernelSelector(KernelConfig(torch.device(device), dtype)).choose(quantize)


def test_fp8_is_refused_on_a_gpu_older_than_ada(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with pytest.raises(UsageError, match=r"fp8 needs an Ada.*Card has 8\.6.*--quantize none"):
        KernelSelector(KernelConfig(torch.device("cuda"), torch.bfloat16)).offer_quantize("fp8")


def test_int8_that_fails_its_check_is_refused(small_smolvlm, monkeypatch):
    monkeypatch.setattr(linear, "_int8", lambda *arguments: lambda x: -linear._plain(*arguments)(x))
    with pytest.raises(UsageError, match="int8 does not work on this CPU: it is off by 200"):
        load(small_smolvlm, quantize="int8", warn=lambda _: None)
