"""Source and store on a real S3 server."""

import json

import pytest

from caption_assets.store.files import Files
from caption_assets_tests.support import inline
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.projects import Notes, project, statuses, table
from caption_assets_tests.support.sources import tar_bytes

pytestmark = pytest.mark.slow


def test_a_run_on_s3_equals_one_on_disk(cli, bucket, photos, control, tmp_path, monkeypatch):
    fs, _ = bucket
    (photos / "ant/0.txt").write_text("a sidecar")
    (photos / "bee/empty é.jpg").touch()
    inline.run(on_disk := project(tmp_path / "disk", photos), monkeypatch)
    fs.put(str(photos), "bucket/photos", recursive=True)
    project(cli.project, "s3://bucket/photos", top='shard_size = 3\nstore = "s3://bucket/store"')
    cli("run")
    assert table(cli.project) == table(on_disk)
    assert not (cli.project / "store").exists()
    assert not fs.find("bucket/store/chunks")

    control.take("calls")
    fs.pipe("bucket/photos/ant/1.jpg", encode(picture(1)))
    fs.rm_file("bucket/photos/cat/0.jpg")
    [damaged] = fs.glob("bucket/store/captions/*/000001.parquet")
    fs.pipe(damaged, fs.cat(damaged)[:100])
    assert inline.run(cli.project, monkeypatch, progress=(notes := Notes())) == []
    assert f"s3://{damaged} is damaged" in notes.text
    assert (len(control.read("calls")), statuses(cli.project)) == (4, {"ok": 11})
    deleted = json.loads(cli("gc", "--delete", "--removed", "--json").out)
    assert [item["kind"] for item in deleted] == ["leftovers", "removed"]
    cli("status")


@pytest.mark.parametrize("layout", ["folders", "tars"])
@pytest.mark.acceptance
def test_listing_calls_do_not_grow_with_the_shards(
    cli, bucket, control, tmp_path, monkeypatch, layout
):
    fs, calls = bucket
    counts = []
    for shards in (2, 10):
        for shard in range(shards):
            files = {f"{shard}/{n}.jpg": encode(picture(3 * shard + n)) for n in range(3)}
            files = {f"{shard}.tar": tar_bytes(files)} if layout == "tars" else files
            fs.pipe({f"bucket/in{shards}/{name}": data for name, data in files.items()})
        top = f'shard_size = 3\nstore = "s3://bucket/store{shards}"'
        cli.project = project(tmp_path / str(shards), f"s3://bucket/in{shards}", top=top)
        calls.clear()
        assert inline.run(cli.project, monkeypatch) == inline.run(cli.project, monkeypatch) == []
        cli("status")
        counts.append(calls["LIST"])
        assert statuses(cli.project) == {"ok": 3 * shards}
    assert 0 < counts[0] == counts[1]


def test_a_file_is_created_only_once(bucket):
    files = Files("s3://bucket/store")
    files.create_json("scans/1.json", "first")
    with pytest.raises(FileExistsError):
        files.create_json("scans/1.json", "second")


def test_a_server_that_does_not_answer_is_a_clear_error(cli, bucket, photos, port, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        project(cli.project, photos, top='store = "s3://bucket/store"')
        process = cli.start("run")
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 2
    assert "Cannot read the store at s3://bucket/store" in output


def test_each_loose_image_is_one_request_and_a_marker_hides_no_folder(
    bucket, photos, control, tmp_path, monkeypatch
):
    fs, calls = bucket
    fs.put(str(photos), "bucket/photos", recursive=True)
    fs.pipe("bucket/photos/ant", b"")
    calls.clear()
    inline.run(folder := project(tmp_path / "project", "s3://bucket/photos"), monkeypatch)
    assert (statuses(folder), calls["GET"]) == ({"ok": 12}, 12)
    assert calls["HEAD"] < 6


@pytest.mark.parametrize("flags", [(), ("--labels", "s3://bucket/labels.txt")])
def test_missing_keys_are_a_clear_error(cli, bucket, photos, tmp_path, monkeypatch, flags):
    with monkeypatch.context() as patch:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.delenv(name)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        type(bucket[0]).clear_instance_cache()
        source = photos if flags else "s3://bucket/photos"
        assert "locate credentials" in cli("prepare", source, *flags, code=2).err
