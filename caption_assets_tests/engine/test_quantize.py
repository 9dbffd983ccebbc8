"""int8 for real. fp8 as far as a CPU goes, and for real where there is a GPU that has it."""

import dataclasses
import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from caption_assets.engine.kernels import int8, int8_tower, linear, selector, static_int8
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kernels.openvino_encoder import OpenVinoEncoder, why_unavailable
from caption_assets.engine.kernels.probes import probe_linear
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.engine.kernels.static_int8 import Block, Layer
from caption_assets.engine.lanes import Lanes
from caption_assets.errors import UsageError
from caption_assets.models import calibration
from caption_assets_tests.support.captioning import by_id, first_logits, load, mixed_requests

PLAIN = KernelConfig(torch.device("cpu"), torch.float32)
BFLOAT16 = KernelConfig(PLAIN.device, torch.bfloat16)
FAMILIES = ["smolvlm", "qwen", "moondream"]
openvino = pytest.mark.skipif(bool(why_unavailable()), reason="needs OpenVINO on an x86 CPU")
fp8_gpu = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9),
    reason="needs an Ada, Hopper or newer GPU",
)


def error(got, expected):
    return float((got.float() - expected).norm() / expected.norm())


@pytest.fixture
def int8_seconds(monkeypatch):
    """Sets how long an int8 product takes, where a plain one takes 1."""
    if not KernelSelector(PLAIN).offer("quantize", "int8", probe_linear, 1.0):
        pytest.skip("needs a CPU with int8 kernels")

    def take(seconds):
        monkeypatch.setattr(
            selector, "product_seconds", lambda each, _: seconds if each.quantize == "int8" else 1
        )

    take(0.5)
    return take


def test_int8_that_is_slow_is_used_with_a_warning(int8_seconds):
    int8_seconds(1.25)
    (chosen := KernelSelector(PLAIN, (warnings := []).append)).choose("int8")
    assert chosen.kernels.quantize == "int8"
    assert warnings == ["quantize = int8 gains nothing: it is 0.8 times as fast here."]


@openvino
@pytest.mark.parametrize("family", FAMILIES)
def test_int8_stays_close_to_float32(small, int8_seconds, family):
    requests, native = mixed_requests(3), load(small(family), quantize="int8")
    assert native.provenance["int8_tower"] == ("torch" if family == "qwen" else "openvino")
    expected = first_logits(load(small(family)), requests)
    assert 1e-4 < error(first_logits(native, requests), expected) < 0.15


@pytest.mark.parametrize("plain", [PLAIN, BFLOAT16], ids=["float32", "bfloat16"])
def test_int8_neither_overflows_nor_mixes_rows_nor_minds_an_outlier(int8_seconds, plain):
    kernels = dataclasses.replace(plain, quantize="int8")
    weight = torch.zeros(16, 256)
    weight[:, ::32] = 1  # rotated, every weight and input is the greatest that there can be
    x = kernels.place(torch.tensor([[1e4], [-1e-3], [0.0], [math.nan]]) * weight[0])
    got, expected = linear.Linear(kernels, weight)(x).float(), x.float() @ weight.T
    torch.testing.assert_close(got, expected, rtol=0.01, atol=0, equal_nan=True)

    torch.manual_seed(0)
    weight, x = torch.randn(16, 256), torch.randn(9, 256)
    weight[:, 7], x[:, 7] = 0, 100
    assert error(linear.Linear(kernels, weight)(kernels.place(x)), x @ weight.T) < 0.13  # else 0.2


@pytest.fixture
def stock_encoder():
    """torch's own encoder, with offsets and uneven channels as in real ones; and its tensors."""
    torch.manual_seed(0)
    gelu = torch.nn.GELU("tanh")
    layers = [
        torch.nn.TransformerEncoderLayer(144, 2, 200, 0, lambda x: gelu(x), 1e-6, True, True)
        for _ in range(2)
    ]
    blocks = []
    for each in layers:
        each.requires_grad_(False).eval()
        attention = each.self_attn
        attention.in_proj_weight *= 1.5
        attention.in_proj_bias.normal_()
        for norm in (each.norm1, each.norm2):
            norm.weight.log_normal_(0, 0.4)
            norm.bias.normal_(0, 0.3)
        q, k, v = map(Layer, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3))
        parts = (each.norm1, attention.out_proj, each.norm2, each.linear1, each.linear2)
        norm1, *rest = (Layer(part.weight.data, part.bias.data) for part in parts)
        blocks.append(Block(norm1, q, k, v, *rest))
    return torch.nn.Sequential(*layers), int8_tower.FloatEncoder(lambda: blocks, None, 2, 1e-6)


