"""Captioners that share a model run in one launch, and stay separate in all else."""

import itertools
import json
import random
import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest

from caption_assets.backends import load
from caption_assets.execution.launcher import LocalLauncher
from caption_assets.execution.worker import caption, committer, feed
from caption_assets.execution.worker.job import WorkQueue
from caption_assets.steps import faults
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import Notes, table
from caption_assets_tests.support.sources import write_files

COUNTS = "select captioner || ' ' || status, count(*) from captions group by 1"
CAPTIONS = "select captioner, key, caption from captions order by all"
THREE = {
    "a": {"prompt": "one {label}", "max_new_tokens": 5},
    "b": {"prompt": "two {label}", "max_new_tokens": 6},
    "c": {"prompt": "three {label}", "max_new_tokens": 7},
}


@pytest.fixture
def configure(cli, photos, small_smolvlm):
    def write(captioners, compute=""):
        text = f'shard_size = 4\n[[sources]]\nname = "s"\npath = "{photos}"\n'
        text += f"[score]\nenabled = false\n[compute]\nretry_seconds = 0\n{compute}\n"
        for name, own in captioners.items():
            keys = {"name": name, "model": str(small_smolvlm), "check": False, **own}
            keys["dtype"] = "float32"  # in bfloat16, a reply may depend on its batch
            text += "[[captioners]]\n" + "".join(
                f"{k} = {json.dumps(v)}\n" for k, v in keys.items()
            )
        return write_files(cli.project, {"captions.toml": text})

    return write


@pytest.fixture
def run(cli, control, monkeypatch):
    """With a fake engine. Gives the problems, the count of loads, and the replies in order."""
    monkeypatch.setitem(load.ENGINES, "native", f"{fakes.__name__}:SharedEcho")
    inline.use(monkeypatch)

    def once(**options):
        problems = inline.run(cli.project, monkeypatch, **options)
        return problems, len(control.take("loads")), [c["image"] for c in control.take("calls")]

    return once


def looks(replies):
    """For each run of neighbouring requests about one picture, how long it is."""
    return [len(list(same)) for _, same in itertools.groupby(replies, lambda text: text[-8:])]


def test_a_pictures_requests_come_side_by_side_whatever_each_lacks(configure, run, photos, control):
    folder = configure({"a": THREE["a"]})
    run()
    write_photos(photos, "dog/0.jpg", "dog/1.jpg")
    control.set(refuse="two bee")
    configure({name: THREE[name] for name in "ab"})
    problems, loads, replies = run()
    assert problems[0].startswith("Shard 000001, b: 4 of 4 images failed")
    assert (loads, looks(replies)) == (1, [1] * 12 + [2] * 2)

    control.set()
    configure(THREE)
    problems, loads, replies = run()
    assert (problems, loads, looks(replies)) == ([], 1, [1] * 4 + [2] * 4 + [1] * 6)
    said = "select captioner, caption[:-10], count(*) from captions where key ^@ 'bee' group by all"
    assert set(table(folder, said)) == {
        ("a", "5 one bee", 4),
        ("b", "6 two bee", 4),
        ("c", "7 three bee", 4),
    }
    assert run() == ([], 0, [])


def test_only_the_same_weights_loaded_alike_share_a_launch(configure, run, small_smolvlm, tmp_path):
    copy = shutil.copytree(small_smolvlm, tmp_path / "copy")
    tuned = shutil.copytree(small_smolvlm, tmp_path / "tuned")
    (tuned / "notes.txt").write_text("so that it has another version")
    own = {
        "a": {},
        "tiled": {"tiling": True},
        "tuned": {"model": str(tuned)},
        "gone": {"model": str(tmp_path / "gone")},
        "copy": {"model": str(copy), "temperature": 0.5, "pixel_budget": 1000},  # which it ignores
        "echo": {"model": fakes.MODEL},
        "echo2": {"model": fakes.MODEL},
    }
    configure({name: {"prompt": name, **keys} for name, keys in own.items()})
    problems, loads, _ = run(progress=(notes := Notes()))
    assert "gone does not exist" in problems[0]
    loaded = [line.partition(":")[0] for line in notes.text.splitlines() if ": loaded" in line]
    assert (loads, loaded) == (5, ["a, copy", "tiled", "tuned", "echo", "echo2"])


