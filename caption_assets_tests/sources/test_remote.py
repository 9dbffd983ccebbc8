"""What is fetched from a web server or S3, by counting it at the server."""

import io
import json
import os
import random
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_assets.api import gc
from caption_assets.api.configure import configure
from caption_assets.api.status import status
from caption_assets.config.overrides import Overrides
from caption_assets.config.schema import Config, Select, SourceSettings
from caption_assets.project import Project
from caption_assets.sources.streams import RangeFile
from caption_assets.sources.tree import Tree
from caption_assets.steps.progress import Progress
from caption_assets.steps.resize import resize_shard
from caption_assets.steps.scan.changes import compare
from caption_assets.steps.scan.sample import draw
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.hub import Hub
from caption_assets_tests.support.sources import (
    JPEGS,
    example,
    load,
    tar_bytes,
    tfrecord_bytes,
    zip_bytes,
)


def parquet_bytes(columns, **options):
    pq.write_table(pa.table(columns), out := io.BytesIO(), **options)
    return out.getvalue()


PACK = {
    "tar": tar_bytes,
    "tar.gz": lambda files: tar_bytes(files, "gz"),
    "zip": zip_bytes,
    "parquet": lambda files: parquet_bytes({"image": list(files.values())}, row_group_size=2),
    "tfrecord": lambda files: tfrecord_bytes(example({"image": data}) for data in files.values()),
}


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Hub() as server:
        yield server


def serve(web, kind="tar", count=40):
    """Containers of ten images, with a label for each container. Returns their URL and size."""
    rng = random.Random(0)
    files = {
        f"{number:02}.{kind}": PACK[kind](
            {f"c{number}/{n}.jpg": JPEGS[n] + rng.randbytes(30_000) for n in range(10)}
        )
        for number in range(count)
    }
    web.commit(files)
    return f"{web.url}/files/{{00..{count - 1}}}.{kind}", sum(map(len, files.values())) / count


def project(folder, path, annotations=None, **select):
    sources = [SourceSettings(name="s", path=path, annotations=annotations)]
    return Workspace(Project(folder, Config(sources=sources, select=Select(**select))))


class Notes(Progress):
    said = ""

    def note(self, text):
        self.said += f"{text}\n"


def prepare(folder, url=None, **select):
    """As the command does it, without Dagster and the tables. Returns the keys and the notes."""
    flags, notes = Overrides(source=url, sections={"select": select}), Notes()
    made = configure(folder, flags, notes.note, pin_models=False)
    [changes] = scan(Workspace(made), notes)
    workspace = Workspace(made)
    for shard in workspace.shards():
        if not workspace.files.exists(name := workspace.resized_file(shard)):
            resize_shard(workspace, shard)
        assert not workspace.files.footer(name)["rejected"]
    return [member.key for _, member in changes.incoming], notes.said


@pytest.mark.parametrize("kind", PACK)
def test_a_limit_fetches_a_few_containers_and_a_second_run_none(web, tmp_path, kind):
    url, size = serve(web, kind)
    keys, said = prepare(tmp_path, url, limit=4)
    assert (len(keys), len(web.sent)) == (4, 2)
    assert "listed 2 of its 40 containers; extrapolated by size, all hold about 400" in said
    assert web.served < 4.1 * size  # each is listed, and a compressed one is then read again
    web.reset_counts()
    found = status(Workspace(Project.open(tmp_path)))
    assert found.sources["files"]["unchanged"] == 4
    assert "listed 2 of its 40" in found.notes[0]
    assert prepare(tmp_path)[0] == []
    assert not web.sent


def test_lowering_a_limit_is_no_disappearance_and_no_limit_takes_all(web, tmp_path):
    url, _ = serve(web, count=12)
    counts = [
        scan(project(tmp_path, url, limit=limit, by_container=True), Progress())[0]
        for limit in (60, 1, 0)
    ]
    assert [(c.new, c.unchanged, c.removed) for c in counts] == [(60, 0, 0), (0, 1, 0), (119, 1, 0)]


