"""A source and a captioner that only wait, each alone and both together."""

import time

import pytest

from caption_assets import plugins
from caption_assets_tests.support import outside
from caption_assets_tests.support.projects import project, statuses

pytestmark = pytest.mark.acceptance
IMAGES, SECONDS = 2000, 0.015


def test_captioning_overlaps_with_reading(cli, control, tmp_path, figures, monkeypatch):
    source = f"{outside.__name__}:SlowSource"
    outside.install(tmp_path / "site", monkeypatch, plugins.SOURCES, slow=source)

    def seconds(name, reading, captioning):
        source = f"slow://{IMAGES}/{reading}"
        cli.project = project(tmp_path / name, source, "Say it", top="shard_size = 100")
        control.set(delay=captioning)
        started, process = time.monotonic(), cli.start("run")
        output = process.communicate()[0]
        assert process.returncode == 0, output
        assert statuses(cli.project) == {"ok": IMAGES}
        return time.monotonic() - started

    alone = min(seconds("source", SECONDS, 0), seconds("captioner", 0, SECONDS))
    ratio = seconds("both", SECONDS, SECONDS) / alone
    figures.at_most("A waiting source and captioner, against either alone", f"{ratio:.2f} times")
