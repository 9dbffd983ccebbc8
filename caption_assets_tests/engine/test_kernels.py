import itertools
import time
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from caption_assets.engine.kernels.attention import tile_attention
from caption_assets.engine.kernels.config import KernelConfig, choose_device
from caption_assets.engine.kernels.linear import Linear
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.engine.lanes import Lanes
from caption_assets.engine.sampling import Completion, SamplingParams, sample
from caption_assets.errors import UsageError
from caption_assets.system.prefetch import prefetch

PLAIN = KernelConfig(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("gelu", [False, True])
def test_the_chosen_linear_kernel_matches_the_plain_one(dtype, gelu):
    torch.manual_seed(0)
    (selector := KernelSelector(choose_device("cpu", dtype), pytest.fail)).choose()
    kernels = selector.kernels
    x, weight, bias = torch.randn(2, 7, 72), torch.randn(50, 72) / 8, torch.randn(50)
    fast = Linear(kernels, weight, bias, gelu=gelu)(kernels.place(x))
    tolerance = 1e-5 if dtype == "float32" else 0.05
    expected = F.linear(x, weight, bias)
    expected = F.gelu(expected, approximate="tanh") if gelu else expected
    assert (fast - expected).abs().max() < tolerance


@pytest.mark.parametrize("shape", [(1,), (2, 7), (300,)])
@pytest.mark.parametrize("outputs", [48, 49, 3 * 96, 6 * 320])  # the last two are cut into panels
@pytest.mark.parametrize("biased", [False, True])
def test_a_product_split_among_threads_is_the_same(monkeypatch, shape, outputs, biased):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    x, weight = torch.randn(*shape, 72), torch.randn(outputs, 72).bfloat16() / 8  # as published
    bias = torch.randn(outputs) if biased else None
    split = Linear(KernelConfig(PLAIN.device, PLAIN.dtype, linear="split"), weight, bias)
    torch.testing.assert_close(split(x), F.linear(x, weight.float(), bias))


def test_blocked_attention_matches_sdpa():
    torch.manual_seed(0)
    qkv = torch.randn(3, 25, 3, 5, 72)
    blocked = KernelConfig(PLAIN.device, PLAIN.dtype, tile_attention="blocked")
    torch.testing.assert_close(tile_attention(blocked, qkv), tile_attention(PLAIN, qkv))


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_dtype_follows_the_cpu(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert choose_device("cpu").dtype == dtype


def test_a_missing_device_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="--device auto"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1.0, 1, [0.1, 0.6, 0.3, 0]),
        (1.0, 0.8, [0, 2 / 3, 1 / 3, 0]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46, 0]),
        (1e-30, 1, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(temperature, top_p, expected):
    logits = torch.tensor([[0.1, 0.6, 0.3, 0.0]]).log().expand(4000, -1)
    params = SamplingParams(1, frozenset(), temperature, top_p)
    counts = Counter(sample(logits, [Completion([], params, seed) for seed in range(4000)]))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(expected[token] for token in counts)


def test_lanes_keep_order_and_leave_the_callers_threads_alone():
    before = torch.get_num_threads()
    results = Lanes(2, 2).map(lambda n: (n, torch.get_num_threads()), range(5))
    assert results == [(0, 1), (1, 1), (2, 1), (3, 1), (4, before)]


def test_prefetch_keeps_order_and_stays_bounded():
    pulled = []
    source = (pulled.append(n) or n for n in itertools.count())
    stream = prefetch(lambda n: n * 2, source, threads=3, depth=4)
    assert list(itertools.islice(stream, 10)) == list(range(0, 20, 2))
    time.sleep(0.1)
    assert len(pulled) <= 14
    stream.close()


@pytest.mark.parametrize("items", [[1, 0], (1 // n for n in (1, 0))], ids=["function", "source"])
def test_prefetch_raises_in_the_consumer(items):
    with pytest.raises(ZeroDivisionError):
        list(prefetch(lambda n: 1 // n, items, threads=2, depth=2))
