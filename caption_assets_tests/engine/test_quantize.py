import dataclasses

import pytest
import torch

from caption_assets.engine.kernels import linear, selector
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.probes import probe_linear
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets_tests.support.captioning import first_logits, load, mixed_requests

PLAIN = KernelConfig(torch.device("cpu"), torch.float32)
FAMILIES = ["smolvlm", "qwen", "moondream"]


@pytest.fixture
def int8_seconds(monkeypatch):
    if not KernelSelector(PLAIN).offer("quantize", "int8", probe_linear, 1.0):
        pytest.skip("needs a CPU with int8 kernels")
    return lambda seconds: monkeypatch.setattr(
        selector,
        "product_seconds",
        lambda kernels, _: seconds if kernels.quantize == "int8" else 1,
    )


def test_int8_that_is_slow_is_used_with_a_warning(small_smolvlm, int8_seconds):
    int8_seconds(1.25)
    native = load(small_smolvlm, quantize="int8", warn=(warnings := []).append)
    assert native.provenance["quantize"] == "int8"
    assert warnings == ["quantize = int8 gains nothing: it is 0.8 times as fast here."]


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_stays_close_to_float32(small, int8_seconds, family):
    int8_seconds(0.5)
    requests = mixed_requests(3)
    expected = first_logits(load(small(family)), requests)
    error = first_logits(load(small(family), quantize="int8"), requests) - expected
    assert 1e-4 < error.norm() / expected.norm() < 0.15


def test_int8_neither_overflows_nor_mixes_rows(int8_seconds):
    layer = linear.Linear(dataclasses.replace(PLAIN, quantize="int8"), torch.ones(16, 256))
    x = torch.tensor([[1e4], [-1e-3], [0.0]]).expand(3, 256)
    torch.testing.assert_close(layer(x), (256 * x)[:, :16], rtol=1e-4, atol=0)
