"""`try` and `estimate`."""

import json

import pytest

from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos


@pytest.fixture(autouse=True)
def _inline(monkeypatch):
    inline.use(monkeypatch)


def test_try_loads_each_model_once_and_saves_nothing(cli, photos, control, tmp_path):
    flags = [photos, "--model", fakes.MODEL, "--model", fakes.OTHER_MODEL, "--images", 5]
    flags += ["--prompt", "<b>a {label}", "--prompt", "plain", "--out", page := tmp_path / "t.html"]
    cli("try", *flags)
    calls = control.take("calls")
    assert (len(control.read("loads")), len(calls)) == (2, 20)
    assert len({call["image"][-8:].lower() for call in calls}) == 5
    assert not cli.project.exists()
    text = page.read_text()
    assert text.count("<img") == 5
    assert "<b>a " not in text
    assert all(call["image"].replace("<", "&lt;").replace(">", "&gt;") in text for call in calls)

    cli("try", *flags)
    assert [c["image"] for c in control.read("calls")] == [c["image"] for c in calls]
    page.write_text("mine")
    assert "no page of ours" in cli("try", *flags, code=2).err


def test_a_model_that_fails_is_an_error_of_try(cli, photos, control, tmp_path):
    control.set(refuse="")
    ran = cli("try", photos, "--model", fakes.MODEL, "--out", tmp_path / "t.html", code=1)
    assert "the model said no" in ran.err


def test_estimate_prices_only_what_is_left(cli, echo_flags, photos, control):
    def estimate(*flags):
        return json.loads(cli("estimate", "--json", "--images", 4, *flags).out)

    assert [step["images"] for step in estimate(*echo_flags[:5])["steps"]] == [12, 12]
    assert not cli.project.exists()
    cli("run", *echo_flags)
    assert "Nothing is left" in cli("estimate").out
    write_photos(photos, "dog/0.jpg", "dog/1.jpg")
    found = estimate("--price-per-hour", 3, "--gpus", 4, "--prompt", "new")
    assert [step["images"] for step in found["steps"]] == [2, 14]
    assert found["cost"] == pytest.approx([12 * hours for hours in found["hours"]])
    assert 0 < found["hours"][0] < found["hours"][1] < found["hours"][2]
    assert "cost" in cli("estimate", "--price-per-hour", 3, "--images", 4).out