def test_a_project_without_the_key_keeps_its_sample_of_all_images(web, tmp_path):
    url, _ = serve(web, count=12)
    config = f'[select]\nlimit = 4\n[[sources]]\nname = "s"\npath = "{url}"\n'
    (tmp_path / "captions.toml").write_text(config)
    keys, said = prepare(tmp_path)
    # As the first release drew it.
    assert keys == ["00.tar/c0/0.jpg", "04.tar/c4/4.jpg", "07.tar/c7/5.jpg", "08.tar/c8/0.jpg"]
    assert "With --by-container, a few are enough" in said


def test_a_stratified_sample_sees_every_label_and_says_what_that_costs(web, tmp_path):
    url, _ = serve(web, count=12)
    keys, said = prepare(tmp_path, url, limit=12, stratify=True)
    assert len({key.split("/")[1] for key in keys}) == 12
    assert "--stratify needs every label" in said


@pytest.mark.acceptance
def test_estimate_extrapolates_from_a_few_containers_and_says_so(cli, web, control, monkeypatch):
    inline.use(monkeypatch)
    url, size = serve(web)

    def estimate(*flags):
        ran = cli("estimate", url, "--model", fakes.MODEL, "--images", 4, "--json", *flags)
        assert "of its 40 containers; extrapolated by size" in ran.err
        found = json.loads(ran.out)
        return found["steps"][0]["images"], found["extrapolated"]

    assert estimate() == (400, True)
    assert web.served <= 3 * size
    assert estimate("--limit", 250) == (250, False)
    assert len(web.sent) == 3
    prepare(cli.project, url, limit=20)
    assert estimate("--limit", 0) == (380, True)


def test_an_estimate_for_a_stratified_limit_lists_only_a_few(web, tmp_path):
    url, _ = serve(web, count=12)
    [changes] = compare(project(tmp_path, url, limit=40, stratify=True), extrapolate=True)
    assert (len(web.sent), len(changes.incoming), changes.partial.total()) == (3, 10, 120)


def test_a_sample_of_containers_gets_its_text_from_a_list_that_is_fetched_once(web, tmp_path):
    url, _ = serve(web, count=12)
    rows = "".join(f"c{number}/{n}.jpg,{number} {n}\n" for number in range(12) for n in range(10))
    web.commit(web.revisions[web.main] | {"list.csv": f"path,caption\n{rows}"})
    workspace = project(tmp_path, url, f"{web.url}/files/list.csv", limit=4, by_container=True)
    [changes] = scan(workspace, Progress())
    scanned = [member for _, member in changes.incoming]
    drawn = [member for _, member, _ in draw(workspace, 4)]
    assert (len(scanned), len(drawn), web.gets["list.csv"]) == (4, 4, 1)
    for member in scanned + drawn:
        assert member.key.endswith("/c{}/{}.jpg".format(*member.source_text.split()))


def test_a_web_server_need_not_heed_ranges(web):
    url, _ = serve(web, count=2)
    web.ranges = False
    found = load(url)
    assert (len(found.data), found.errors) == (20, {})
    assert found.data["01.tar/c1/9.jpg"].startswith(JPEGS[9])


def meeting(parties):
    """A call that returns once so many threads are in it together, and at once from then on."""
    met, barrier = threading.Event(), threading.Barrier(parties, timeout=20)

    def wait():
        if not met.is_set():
            barrier.wait()
            met.set()

    return wait


