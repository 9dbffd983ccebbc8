"""The real `datasets` and Hub client, in a process of their own, against a stand-in."""

import io
import os

import pytest

from caption_assets_tests.support.hub import Hub
from caption_assets_tests.support.sources import JPEGS, dataset, tar_bytes

pytestmark = pytest.mark.slow
CARD = b"""---
configs:
- config_name: tables
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- config_name: tars
  data_files:
  - {split: train, path: wds/*.tar}
---
"""
SIZE = 2_000_000


def parquet(images, labels):
    dataset(images, label=labels).to_parquet(out := io.BytesIO(), batch_size=2)
    return out.getvalue()


@pytest.fixture
def hub():
    with Hub() as server:
        files = {"README.md": CARD, "wds/0.tar": tar_bytes({"0.jpg": JPEGS[0], "0.txt": "Hi"})}
        large = [data + os.urandom(SIZE) for data in JPEGS]
        files["data/train-0.parquet"] = parquet(large, [0, 1, 2] * 4)
        files["data/test-0.parquet"] = parquet(JPEGS[:2], [-1, -1])
        server.commit(files)
        yield server
        server.shutdown()


@pytest.fixture
def prepare(cli, hub, tmp_path):
    def call(*words, code=0, **variables):
        clean = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        ours = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
        quiet = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        process = cli.start("prepare", *words, env=clean | ours | quiet | variables, cwd=tmp_path)
        output = process.communicate()[0]
        assert process.returncode == code, output
        assert "Traceback" not in output
        return output

    return call


def test_a_split_is_streamed_at_a_pinned_commit(cli, hub, prepare, tmp_path):
    out = prepare("owner/pets", "--subset", "tables", "--split", "train", "--limit", 1)
    assert f"commit {hub.main[:12]}" in out
    assert "found 12 images in Parquet files, and selected 1" in out
    assert hub.sent["data/train-0.parquet"] < 4 * SIZE  # one row group of six
    assert "data/test-0.parquet" not in hub.sent

    hub.commit({"README.md": CARD})
    prepare("--limit", 0)
    assert cli.pairs("select label, count(*) from images group by 1") == {
        "ant": 4,
        "bee": 4,
        "cat": 4,
    }
    assert sum(file.stat().st_size for file in (tmp_path / "hf").rglob("*")) < SIZE


def test_each_split_or_subset_is_a_source(cli, prepare):
    prepare("hf://datasets/owner/pets", "--config", "tables", "--split", "test")
    prepare("owner/pets", "--subset", "tars")
    assert cli.sql("select source, key, label, source_text from images order by all") == [
        {"source": "pets", "key": "data/test-0.parquet/0", "label": None, "source_text": None},
        {"source": "pets", "key": "data/test-0.parquet/1", "label": None, "source_text": None},
        {"source": "pets_2", "key": "wds/0.tar/0.jpg", "label": None, "source_text": "Hi"},
    ]


def test_what_is_left_open_is_explained(cli, hub, prepare):
    assert "--subset: tables, tars" in prepare("owner/pets", code=2)
    assert "--split: train, test" in prepare("owner/pets", "--subset", "tables", code=2)
    assert "If a folder was meant" in prepare("owner/pest", code=2)
    hub.token = "hf_test"
    assert "is gated" in (out := prepare("owner/pets", "--subset", "tars", code=2))
    assert "hf auth login" in out
    assert not cli.project.exists()
    assert "1 ok" in prepare("owner/pets", "--subset", "tars", HF_TOKEN=hub.token)
