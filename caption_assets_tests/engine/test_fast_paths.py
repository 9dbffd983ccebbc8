"""The checks at load, and the parts of the GPU path that a CPU can run."""

import dataclasses
import importlib.util
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine import decode
from caption_assets.engine.kernels import linear
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.probes import probe_linear
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.engine.kv_cache import KVCache
from caption_assets.models import pixels
from caption_assets.models.catalog import family as family_of
from caption_assets.models.checkpoint import Checkpoint
from caption_assets_tests.support.captioning import by_id, load, mixed_requests
from caption_assets_tests.support.pictures import picture

PLAIN = KernelConfig(torch.device("cpu"), torch.float32)
FAMILIES = ["smolvlm", "qwen", "moondream"]


@pytest.fixture
def static(monkeypatch):
    """Offers the fixed-buffer step wherever a GPU would be offered graphs, with its attention."""

    def choose(selector, model, path, real=KernelSelector.choose_decode):
        selector.kernels = dataclasses.replace(selector.kernels, decode_attention="sdpa")
        real(selector, model, path)

    return lambda: monkeypatch.setattr(
        KernelSelector, "choose_decode", lambda selector, model: choose(selector, model, "static")
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_fixed_buffers_give_the_same_tokens(small, static, family):
    requests = mixed_requests(14)
    expected = by_id(load(small(family), max_new_tokens=70), requests)
    static()
    native = load(small(family), max_new_tokens=70, batch_size=7)
    assert native.provenance["decode"] == "static"
    assert by_id(native, requests) == expected
    assert native.stats.idle_rows > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_the_captured_step_never_reads_the_device(small, family):
    """On the meta device, whatever needs a tensor's values raises, as in a capture."""
    meta, folder = (
        KernelConfig(torch.device("meta"), torch.bfloat16, decode="static"),
        Path(small(family)),
    )
    model = family_of(folder)(Checkpoint(folder), meta, CaptionerSettings(name="x", model="x"))
    step = decode.StaticDecode(model, KVCache(meta, model.decoder.cache_shape, 8, 32), 8)
    assert step([[5, 70, 70, 4, 1, 2]] * 3).shape == (3, model.footprint.vocabulary)


def test_a_step_that_keeps_its_first_inputs_is_dropped(small, static, monkeypatch):
    expected = by_id(load(small("qwen")), mixed_requests(4))
    fill, filled = decode.StaticDecode._fill, set()

    def stale(step, *shape):
        if shape not in filled:
            filled.add(shape)
            fill(step, *shape)

    monkeypatch.setattr(decode.StaticDecode, "_fill", stale)
    static()
    native = load(small("qwen"), warn=(warnings := []).append)
    assert "decode = static: it is off by" in warnings[0]
    assert by_id(native, mixed_requests(4)) == expected


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda *_: lambda x: 1 // 0, "it failed (ZeroDivisionError"),
        (lambda *args: lambda x: linear._plain(*args)(x) * 1.01, "off by 1.0%"),
        (lambda *args: lambda x: linear._plain(*args)(x) * math.nan, "off by nan%"),
    ],
)
def test_a_bad_kernel_is_dropped_with_a_warning(monkeypatch, kernel, reason):
    monkeypatch.setattr(linear, "_onednn", kernel)
    selector = KernelSelector(PLAIN, (warnings := []).append)
    assert not selector.offer("linear", "onednn", probe_linear)
    assert selector.kernels == PLAIN
    assert reason in warnings[0]


@pytest.mark.parametrize("method", [Image.Resampling.LANCZOS, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("size", [(384, 384), (40, 17), (130, 300)])
def test_resizing_by_products_is_pillows(method, size):
    original = picture(size=(130, 90))
    got = pixels.resample_by_products(pixels.to_tensor(original), *size[::-1], method)
    assert (got.int() - pixels.to_tensor(original.resize(size, method))).abs().max() <= 1


def test_the_devices_decoder_is_used_and_passes_on_what_it_cannot_read(small_smolvlm):
    requests = mixed_requests(4)
    requests[1] = dataclasses.replace(requests[1], image=b"not a JPEG")
    native = load(small_smolvlm, decode_on_device=True)
    assert native.provenance["images"] == "device"
    results, expected = by_id(native, requests), by_id(load(small_smolvlm), requests)
    assert "identify" in results[1].error
    assert [results[id] for id in (0, 2, 3)] == [expected[id] for id in (0, 2, 3)]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(
    "check",
    [
        "interpret",
        "compile bfloat16",
        pytest.param("compile float32", marks=pytest.mark.acceptance),
    ],
)
def test_the_triton_kernels_agree_with_torch_and_compile(monkeypatch, tmp_path, check):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(check == "interpret")))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script = "caption_assets_tests.engine.triton_checks"
    subprocess.run([sys.executable, "-m", script, *check.split()], check=True)


def test_sequences_that_are_taken_early_are_all_captioned(small_smolvlm):
    requests = mixed_requests(14)
    native = load(small_smolvlm, batch_size=3)
    expected = by_id(native, requests)
    native.engine.budget = dataclasses.replace(native.engine.budget, ahead=5)
    assert by_id(native, requests) == expected