def test_identical_requests_of_two_captioners_are_one_call(configure, run, photos):
    shutil.copy(photos / "ant/0.jpg", photos / "bee/copy.jpg")
    folder = configure(
        {
            "a": {"prompt": "a {label}"},
            "bee": {"prompt": "a bee"},
            "twin": {"prompt": "a {label}"},
            "brief": {"prompt": "a bee", "max_new_tokens": 9},
        }
    )
    problems, loads, replies = run()
    assert (problems, loads, len(replies)) == ([], 1, 13 + 7 + 12)
    assert len(set(replies)) == len(replies)
    rows = table(folder, "select prompt, caption from captions")
    assert len(rows) == 4 * 13
    assert all(prompt in caption for prompt, caption in rows)


@pytest.mark.parametrize(
    ("rule", "victim", "said", "loads"),
    [
        ("unfit", "a", "a is unfit", 1),
        ("babble", "c", "c was shown a red circle", 1),
        ("trip", "b", "the template tripped", 1),
        (
            "unloadable",
            "a",
            "it does not load like that",
            2,
        ),  # the model is loaded with its settings
        ("break_with", "a", "these settings are cursed", None),
        ("refuse", "a", "3 of the last 3 images failed", 1),
        ("empty", "b", "3 of the last 3 captions are garbage", 1),
        ("crash", "b", "the fault is hardly theirs", None),
    ],
)
def test_a_captioner_stops_alone(configure, run, control, monkeypatch, rule, victim, said, loads):
    monkeypatch.setattr(feed, "_LEAST", 3)
    monkeypatch.setattr(faults, "MOST_ISOLATED", 3)
    if rule == "empty":  # so the shards come in order, and the ants before the bee that waits
        configure({"first": {"model": fakes.OTHER_MODEL}})
        run()
    folder = configure(
        {n: {"check": True, **keys} for n, keys in THREE.items()}, "max_attempts = 1"
    )
    rules = {rule: THREE[victim]["prompt"].split()[0]}
    if rule == "empty":  # the parent judges garbage, so the model waits until the rank is told
        drop, rules["wait"] = WorkQueue.drop, "one bee"
        monkeypatch.setattr(WorkQueue, "drop", lambda *a: (drop(*a), control.set()))
        monkeypatch.setattr(committer, "INTERVAL_SECONDS", 0.05)
    control.set(**rules)
    problems, loaded, replies = run()
    assert said in "".join(problem for problem in problems if f", {victim}: " in problem)
    counts, others = dict(table(folder, COUNTS)), THREE.keys() - {victim}
    assert [counts[f"{name} ok"] for name in others] == [12, 12]
    assert counts[f"{victim} pending"] > 0
    assert not any(f", {name}: " in problem for name in others for problem in problems)
    assert loads in (None, loaded)
    assert len(set(replies)) == len(replies)

    if rule == "empty":  # where rows of the stopped captioner were still being committed
        problems, _, replies = run()
        assert (problems, len(replies)) == ([], counts[f"{victim} pending"])


def test_an_engine_that_gives_up_over_one_captioner_stops_that_one(configure, run, photos, control):
    configure({"a": THREE["a"]})
    run()
    write_photos(photos, "dog/0.jpg")
    folder = configure({name: THREE[name] for name in "ab"})
    control.set(exhaust="two")
    assert "b: it is out of memory again" in run()[0][0]
    assert dict(table(folder, COUNTS)) == {"a ok": 13, "b failed": 1, "b pending": 12}


def test_a_crash_fails_one_captioners_image_on_two_nodes(
    configure, run, photos, control, monkeypatch
):
    monkeypatch.setattr(LocalLauncher, "nodes", 2)
    write_photos(photos, "asp/0.jpg")
    folder = configure(THREE)
    control.set(crash="two asp", hold=5)
    problems, _, replies = run()
    assert "b: 1 of 4 images failed, as asp/0.jpg: it crashes the worker" in problems[0]
    assert dict(table(folder, COUNTS)) == {"a ok": 13, "b ok": 12, "b failed": 1, "c ok": 13}
    assert len(replies) == 38


def test_interrupted_runs_lose_nothing_and_ask_nothing_that_is_stored(configure, run, cli):
    configure(THREE)
    assert run()[0] == []
    expected, rng, resumed = table(cli.project, CAPTIONS), random.Random(1), 0
    for area in ("captions", "merged"):
        shutil.rmtree(cli.project / "store" / area)
    problems = None
    while problems is None:
        files = cli.project.glob("store/c[ah]*/**/*.parquet")  # captions and chunks
        stored = {text for file in files for text in pq.read_table(file)["caption"].to_pylist()}
        problems, _, replies = run(interrupt=rng)
        assert stored.isdisjoint(replies)
        resumed += bool(stored and replies)
    assert (problems, table(cli.project, CAPTIONS)) == ([], expected)
    assert resumed


