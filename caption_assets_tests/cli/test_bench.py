import itertools
import json
import os
import subprocess
import sys

import psutil
import pytest

from caption_assets.bench import heat, turns
from caption_assets_tests.support.commands import COMMAND

FLAGS = ["--dtype", "float32", "--max-new-tokens", 12, "--prompt", "a {label}"]


@pytest.fixture
def turns_taken(monkeypatch):
    """The contender of each turn."""
    taken, run_for = [], turns.Processes.run_for

    def noting(contender, seconds):
        taken.append(contender)
        return run_for(contender, seconds)

    monkeypatch.setattr(turns.Processes, "run_for", noting)
    monkeypatch.setattr(turns, "ROUND_SECONDS", 0.1)
    return taken


@pytest.fixture
def small_random(small_smolvlm, monkeypatch):
    """The flags for random weights, which are then those of a small model."""
    monkeypatch.setattr("caption_assets.bench.race._random_model", lambda *_: small_smolvlm)
    return ["--model", "smolvlm2-256m", "--random-weights"]


@pytest.mark.acceptance
def test_it_races_all_contenders_in_turns_and_saves_nothing(
    cli, photos, small_random, server, turns_taken, monkeypatch
):
    monkeypatch.setattr(heat, "_room_for_another", lambda _: True)
    flags = ["--dtype", "float32", "--prompt", "a {label}", "--workload", "recipe", *small_random]
    flags += ["--endpoint", server.url, "--quantize", "int8"]
    [race] = json.loads((ran := cli("bench", photos, *flags, "--images", 14, "--json")).out)
    a, b, c, d, o, e = race["contenders"].values()
    assert [m["images"] for m in (a, b, c, d, o, e)] == [3, 14, 14, 14, 14, 14]
    assert a["prompt_tokens"] > b["prompt_tokens"] == c["prompt_tokens"] > 3 * o["prompt_tokens"]
    assert b["captions"] == c["captions"]
    assert c["captions"][::3] == o["captions"]
    assert b["output_tokens"] == c["output_tokens"] < 3 * 25
    assert "wrote only" in ran.err  # a small model often ends its replies
    assert race["recipe_cost"] == pytest.approx(o["images_per_second"] / c["images_per_second"])
    assert b["idle_share"] > c["idle_share"] == 0
    assert all(m["phase_seconds"]["vision"] > 0 for m in (a, b, c))
    assert race["ratios"]["C/B"] == pytest.approx(c["images_per_second"] / b["images_per_second"])
    assert d["provenance"]["quantize"] == "int8" or d["warnings"]
    assert e["captions"][0].startswith("Seen: a ")
    assert (
        len({str(call["body"]) for call in server.calls}) == len(server.calls) == 3 * 15
    )  # of 12 photos
    assert server.calls[0]["body"]["model"] == "served"
    assert not cli.project.exists()

    one_round = [*(m["name"] for m in (a, b, c, d, o)), "matmul probe"]
    names = [contender.trial.name for contender in turns_taken]
    assert [name for name in names if name != "endpoint"][:12] == one_round * 2
    assert names.count("endpoint") == 1
    for m in (a, b, c, d, o):  # the others' turns are not on its clock
        own_seconds = turns_taken[names.index(m["name"])].seconds
        assert sum(m["phase_seconds"].values()) * m["images"] <= own_seconds
    assert [m["matmul_flops"] for m in (a, b, c, d, e)] == [race["matmul_flops"]] * 4 + [None]


@pytest.mark.acceptance
def test_contenders_that_do_not_fit_together_are_timed_apart(
    cli, photos, small_smolvlm, turns_taken, monkeypatch
):
    short = psutil.virtual_memory()._replace(available=100 << 20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: short)
    ran = cli("bench", photos, *FLAGS, "--model", small_smolvlm, "--images", 2, "--slow-images", 0)
    assert "no memory for C beside B" in ran.err
    contenders = (each for each in turns_taken if not each.trial.probe_seconds)
    assert len(list(itertools.groupby(contenders))) == 2
    assert "C/B = " in ran.out


@pytest.mark.slow
@pytest.mark.acceptance
def test_it_sweeps(cli, photos, small):
    sweeps = [f"--sweep={text}" for text in ("batch-size=2", "loader-workers=2", "gpus=2")]
    flags = [*FLAGS, "--model", small("moondream"), "--images", 3, "--slow-images", 0]
    out = cli("bench", photos, *flags, "--device", "cpu", *sweeps).out
    rows = [line.split()[:3] for line in out.splitlines() if line.startswith(("B ", "C "))]
    assert rows == [
        ["B", "batch-size", "2"],
        ["C", "batch-size", "2"],
        ["C", "loader-workers", "2"],
        ["C", "gpus", "2"],
    ]
    assert "best C/best B = " in out


@pytest.mark.acceptance
def test_random_weights_need_no_download_source_or_pipeline(tmp_path):
    for name in ("dagster", "duckdb", "datasets"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('only the model stack is here')")
    flags = ["--model", "smolvlm2-256m", "--random-weights", "--images", "1", "--slow-images", "0"]
    hub = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    ran = subprocess.run(
        [*COMMAND, "bench", *flags, "--json"],
        env={**os.environ, **hub, "PYTHONPATH": str(tmp_path)},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=sys.stderr,
        check=True,
    )
    [race] = json.loads(ran.stdout)
    assert [m["output_tokens"] for m in race["contenders"].values()] == [25, 25]
    assert race["contenders"]["C"]["flops_per_image"] == pytest.approx(240e9, rel=0.05)


@pytest.mark.acceptance
def test_a_whole_run_with_random_weights_needs_no_download(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    flags = ["--model", "smolvlm2-256m", "--random-weights", "--workload", "short"]
    out = cli("bench", *flags, "--pipeline", "--images", 2).out
    assert "A whole run of 2 images, with scoring, took" in out
    assert not cli.project.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sweep", "batch=4"], "batch-size=16,64"),
        (["--sweep", "gpus=0"], "Cannot sweep"),
        (["--model", "owner/name", "--random-weights"], "needs a preset"),
        (["--quantize", "int8", "--dtype", "float16", "--model", "smolvlm2-256m"], "int8"),
        (["--endpoint", "localhost:8000"], "base URL"),
        (["--workload", "medium"], "recipe"),
        (["--pipeline", "--sweep", "gpus=1"], "no --endpoint or --sweep"),
        (["--pipeline", "--images", 1], "Raise --images"),
    ],
)
def test_a_wrong_call_is_explained(cli, photos, words, message):
    assert message in cli("bench", photos, *words, code=2).err
