"""What a watching scan leaves for later."""

import os
import time

import pytest

from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import project


@pytest.fixture
def scan_at(tmp_path, photos, monkeypatch):
    """Gives each shard's live count."""
    more = "[schedule]\nsettle_seconds = 60\ngather_seconds = 600"
    folder = project(tmp_path / "project", photos, more=more, top="shard_size = 5")

    def at(seconds):
        monkeypatch.setattr(time, "time", lambda: 2e9 + seconds)
        scan(workspace := Workspace(Project.open(folder)), Progress(), patient=True)
        return [shard.live for shard in workspace.shards()]

    return at


def test_files_settle_and_then_gather(scan_at, photos):
    assert [scan_at(seconds) for seconds in (0, 59, 60)] == [[], [], [5, 5]]
    write_photos(photos, "dog/0.jpg")
    assert [scan_at(seconds) for seconds in (100, 599, 600)] == [[5, 5], [5, 5], [5, 5, 3]]


def test_a_file_that_keeps_changing_keeps_waiting_and_its_old_version_stays(scan_at, photos):
    scan_at(0)
    assert scan_at(600) == [5, 5, 2]
    for seconds in (1000, 2000, 3000):
        os.utime(photos / "ant/0.jpg", (seconds, seconds))
        assert scan_at(seconds) == [5, 5, 2]
    assert scan_at(3600) == [4, 5, 2, 1]