def test_parquet_labels_are_fetched_side_by_side_and_once(web, tmp_path, monkeypatch):
    images = [JPEGS[n % 12] + os.urandom(30_000) for n in range(40)]
    columns = {"image": images, "label": list(map(str, range(40))), "text": ["Hi"] * 40}
    web.commit({"a.parquet": (data := parquet_bytes(columns, row_group_size=2))})
    block, together = RangeFile._block, meeting(4)

    def watched(*arguments):
        if threading.current_thread() is not threading.main_thread():
            together()
        return block(*arguments)

    monkeypatch.setattr(RangeFile, "_block", watched)
    [changes] = scan(project(tmp_path, f"{web.url}/files/a.parquet"), Progress())
    assert [member.label for _, member in changes.incoming] == columns["label"]
    assert web.gets["a.parquet"] < 30  # one for each of the 20 row groups, not one for each column
    assert web.served < len(data) / 4
    web.reset_counts()
    assert compare(project(tmp_path, f"{web.url}/files/a.parquet"))[0].unchanged == 40
    assert not web.gets


def test_sidecars_are_fetched_side_by_side_and_again_only_if_changed(bucket, tmp_path, monkeypatch):
    fs, calls = bucket
    fs.pipe({f"bucket/in/{n}.jpg": JPEGS[n] for n in range(8)})
    fs.pipe({f"bucket/in/{n}.txt": f"Text {n}".encode() for n in range(8)})
    fetch, together = Tree.fetch, meeting(4)

    def watched(tree, entry):
        if entry.name.endswith(".txt"):
            together()
        return fetch(tree, entry)

    monkeypatch.setattr(Tree, "fetch", watched)
    calls.clear()
    prepare(tmp_path, "s3://bucket/in")
    assert calls["GET"] == 16  # each file once, for the preview and the scan together

    fs.pipe("bucket/in/3.txt", b"Tixt 3")
    fs.rm_file("bucket/in/4.txt")
    for gets, texts in ((1, ["Tixt 3", None]), (0, [])):
        calls.clear()
        [changes] = scan(workspace := Workspace(Project.open(tmp_path)), Progress())
        assert (calls["GET"], [m.source_text for _, m in changes.incoming]) == (gets, texts)
        gc.delete(workspace, gc.find_garbage(workspace))


@pytest.mark.parametrize("path", ["", "/metadata.csv", "/list.parquet", "/packed"])
def test_an_unchanged_table_is_not_fetched_again(bucket, tmp_path, path):
    fs, calls = bucket
    files = {
        "": {"a.jpg": JPEGS[0], "metadata.csv": b"file_name,text\na.jpg,Hi\n"},
        "/list.parquet": {"a.jpg": JPEGS[0]}
        | {"list.parquet": parquet_bytes({"path": ["a.jpg"], "text": ["Hi"]})},
        "/packed": {"packed/0.tar": tar_bytes({"a.jpg": JPEGS[0], "a.txt": "Hi"})}
        | {"packed/0.parquet": parquet_bytes({"url": ["http://127.0.0.1/a.jpg"]})},
    }
    fs.pipe({f"bucket/in/{name}": data for name, data in files.get(path, files[""]).items()})
    [changes] = scan(project(tmp_path, f"s3://bucket/in{path}"), Progress())
    assert [member.source_text for _, member in changes.incoming] == ["Hi"]
    calls.clear()
    [changes] = compare(project(tmp_path, f"s3://bucket/in{path}"))
    assert (changes.unchanged, calls["GET"]) == (1, 0)


DATA = random.Random(0).randbytes(100_000)
SPANS = st.lists(st.tuples(st.integers(0, 101_000), st.integers(0, 30_000)), max_size=12)


@given(reads=SPANS, ahead=SPANS, read_ahead=st.booleans(), keep=st.booleans())
def test_ranges_give_the_files_own_bytes_however_they_are_read(reads, ahead, read_ahead, keep):
    kept, fetched = [] if keep else None, []

    def fetch(start, end):
        fetched.append((start, end))
        return DATA[start:end]

    for again in (False, True):
        fetched.clear()
        file = RangeFile(fetch, len(DATA), read_ahead, kept)
        file.prefetch((start, start + size) for start, size in ahead if not again)
        for start, size in reads:
            file.seek(start)
            assert file.read(size) == DATA[start : start + size]
    assert not (keep and fetched)
