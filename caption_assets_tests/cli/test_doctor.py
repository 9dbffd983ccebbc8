import json
import os

import pytest
import torch

pytestmark = pytest.mark.slow


def test_it_names_devices_kernels_and_reasons(cli):
    out = cli("doctor").out
    assert f"torch {torch.__version__.partition('+')[0]}" in out
    assert "GB free; runs " in out
    assert all(word in out for word in ("onednn", "blocked", "int8", "flash-attn"))


def test_a_gpu_that_torch_cannot_use_is_a_problem(cli, tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine where torch finds no GPU")
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\necho 'GPU-aa, 24564, 8.9, RTX 4090'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    [problem] = json.loads(cli("doctor", "--json", code=1).out)["problems"]
    assert "RTX 4090, but torch cannot use it" in problem
