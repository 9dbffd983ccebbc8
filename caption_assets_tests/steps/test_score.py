"""Scores, and the tables that are made from them."""

import json

import pytest
import torch
import transformers
from PIL import Image, ImageEnhance
from skimage import data

from caption_assets import images
from caption_assets.backends.base import Placement, ToScore
from caption_assets.backends.scorer import SiglipScorer
from caption_assets.config.schema import CaptionerSettings, Config, Score
from caption_assets.project import Project
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import fakes
from caption_assets_tests.support.data import real_model
from caption_assets_tests.support.pictures import encode
from caption_assets_tests.support.sources import write_files

ROWS = {
    "0.jpg": ("A dog.", "The image shows a longer dog.", "alt dog"),
    "1.jpg": ("A wrong cat, at length.", "A cat."),
    "2.jpg": ("A wrong bird.", "", "alt bird"),
    "3.jpg": ("A wrong fish.", "I'm sorry, I can't.", "wrong alt"),
}
FINAL = "select key, chosen_from || ': ' || caption from final_captions"


def work(control):
    calls = control.take("scored")
    return sum(call["embedded"] for call in calls), sorted(t for c in calls for t in c["texts"])


def test_each_image_is_embedded_once_and_each_text_scored_once(cli, judged, control, tmp_path):
    judged(ROWS)
    assert work(control) == (4, sorted(text for row in ROWS.values() for text in row if text))
    for row in cli.sql("select caption, score from captions where caption ilike '%dog%'"):
        assert row["score"] == pytest.approx(0.1 + len(row["caption"]) / 1e4)
    scores = cli.pairs("select key, round(source_score, 1) from images")
    assert scores == {"0.jpg": 0.1, "1.jpg": None, "2.jpg": 0.1, "3.jpg": -0.1}

    (tmp_path / "in/0.jpg").rename(tmp_path / "in/9.jpg")
    renamed = {"9.jpg" if key == "0.jpg" else key: row for key, row in ROWS.items()}
    judged(renamed, "[flags]\nmismatch_below = -1")
    assert work(control) == (0, [])
    assert not cli.sql("from captions where 'mismatch' in flags")
    judged({**renamed, "1.jpg": ("A new cat.", "A cat.")})
    assert work(control) == (0, ["A new cat."])
    assert json.loads(cli("status", "--json").out)["next_run"] == []


def test_the_final_caption_is_the_best_clean_one_or_else_the_source_text(cli, judged):
    judged(ROWS)
    expected = {"0.jpg": "b: A longer dog.", "1.jpg": "b: A cat."}
    assert cli.pairs(FINAL) == expected
    assert cli.sql("select raw_caption from final_captions")[0]["raw_caption"] == ROWS["0.jpg"][1]
    judged(ROWS, "[final]\nuse_source_text = true\nstrip_openers = false")
    changed = {"0.jpg": f"b: {ROWS['0.jpg'][1]}", "2.jpg": "source_text: alt bird"}
    assert cli.pairs(FINAL) == expected | changed


def test_only_openers_are_stripped(cli, judged):
    texts = {
        "In this image, we can see two cows.": "Two cows.",
        "This is a photo of élan.": "Élan.",
        "The image of a saint hangs on a wall.": "The image of a saint hangs on a wall.",
        "In the photo booth, two laugh.": "In the photo booth, two laugh.",
        "This photo shows off a car.": "A car.",
        "The picture shows": "The picture shows",
    }
    judged({f"{n}.jpg": (text, "") for n, text in enumerate(texts)})
    assert cli.pairs("select raw_caption, caption from final_captions") == texts


def test_the_quality_tables(cli, judged):
    judged(
        {f"x/{n}.jpg": ("A dog.", f"A dog number {n}.") for n in range(10)} | ROWS,
        "[compute]\nprice_per_hour = 2",
    )
    a, b = cli.sql("from quality")
    assert (a["duplicate_rate"], a["mismatch_rate"]) == pytest.approx((11 / 14, 3 / 14))
    assert (a["vocabulary"], b["duplicate_rate"]) == (8, 0)
    assert a["cost"] == pytest.approx(2 * a["hours"])
    for table in ("quality_by_label", "quality_by_shard"):
        assert cli.pairs(f"select captioner, sum(ok) from {table} group by 1") == {"a": 14, "b": 14}
    assert cli.sql("from openers where captioner = 'b'")[0]["opener"] == "a dog number"
    [wins] = cli.sql("from win_rates where captioner = 'b'")
    assert (wins["images"], wins["win_rate"]) == (13, 1)
    assert (wins["low"], wins["high"]) == pytest.approx((0.772, 1), abs=1e-3)