def test_a_redo_runs_alone_though_others_have_work_for_its_model(configure, run, cli, control):
    configure({"a": THREE["a"]})
    run()
    configure(THREE)
    cli("redo", "--where", "key like 'ant%'", "--prompt", "again")
    assert [call["prompt"] for call in control.read("calls")] == ["again"] * 4


def test_try_and_estimate_load_once_and_look_once(configure, run, cli, photos, control, tmp_path):
    configure(THREE)
    prompts = ["--prompt", "x {label}", "--prompt", "y"]
    tried = json.loads(cli("try", "--images", 6, *prompts, "--json", "--out", tmp_path / "t").out)
    assert len(control.take("loads")) == 1
    assert looks(call["image"] for call in control.take("calls")) == [6] * 6
    for column in tried["columns"]:
        for row in column["captions"]:
            prompt = column["prompt"].format(label=row["key"][:3])
            assert row["caption"][:-9] == f"{THREE[column['captioner']]['max_new_tokens']} {prompt}"

    configure({"a": THREE["a"]})
    run()
    write_photos(photos, *(f"dog/{n}.jpg" for n in range(4)))
    configure(THREE)
    steps = json.loads(cli("estimate", "--json", "--images", 8).out)["steps"][1:]
    assert [(step["images"], step["load_seconds"] > 0) for step in steps] == [
        (4, True),
        (16, False),
        (16, False),
    ]
    assert Counter(looks(call["image"] for call in control.take("calls"))) == {3: 2, 2: 6}


def test_the_real_engine_encodes_each_picture_once(configure, monkeypatch):
    counters, real = [], caption.engine_stats
    monkeypatch.setattr(caption, "engine_stats", lambda m: counters.append(real(m)) or counters[-1])
    assert inline.run(folder := configure(THREE), monkeypatch) == []
    assert dict(table(folder, COUNTS)) == {"a ok": 12, "b ok": 12, "c ok": 12}
    assert counters[-1].pictures == 12


@pytest.mark.slow
def test_real_ranks_load_once_and_write_what_separate_runs_do(configure, cli, monkeypatch, photos):
    own = {
        "a": {"prompt": "a {label}", "max_new_tokens": 4},
        "b": {"prompt": "Say more", "max_new_tokens": 9, "temperature": 0.8, "seed": 3},
        "c": {"prompt": "{label}" * 5, "max_new_tokens": 5, "max_prompt_chars": 45},
    }
    write_photos(photos, "dragonflies/0.jpg")  # too long a prompt for c
    separate = []
    for name, keys in own.items():
        inline.run(folder := configure({name: keys}), monkeypatch)
        separate += table(folder, CAPTIONS)
    shutil.rmtree(folder)
    assert len({caption for *_, caption in separate}) > 20

    configure(own | {"d": {"system_prompt": "This model's template has none."}}, "workers = 2")
    said = cli("run", code=2).err
    assert table(folder, CAPTIONS)[: len(separate)] == separate
    assert "c failed on shard 000003: 1 of 1 images failed" in said
    assert "d failed on shard 000000 and 3 more: The model's chat template has no system" in said
    counts = {"a ok": 13, "b ok": 13, "c ok": 12, "c failed": 1, "d pending": 13}
    assert dict(table(folder, COUNTS)) == counts
    [log] = folder.glob("logs/*-[abcd].log")
    assert log.read_text().count(": loaded ") == 2
    assert all(f"Captioning with {name}: 13/13" in said for name in own)


def test_a_chain_on_one_model_loads_it_once(configure, run):
    folder = configure({"a": THREE["a"], "b": {"prompt": "then {captions.a}"}})
    assert run()[:2] == ([], 1)
    assert dict(table(folder, COUNTS)) == {"a ok": 12, "b ok": 12}


def test_a_chain_through_another_model_waits_for_its_turn(configure, run):
    middle = {"model": fakes.OTHER_MODEL, "prompt": "then {captions.a}"}
    folder = configure({"a": THREE["a"], "b": middle, "c": {"prompt": "last {captions.b}"}})
    assert run()[:2] == ([], 3)
    assert dict(table(folder, COUNTS)) == {"a ok": 12, "b ok": 12, "c ok": 12}