@openvino
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("int8_scores", [False, True])
def test_the_openvino_graph_is_in_int8_and_matches_torchs_encoder(
    stock_encoder, monkeypatch, dtype, int8_scores
):
    if dtype == torch.bfloat16 and not torch.cpu._is_avx512_supported():
        pytest.skip("OpenVINO has bfloat16 only with AVX-512")
    stock, floats = stock_encoder
    limit = int8.weight_limit()
    monkeypatch.setattr(int8, "has_vnni", lambda: int8_scores)
    monkeypatch.setattr(int8, "weight_limit", lambda: limit)
    fast = int8_tower.offer_openvino(
        KernelConfig(PLAIN.device, dtype), floats, torch.randn(6, 49, 144)
    )
    x = torch.randn(5, 49, 144).to(dtype)
    got = fast(x)
    assert error(got - x, stock(x.float()) - x) < 0.05

    nodes = fast.compiled(torch.get_num_threads()).get_runtime_model().get_ops()
    kinds = [(node.get_rt_info()["layerType"].astype(str), node) for node in nodes]
    inputs = [node.input(0) for kind, node in kinds if kind.startswith("FullyConnected")]
    assert [each.get_element_type().get_type_name() for each in inputs] == ["u8"] * 12
    # A tile gives the same alone, in a batch, on all cores and in a lane.
    assert torch.equal(torch.cat(Lanes(2, 2).map(fast, x.split(1))), got)


@openvino
@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        ((OpenVinoEncoder, "__call__", lambda _, x: x.flip(1)), "its cosine to float32 is"),
        ((OpenVinoEncoder, "__call__", lambda _, x: x * math.nan), "its cosine to float32 is nan"),
        ((OpenVinoEncoder, "compiled", lambda *_: 1 // 0), "it failed (ZeroDivisionError"),
        ((int8_tower, "why_unavailable", lambda: "it is not installed"), "it is not installed"),
    ],
)
def test_a_tower_that_fails_its_check_runs_in_torch(
    small_smolvlm, int8_seconds, monkeypatch, broken, reason
):
    monkeypatch.setattr(*broken)
    native = load(small_smolvlm, quantize="int8", warn=(warnings := []).append)
    [warning] = warnings
    assert warning.startswith(f"Not using int8_tower = openvino: {reason}")
    assert (native.provenance["quantize"], native.provenance["int8_tower"]) == ("int8", "torch")
    requests = mixed_requests(2)
    assert error(first_logits(native, requests), first_logits(load(small_smolvlm), requests)) < 0.15


def test_a_calibration_is_measured_once_and_again_if_damaged_or_outdated(
    stock_encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration, "_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(calibration, "_LEAST_CACHED", 0)
    (_, floats), samples = stock_encoder, torch.randn(3, 9, 144)
    measure, calls = static_int8.measure, []
    monkeypatch.setattr(static_int8, "measure", lambda *all: calls.append(1) or measure(*all))

    def is_measured():
        expected = vars(int8_tower.calibrate(floats, samples))
        calls.clear()
        got = vars(calibration.cached_calibration(floats, samples))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        return bool(calls)

    assert [is_measured(), is_measured()] == [True, False]
    [file] = (tmp_path / "cache").iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-50], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        file.write_bytes(damaged)
        assert [is_measured(), is_measured()] == [True, False]
    floats.blocks()[1].down.weight[3, 5] += 1
    assert is_measured()
    monkeypatch.setattr(calibration, "_folder", lambda: file)  # where nothing can be written
    assert [is_measured(), is_measured()] == [True, True]


UNWATCHED = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        print(event)
        raise OSError("this test has no network")