def test_a_text_that_crashes_the_scorer_costs_one_image_its_scores(cli, judged, control):
    control.set(unscorable="cat")
    assert "1 images have no score, as it crashes the worker" in judged(ROWS, problems=3)[0]
    assert cli.sql("select key from captions group by 1 having count(score) = 0") == [
        {"key": "1.jpg"}
    ]
    control.set()
    judged(ROWS)


def test_copies_are_found_exact_and_near(cli, judged, tmp_path):
    cat, cup = Image.fromarray(data.chelsea()), Image.fromarray(data.coffee())
    files = {
        "cat.png": encode(cat, "PNG"),
        "cat_copy.png": encode(cat, "PNG"),
        "cat_small.jpg": encode(cat.resize((300, 200)), quality=60),
        "cup.jpg": encode(cup),
        "cup_bright.jpg": encode(ImageEnhance.Brightness(cup).enhance(1.05)),
        **{f"{c}.jpg": encode(Image.new("RGB", (64, 64), c)) for c in ("red", "blue")},
    }
    write_files(tmp_path / "in", files)
    judged(dict.fromkeys(files, ("A thing.", "")))
    found = """select d.key, kind || ' ' || i.key
        from duplicates d join images i on i.image_id = d.duplicate_of"""
    assert cli.pairs(found) == {
        "cat_copy.png": "exact cat.png",
        "cat_small.jpg": "near cat.png",
        "cup_bright.jpg": "near cup.jpg",
    }


def test_scoring_is_on_for_local_models_only(tmp_path):
    def scored(enabled=None, **captioner):
        config = Config(
            captioners=[CaptionerSettings(name="a", **captioner)], score=Score(enabled=enabled)
        )
        return Workspace(Project(tmp_path, config)).scorer is not None

    served = {"model": "m", "endpoint": "http://127.0.0.1:1/v1"}
    assert [scored(model="smolvlm2-256m"), scored(False, model="smolvlm2-256m")] == [True, False]
    assert [scored(**served), scored(True, **served)] == [False, True]


@pytest.mark.slow
@torch.inference_mode()
def test_scores_are_transformers_cosines_and_long_texts_go_by_sentence():
    folder, jpeg = real_model(Score().model), encode(Image.fromarray(data.chelsea()))
    short = ["A tabby cat's face, close up!", "A red </s bus.", "A cat sits still."]
    scorer = SiglipScorer(
        folder, CaptionerSettings(name="s", model="s"), Placement("cpu", threads=2)
    )
    [scored] = scorer.score([ToScore(0, jpeg, None, [*short, f"{short[2]} " * 30])])
    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        text=short, images=[images.decode(jpeg)], padding="max_length", return_tensors="pt"
    )
    out = transformers.AutoModel.from_pretrained(folder)(**inputs)
    searched = SiglipScorer.embed_texts(folder, short[:1])  # which streams its weights
    torch.testing.assert_close(torch.from_numpy(searched), out.text_embeds[:1], atol=1e-5, rtol=0)
    expected = (out.text_embeds @ out.image_embeds[0]).tolist()
    close = 1e-3 if scorer.provenance["dtype"] == "float32" else 1e-2
    assert scored.scores[::2] == pytest.approx(expected[::2], abs=close)
    assert scored.scores[3] == pytest.approx(expected[2], abs=close)
    assert scored.scores[1] < 0.03 < scored.scores[0]


@pytest.mark.slow
def test_a_real_run_scores_and_search_finds(cli, control, tmp_path):
    files = {
        f"{n}.jpg": encode(Image.fromarray(getattr(data, n)()))
        for n in ("chelsea", "coffee", "rocket")
    }
    source = write_files(tmp_path / "in", files)
    cli("prepare", source)
    assert "--score" in cli("search", "a cat", code=2).err
    ran = cli("run", "--model", fakes.SCRIPT, "--prompt", "say " + "A tabby cat."[::-1], "--score")
    assert "67% flagged" in ran.out
    assert "The check merged_captions:flagged_rate fails" in ran.err
    assert cli.pairs(FINAL) == {"chelsea.jpg": "script: A tabby cat."}
    found = json.loads(cli("search", "a cup of espresso", "--json", "--limit", 2).out)
    assert (len(found), found[0]["key"]) == (2, "coffee.jpg")
