import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_assets.config.schema import Flags
from caption_assets.steps.flags import with_flags
from caption_assets.store import schemas
from caption_assets_tests.support import inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import project, statuses

PROMPT = "The image shows a tench. Please come up with a short caption, one sentence only."
GOOD = "A man in a green hat holds a large fish beside a lake, while his dog watches from a boat."


def flags_of(caption, settings=None, score=None, label="tench", source_text=None, **row):
    row = {"status": "ok", "caption": caption, "prompt": PROMPT, "finish_reason": "stop", **row}
    rows = pa.Table.from_pylist([row], schemas.CAPTIONS)
    rows = rows.append_column("score", pa.array([score], pa.float64()))
    for name, value in (("label", label), ("source_text", source_text)):
        rows = rows.append_column(name, pa.array([value], pa.string()))
    return with_flags(rows, settings or Flags())["flags"][0].as_py()


@pytest.mark.parametrize(
    "caption",
    [
        GOOD,
        "A red car, a red bus, a red door and a red kite under a red sky.",
        'A shop sign reads "Sorry, we are closed".',
        "\"I'm sorry, I can't help it\" is written on a card.",
        "Sorry, we're closed sign on a glass door.",
        "I'm sorry written in icing on a cake.",
        "I can see a dog on a sofa.",
        "A very, very old tree.",
        "一只棕色的小狗在公园的草地上追着一个红色的球跑，旁边有两个孩子在长椅上看书。",  # noqa: RUF001
        "एक कुत्ता घास पर दौड़ रहा है और बच्चे खेल रहे हैं",
        "Un château d'eau près d'un étang.",
        "42",
        "A tench.",
        "1girl,long_hair,blue_hair,short_hair,blue_eyes,blue_dress,blue_sky,blue_ribbon",
        json.dumps({"caption": "A dog.", "things": {"animal": "dog", "toy": "ball"}}, indent=4),
    ],
)
def test_a_good_caption_has_no_flag(caption):
    assert flags_of(caption, score=0.1) == []


@pytest.mark.parametrize(
    ("caption", "flag"),
    [
        ("", "empty"),
        (" \n\u00a0", "empty"),
        (None, "empty"),
        ("a dog a dog a dog a dog", "repetition"),
        (f"{GOOD} {GOOD}", "repetition"),
        ("A kitchen with " + "a sink, a stove, " * 6, "repetition"),
        ("一只狗" * 15, "repetition"),
        ("I'm sorry, but I can't help with that.", "refusal"),
        ("I\u2019m unable to view images.", "refusal"),
        ("I cannot describe this image.", "refusal"),
        ("As an AI language model, I have no eyes.", "refusal"),
        ("!!!!", "garbage"),
        ("A d\ufffdg on a b\ufffdd", "garbage"),
        ("A dog <|im_end|>", "garbage"),
        ("1 2 3 4 5 6 7 8 9 10 11 12", "garbage"),
        ("The image shows a tench.", "prompt_echo"),
        (f"Sure! {PROMPT}", "prompt_echo"),
    ],
)
def test_a_bad_caption_has_its_flag_alone(caption, flag):
    assert flags_of(caption) == [flag]


@given(st.lists(st.sampled_from(["a", "dog", "runs"]), max_size=40))
def test_repetition_counts_the_runs_of_four_words_that_came_before(words):
    runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    again = len(runs) - len(set(runs))
    expected = again >= 16 or again >= max(2, 35 * len(runs) / 100)
    assert ("repetition" in flags_of(" ".join(words))) == expected


def test_the_flags_that_figures_decide():
    assert flags_of(GOOD, finish_reason="length") == ["truncated"]
    assert flags_of(GOOD, score=0.0) == ["mismatch"]
    assert flags_of(GOOD, Flags(mismatch_below=-1), score=0.0) == []
    long = f"{GOOD} Clouds drift over distant hills, and reeds sway along that muddy shore."
    assert [flags_of(long, output_tokens=n) for n in (76, 77)] == [[], ["too_long"]]
    assert flags_of(GOOD, output_tokens=999) == []  # hidden reasoning
    assert flags_of(GOOD, prompt=f"Improve this caption: {GOOD}", source_text=GOOD) == []
    assert flags_of(GOOD, Flags(token_window=20)) == ["too_long"]
    assert flags_of(long, Flags(token_window=0), output_tokens=999) == []
    assert flags_of(None, status="failed") == []


def test_a_captioner_that_writes_garbage_is_stopped(tmp_path, control, monkeypatch):
    source = write_photos(tmp_path / "in", *(f"ant/{n}.jpg" for n in range(120)))
    control.set(empty="ant")
    problems = inline.run(project(tmp_path / "a", source, top=""), monkeypatch)
    assert "100 of the last 100 captions are garbage" in problems[0]
    folder = project(tmp_path / "b", source, more="[checks]\nstop_on_garbage = false", top="")
    assert (inline.run(folder, monkeypatch), statuses(folder)) == ([], {"ok": 120})
