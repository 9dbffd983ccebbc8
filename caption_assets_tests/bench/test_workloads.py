"""What each contender is asked, and the projects that `pipeline` runs."""

import io
import json
import math
import statistics
import subprocess

import pytest
import torch
from PIL import Image

from caption_assets import CaptionProject, Unavailable, UsageError
from caption_assets.bench import race, whole_run
from caption_assets.bench.contender import make_requests, measure
from caption_assets.bench.heat import Measurement
from caption_assets.bench.workloads import WORKLOADS
from caption_assets_tests.support import checkpoints, inline
from caption_assets_tests.support.projects import table
from caption_assets_tests.support.sources import write_files

PROJECT = """[resize]
size = 64
[[captioners]]
name = "one"
model = "smolvlm2-256m"
prompt = "Mine."
system_prompt = "Be brief."
stop_loops = true
[[captioners]]
name = "two"
model = "smolvlm2-256m"
system_prompt = "Be brief."
stop_loops = true
"""


@pytest.fixture
def heats(small_smolvlm, monkeypatch):
    """Each contender's trial and requests. None is run, and each is said to do 2 images/s."""
    seen = []

    def run_trials(trials, progress):
        seen.append({c: (t, make_requests(t, t.images)) for c, t in trials.items()})
        counts = dict.fromkeys(["load_seconds", "warm_up_seconds"], 1)
        counts |= {"images": 1, "prompt_tokens": 1, "output_tokens": 1, "matmul_flops": 1}
        kernels = {"attention": "sdpa", "packed_attention": "sdpa", "device": "cpu", "dtype": "x"}
        rest = {"images_per_second": 2, "provenance": kernels, "warnings": [], "captions": []}
        return {c: Measurement(name=t.name, **counts, **rest) for c, t in trials.items()}

    monkeypatch.setattr(race, "_random_model", lambda *_: small_smolvlm)
    monkeypatch.setattr(race, "run_trials", run_trials)
    return seen


def limits(requests):
    return [request.settings.max_new_tokens for request in requests]


def test_lengths_have_the_mean_and_the_cut_share_that_the_docs_give():
    short, long = (WORKLOADS[name].lengths.draw(100, 200) for name in ("short", "long"))
    assert statistics.mean(short) == pytest.approx(25, abs=0.3)
    assert statistics.stdev(map(math.log, short)) == pytest.approx(0.19, abs=0.01)
    assert short != sorted(short)
    assert long.count(200) == 86


@pytest.mark.parametrize(
    ("flags", "side", "prompts", "longest"),
    [
        ({}, 256, 1, range(25, 26)),
        ({"workload": "short"}, 256, 1, range(33, 45)),
        ({"workload": "long"}, 512, 1, range(200, 201)),
        ({"workload": "recipe", "resize": {"size": 32}, "max_new_tokens": 30}, 32, 3, [30]),
    ],
)
def test_contenders_get_the_same_requests(heats, tmp_path, flags, side, prompts, longest):
    project, model = CaptionProject(tmp_path / "none"), ["smolvlm2-256m"]
    [result] = project.bench(models=model, random_weights=True, images=34, quiet=True, **flags)
    [heat] = heats
    (a, _), (b, of_b), (_, of_c) = (heat[letter] for letter in "ABC")
    assert (a.settings.loader_workers, b.settings.loader_workers) == (None, 1)
    assert result.workload == flags.get("workload")
    assert [(r.image, r.prompt) for r in of_b] == [(r.image, r.prompt) for r in of_c]
    assert limits(of_b) == limits(of_c)
    assert max(limits(of_c)) in longest
    assert (len(set(limits(of_c))) > 3) == bool(flags)
    assert Image.open(io.BytesIO(of_c[0].image)).size == (side, side)
    assert len({r.prompt for r in of_c}) == prompts
    pictures = [r.image for r in of_c[::prompts]]
    assert [r.image for r in of_c] == [image for image in pictures for _ in range(prompts)]
    assert len(set(pictures)) == 34  # of 32 files
    assert ("O" in heat) == (prompts > 1)
    if prompts > 1:
        assert limits(heat["O"][1]) == limits(of_c[::prompts])


