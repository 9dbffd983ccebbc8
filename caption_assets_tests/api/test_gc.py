import json

import pyarrow.parquet as pq
import pytest

from caption_assets_tests.support import inline
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.projects import project, table
from caption_assets_tests.support.sources import tar_bytes, write_files


@pytest.fixture
def history(cli, photos, control, monkeypatch):
    """Runs once more. An old size and prompt, two removals and a draft lie in the store."""

    def run():
        assert inline.run(cli.project, monkeypatch) == []
        return len(control.take("calls"))

    project(cli.project, photos, "old {label}", "[resize]\nsize = 20")
    run()
    project(cli.project, photos)
    run()
    for key in ("ant/0.jpg", "cat/1.jpg", "cat/2.jpg", "cat/3.jpg"):  # the last are a whole shard
        (photos / key).unlink()
    run()
    (cli.project / "store/merged/.left.tmp").write_bytes(bytes(1000))
    return run


def listed(cli, *flags):
    return {item["kind"]: item for item in json.loads(cli("gc", "--json", *flags).out)}


def test_it_lists_with_sizes_and_deletes_nothing(cli, history):
    before, found = cli.stamps("**/*"), listed(cli, "--removed")
    assert found.keys() == {"resized", "captions", "removed", "leftovers"}
    old = (cli.project / "store/resized" / found["resized"]["name"]).iterdir()
    assert found["resized"]["bytes"] == sum(file.stat().st_size for file in old)
    assert "old {label}" in found["captions"]["description"]
    assert f"--delete --captions {found['captions']['name']}" in cli("gc").out
    assert cli.stamps("**/*") == before


def test_old_captions_go_only_by_name_and_those_in_use_never(cli, history):
    expected = table(cli.project)
    cli("gc", "--delete")
    left = listed(cli)
    assert left.keys() == {"captions", "removed"}
    [(current,)] = table(cli.project, "select distinct fingerprint from captions")
    assert "not among" in cli("gc", "--delete", "--captions", current, code=2).err
    cli("gc", "--delete", "--captions", left["captions"]["name"])
    assert {file.parent.name for file in cli.stamps("captions/*/*")} == {current}
    cli("status")
    assert (history(), table(cli.project)) == (0, expected)


def test_the_pixels_of_removed_images_are_purged_and_no_others(cli, history):
    merged = cli.stamps("merged/*.parquet")
    cli("gc", "--delete", "--removed")
    rows = [row for f in cli.stamps("resized/*/*.parquet") for row in pq.read_table(f).to_pylist()]
    live = table(cli.project, "select image_id from images order by 1")
    assert sorted((row["image_id"],) for row in rows if row["image"]) == live
    assert listed(cli).keys() == {"captions"}
    assert history() == 0
    assert cli.stamps("merged/*.parquet") == merged


def test_a_container_has_one_listing_which_goes_with_it(cli, tmp_path, control, monkeypatch):
    monkeypatch.setattr("caption_assets.sources.packed._SMALL_IMAGES", 0)  # or these have none

    def pack(name, seed):
        write_files(tmp_path / "tars", {name: tar_bytes({"1.jpg": encode(picture(seed))})})
        inline.run(project(cli.project, tmp_path / "tars"), monkeypatch)

    for seed, name in enumerate(["a.tar", "a.tar", "b.tar"]):
        pack(name, seed)
    assert len(cli.stamps("listings/[!i]*")) == 2
    (tmp_path / "tars/a.tar").unlink()
    inline.run(cli.project, monkeypatch)
    project(cli.project, tmp_path / "tars", more="[select]\nlimit = 1")
    assert "leftovers" not in listed(cli)
    project(cli.project, tmp_path / "tars")
    cli("gc", "--delete")
    [kept] = cli.stamps("listings/[!i]*")
    assert pq.read_table(kept)["key"].to_pylist() == [b"b.tar/1.jpg"]


def test_removed_leaves_no_trace_of_an_image_in_the_database(cli, judged, tmp_path):
    rows = {f"{n:02}.jpg": ("A dog.", "A cat.") for n in range(12)}
    judged({**rows, "zz-private-name.jpg": ("A dog.", "A cat.")})
    assert b"zz-private-name" in (cli.project / "captions.duckdb").read_bytes()
    (tmp_path / "in/zz-private-name.jpg").unlink()
    judged(rows)
    cli("gc", "--delete", "--removed")
    assert b"zz-private-name" not in (cli.project / "captions.duckdb").read_bytes()
