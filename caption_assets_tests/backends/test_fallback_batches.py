"""The fallback's batches: rows with settings of their own, and the processes that prepare them."""

import dataclasses
import multiprocessing
import pickle
import subprocess
import sys

import psutil
import pytest
import torch

from caption_assets.backends.base import Request
from caption_assets.backends.fallback import loaders
from caption_assets.config.schema import CaptionerSettings
from caption_assets_tests.support.captioning import by_id, load, mixed_requests

VARIANTS = [
    {"max_new_tokens": 3},
    {"max_new_tokens": 20, "repetition_penalty": 1.5},
    {"max_new_tokens": 9, "temperature": 0.9, "top_p": 0.8},
    {"max_new_tokens": 9, "temperature": 2.0},
]


def test_rows_of_one_batch_follow_their_own_settings(small_smolvlm, monkeypatch):
    requests, expected = [], {}
    for index, variant in enumerate(VARIANTS):
        own = mixed_requests(8)[index :: len(VARIANTS)]
        expected |= by_id(load(small_smolvlm, engine="native", **variant), own)
        settings = CaptionerSettings(name="a", model="m", **variant)
        requests += [dataclasses.replace(request, settings=settings) for request in own]
    fallback = load(small_smolvlm, engine="transformers")
    sizes, generate = [], fallback.wrapper.model.generate
    monkeypatch.setattr(
        fallback.wrapper.model,
        "generate",
        lambda **given: sizes.append(len(given["input_ids"])) or generate(**given),
    )
    assert by_id(fallback, requests) == expected
    assert sizes == [8]
    assert len({result.output_tokens for result in expected.values()}) >= 3


@pytest.mark.acceptance
def test_loaders_change_no_result_and_their_death_loses_none(small_smolvlm, monkeypatch):
    requests = [*mixed_requests(11), Request(11, b"not a JPEG", "x")]
    expected = by_id(load(small_smolvlm, engine="transformers"), requests)
    before = set(multiprocessing.active_children())
    options = {"engine": "transformers", "batch_size": 4, "loader_workers": 2}
    fallback = load(small_smolvlm, warn=(said := []).append, **options)
    [loader, _] = set(multiprocessing.active_children()) - before
    here, kind = [], type(fallback.preprocessor)
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda own, batch: here.extend(batch) or call(own, batch))
    results = by_id(fallback, requests)
    assert "identify" in results.pop(11).error and expected.pop(11).error
    assert results == expected
    assert {request.id for request in here} == {8, 9, 10, 11}  # only the batch that failed

    loader.kill()
    loader.join()
    assert by_id(fallback, requests[:11]) == expected
    assert len(said) == 1 and "without loaders" in said[0]


def test_a_loader_sends_bytes_when_shared_memory_is_full(monkeypatch):
    def full(_):
        raise RuntimeError("unable to allocate shared memory")

    monkeypatch.setattr(loaders, "_preprocess", lambda _: {"x": torch.arange(3)}, raising=False)
    assert loaders._load([])["x"].is_shared()
    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    assert pickle.loads(loaders._load([]))["x"].tolist() == [0, 1, 2]


RANK = """import sys
from caption_assets_tests.support.captioning import load
captioner = load(sys.argv[1], engine="transformers", loader_workers=1)
print(captioner.provenance["loaders"], flush=True)
input()"""


@pytest.mark.acceptance
def test_loaders_end_when_their_rank_is_killed(small_smolvlm):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RANK, small_smolvlm], **pipes) as rank:
        assert rank.stdout.readline() == b"1\n"
        children = psutil.Process(rank.pid).children()
        rank.kill()
    _, left = psutil.wait_procs(children, timeout=20)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in left)