sys.addaudithook(refuse)
from caption_assets.engine.kernels import config, int8_tower
kernels = config.KernelConfig("cpu", None, report=lambda verdict: print(verdict.used))
int8_tower.probe_openvino(kernels)
print([name for name, module in sys.modules.items() if module and "openvino_telemetry" in name])
"""


@openvino
@pytest.mark.slow
def test_openvino_writes_nothing_at_home_and_calls_nobody(tmp_path):
    """With none of the variables that turn its telemetry off, such as CI."""
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-c", UNWATCHED], env=environment, text=True)
    assert (output.split(), list(tmp_path.iterdir())) == (["True", "[]"], [])


@pytest.fixture
def ada(monkeypatch):
    """Takes the CPU for a GPU. The product is a stand-in, behind the real one's checks."""
    real = torch._scaled_mm

    def scaled_mm(a, b, scale_a, scale_b, bias, **options):
        real(*(x if x is None else x.to("meta") for x in (a, b, scale_a, scale_b, bias)), **options)
        assert options["out_dtype"] == torch.bfloat16 and (bias is None or bias.itemsize == 2)
        y = a.float() @ b.float() * scale_a * scale_b
        return (y if bias is None else y + bias).bfloat16()

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    monkeypatch.setattr(selector, "require_quantize", lambda *_: None)
    monkeypatch.setattr(KernelSelector, "_offer_triton", lambda *_: None)


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_stays_close_to_float32(small, ada, family):
    requests = mixed_requests(2)
    expected = first_logits(load(small(family)), requests)
    unquantised, quantised = (
        error(first_logits(load(small(family), dtype="bfloat16", quantize=q), requests), expected)
        for q in ("none", "fp8")
    )
    assert 2 * unquantised < quantised < 0.3


def test_fp8_scales_each_token_and_output_and_leaves_odd_sizes_alone(ada):
    torch.manual_seed(0)
    kernels, sizes = (
        dataclasses.replace(BFLOAT16, quantize="fp8"),
        torch.logspace(-6, 6, 32)[:, None],
    )
    weight, x = kernels.place(torch.randn(2, 32, 64) * sizes)
    expected = F.linear(x.float(), weight.float())
    got = linear.Linear(kernels, weight)(x)
    assert 0.01 < error(got / sizes / sizes.T, expected / sizes / sizes.T) < 0.05
    x[0], x[1, 0], x[2, 0] = 0, math.inf, math.nan
    spoilt = linear.Linear(kernels, weight)(x)
    assert not spoilt[0].any() and spoilt[1:3].isnan().all() and torch.equal(spoilt[3:], got[3:])
    assert torch.equal(linear.Linear(kernels, weight[:31])(x[3:]), F.linear(x[3:], weight[:31]))


def test_fp8_never_reads_the_device():
    """On the meta device, whatever needs a tensor's values raises, as in a graph's capture."""
    meta = KernelConfig(torch.device("meta"), torch.bfloat16, quantize="fp8")
    layer = linear.Linear(meta, torch.ones(48, 32), torch.ones(48), gelu=True)
    assert layer(meta.place(torch.ones(2, 3, 32))).shape == (2, 3, 48)


def test_fp8_that_fails_its_check_is_refused(ada, monkeypatch):
    stand_in = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *all, **more: stand_in(*all, **more) * 1.2)
    with pytest.raises(UsageError, match=r"fp8 does not work .* off by 2\d.*--quantize none"):
        KernelSelector(BFLOAT16).choose("fp8")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("check", ["interpret", "compile"])
def test_the_fp8_kernel_agrees_with_torch_and_compiles_for_ada_and_hopper(check, tmp_path):
    more = {"TRITON_INTERPRET": str(int(check == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "caption_assets_tests.engine.fp8_checks", check]
    subprocess.run(command, env=os.environ | more, check=True)


@fp8_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_on_a_gpu_keeps_the_logits_and_the_graphs(small, family):
    requests = mixed_requests(12)
    native = load(small(family), "cuda", dtype="auto", quantize="fp8")  # with no warning
    assert (native.provenance["fp8_rounding"], native.provenance["decode"]) == ("triton", "graphs")
    assert error(first_logits(native, requests), first_logits(load(small(family)), requests)) < 0.3
    assert not any(result.error for result in by_id(native, requests).values())
