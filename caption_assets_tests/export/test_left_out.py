"""Why images have no final caption, in the summaries of `run` and `export`."""

import re

import pytest

from caption_assets.api.progress import TerminalProgress
from caption_assets.api.run import summarize
from caption_assets.backends.base import Result
from caption_assets.cli.run import exit_code, print_summary
from caption_assets.project import Project
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.projects import scripted
from caption_assets_tests.support.sources import write_files

LONG, REFUSAL = "Over three tokens.", "I cannot help with that."
ROWS = {
    "fine.jpg": ("Ok.", LONG),
    "long.jpg": (LONG, LONG),
    "mixed.jpg": (LONG, REFUSAL),
    "excluded.jpg": (LONG, LONG),
}


class Detailed(fakes.Instant0):
    def caption(self, requests):
        text = " ".join(f"word{n}" for n in range(100))
        return (Result(request.id, text, "stop", 10, 120) for request in requests)


@pytest.fixture
def flagged(cli, judged, tmp_path):
    judged(ROWS, "[flags]\nmismatch_below = -1\ntoken_window = 3")
    write_files(tmp_path, {"edits.csv": "key,exclude\nexcluded.jpg,true"})
    cli("edit", tmp_path / "edits.csv")


def flag_counts(text):
    return {flag: int(count) for count, flag in re.findall(r"(?m)^ +(\d+) (\w+): ", text)}


def test_a_new_project_drops_no_caption_for_length(cli, photos, monkeypatch):
    inline.use(monkeypatch)
    ran = cli("run", photos, "--limit", 1, "--model", f"python:{__name__}:Detailed", "--no-score")
    assert "1 of the 1 have a final caption" in ran.out
    assert "flagged captions" not in ran.out


def test_both_summaries_count_each_flag_and_name_its_setting(cli, flagged, exporting, capfd):
    exporting()
    summary = summarize(Project.open(cli.project), TerminalProgress(), captions=True)
    assert exit_code(summary) == 0
    print_summary(summary, cli.project)
    for text in (exporting.ran.out, capfd.readouterr().out):
        assert "2 with only flagged captions" in text
        assert "1 excluded by an edit" in text
        assert flag_counts(text) == {"too_long": 2, "refusal": 1}
        assert "token_window = 3" in text
        assert "--keep-flagged" in text


def test_an_export_of_nothing_fails_and_says_why(flagged, exporting):
    assert not exporting("--captioner", "b", code=2).exists()
    assert "nothing to export" in exporting.ran.err
    assert flag_counts(exporting.ran.err) == {"too_long": 3, "refusal": 1}
    assert "token_window = 3" in exporting.ran.err


def test_only_the_chosen_captioners_flags_count(flagged, exporting):
    exporting("--captioner", "a")
    assert flag_counts(exporting.ran.out) == {"too_long": 2}


@pytest.mark.usefixtures("judged")
def test_an_image_that_was_never_captioned_can_count_as_excluded(cli, exporting, tmp_path):
    rows = {"a.jpg": ("An ant.", ""), "b.jpg": ("A bee.", "")}
    scripted(cli.project, tmp_path / "in", rows)
    cli("prepare")
    cli("edit", write_files(tmp_path, {"edits.csv": "key,exclude\nb.jpg,true"}) / "edits.csv")
    assert "1 of the 2 have a final caption\n  1 excluded by an edit\n\n" in cli("run").out
    assert cli.sql("from captions where key = 'b.jpg'") == []
    exporting()
    assert exporting.ran.out.splitlines()[1:] == ["  left out 1 excluded by an edit"]