def test_generate_and_the_engine_are_measured_on_the_same_replies(heats, photos, tmp_path):
    flags = {"workload": "recipe", "images": 6, "dtype": "float32", "quiet": True}
    CaptionProject(tmp_path).bench(photos, models=["smolvlm2-256m"], random_weights=True, **flags)
    ready, threads = [], torch.get_num_threads()

    def measured(trial, _):
        files = map(str, sorted(photos.rglob("*.jpg")))  # the sample's are gone
        trial.images = [(next(files), questions) for _, questions in trial.images]
        trial.settings = trial.settings.model_copy(update={"loader_workers": None})
        return measure(trial, 0, ready.append)

    b, c, one = (measured(*heats[0][letter]) for letter in "BCO")
    torch.set_num_threads(threads)
    assert (b.images, c.images, len(c.captions)) == (6, 6, 18)
    assert (b.captions, b.output_tokens) == (c.captions, c.output_tokens)
    assert c.captions[::3] == one.captions
    assert b.idle_share > c.idle_share == 0
    assert one.flops_per_image < c.flops_per_image < 3 * one.flops_per_image
    assert all(each.expected_seconds > 0 for each in ready)


def test_a_warm_up_leaves_no_timed_picture_in_a_cache(heats, photos, tmp_path):
    CaptionProject(tmp_path).bench(photos, models=["smolvlm2-256m"], random_weights=True, images=2)
    trial, _ = heats[0]["C"]
    trial.images = [(str(photos / "ant/0.jpg"), trial.images[0][1])]
    passes = [make_requests(trial, trial.images, mark) for mark in (None, "warm-up", "phases")]
    assert len({Image.open(io.BytesIO(request.image)).tobytes() for [request] in passes}) == 3


def test_a_workload_wins_over_the_project_and_random_weights_drop_what_they_cannot_do(
    heats, cli, photos
):
    write_files(cli.project, {"captions.toml": PROJECT})
    ran = cli("bench", photos, "--random-weights", "--images", 1)
    assert "system_prompt is left out" in ran.err
    assert heats[0]["C"][1][0].prompt == "Mine."
    ran = cli("bench", photos, "--random-weights", "--images", 1, "--workload", "recipe")
    assert "prompts cost 1.00x the first alone" in ran.out
    assert len(heats) == 3  # the two captioners then do the same
    assert heats[2]["C"][1][0].prompt == WORKLOADS["recipe"].prompt
    asked = [r.settings for heat in heats for _, requests in heat.values() for r in requests]
    assert not any(each.system_prompt or each.stop_loops or each.first_sentence for each in asked)
    assert (cli.project / "captions.toml").read_text() == PROJECT


@pytest.mark.parametrize(
    "wrong", [{"workload": "medium"}, {"sweep": "gpus=1"}, {"sweep": {"gpus": 2}}, {"images": 0}]
)
def test_a_wrong_call_from_python_is_refused(tmp_path, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        CaptionProject(tmp_path).bench(random_weights=True, **wrong)


@pytest.mark.slow
def test_the_pipeline_captions_and_scores_the_engines_requests(
    heats, cli, photos, small_smolvlm, tmp_path, monkeypatch
):
    stored, seconds = [], [14.0, 10.0]

    def time_run(project):
        assert inline.run(project, monkeypatch) == []
        stored.append(table(project, "select prompt, output_tokens, score from captions"))
        return seconds.pop(0)

    scorer = checkpoints.save_siglip(tmp_path / "siglip", small_smolvlm)
    monkeypatch.setattr(whole_run, "_random_scorer", lambda _: scorer)
    monkeypatch.setattr(whole_run, "_time_run", time_run)
    flags = ["--model", "smolvlm2-256m", "--random-weights", "--prompt", "a {label}"]
    out = cli("bench", photos, *flags, "--workload", "recipe", "--pipeline", "--images", 5).out
    assert "fixed cost is 10.0 s" in out
    assert "1.000 images/s, which is 50% of the engine's rate" in out
    [(_, requests)], (whole, least) = heats[0].values(), stored
    assert sorted(prompt for prompt, _, _ in whole) == sorted(r.prompt for r in requests)
    assert {max(tokens for _, tokens, _ in whole)} == set(limits(requests))
    assert all(score is not None for _, _, score in whole)
    assert [tokens for _, tokens, _ in least] == [1] * 3


def test_a_run_that_is_mostly_fixed_cost_gives_no_rate():
    timing = whole_run.PipelineTiming.of([("a.jpg", [])] * 5, 10.5, 10.0, 2.0)
    assert (timing.images_per_second, timing.engine_share) == (None, None)


def test_a_timed_run_that_fails_says_why(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="The timed run failed: There is no project"):
        whole_run._time_run(tmp_path)
    reply = json.dumps({"failures": ["scores failed on shard 0"], "unfinished": 0}).encode()
    monkeypatch.setattr(
        subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, reply)
    )
    with pytest.raises(Unavailable, match="scores failed on shard 0"):
        whole_run._time_run(tmp_path)
