import os
import threading

import pytest

from caption_assets.api.configure import default_model
from caption_assets.config.schema import Compute
from caption_assets.execution import devices
from caption_assets.execution.worker.__main__ import take_own_slice


@pytest.fixture(autouse=True)
def _three_gpus(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    lines = "GPU-aa, 24564, 8.9, RTX 4090\\nGPU-bb, 81559, 9.0, H100, PCIe\\n"
    lines += "GPU-cc, 11264, 7.5, RTX 2080 Ti\\n"
    script.write_text(f"#!/bin/sh\nprintf '{lines}'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "compute_cores", lambda: 12)
    monkeypatch.setattr(devices, "_LOCKS", tmp_path)


@pytest.mark.parametrize(
    ("compute", "images", "ranks", "threads", "gpus"),
    [
        (Compute(), 100, 3, 4, "GPU-aa,GPU-bb,GPU-cc"),
        (Compute(workers=2), 100, 2, 6, "GPU-aa,GPU-bb"),
        (Compute(), 1, 1, 12, "GPU-aa"),
        (Compute(device="cpu"), 100, 1, 12, None),
        (Compute(launcher="slurm", gpus_per_node=0, slurm={"gpus": 1}), 1, 1, 12, "GPU-aa"),
        (Compute(launcher="ray", gpus_per_node=0), 100, 1, 12, None),
        (Compute(device="cpu", workers=5), 100, 5, 2, None),
    ],
)
def test_ranks_follow_the_gpus_and_share_the_cores(compute, images, ranks, threads, gpus):
    layout = devices.lay_out(compute, images)
    assert (layout.ranks, layout.threads) == (ranks, threads)
    assert layout.environment().get("CUDA_VISIBLE_DEVICES") == gpus


@pytest.mark.parametrize(
    ("visible", "uuids", "model"),
    [
        ("1,0", ["GPU-bb", "GPU-aa"], "smolvlm2-2.2b"),
        ("GPU-c", ["GPU-cc"], "smolvlm2-500m"),
        ("", [], "smolvlm2-500m"),
        ("-1,0", [], "smolvlm2-500m"),
    ],
)
def test_only_visible_gpus_count(monkeypatch, visible, uuids, model):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid for gpu in devices.visible_gpus()] == uuids
    assert default_model() == model


def test_a_second_run_waits_for_the_gpu():
    layout, waiting, order = devices.lay_out(Compute(), 9), threading.Event(), []

    def second():
        with devices.reserve(layout, lambda _: waiting.set()):
            order.append("second")

    with devices.reserve(layout, pytest.fail):
        (thread := threading.Thread(target=second)).start()
        assert waiting.wait(30)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


@pytest.mark.parametrize(("visible", "own"), [("MIG-a,MIG-b", "MIG-b"), ("GPU-a,GPU-b",) * 2])
def test_a_rank_sees_only_its_own_mig_slice(monkeypatch, visible, own):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    take_own_slice(3)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == own
