"""How soon `review` answers in a project of ImageNet's size. REVIEW_IMAGES sets another.

One shard goes through a real run. Its resized file, its embeddings and its rows of the tables are
then repeated under other ids, which takes a minute where a run would take half an hour.
"""

import hashlib
import os
import random
import statistics
import threading
import time

import duckdb
import httpx
import numpy as np
import psutil
import pyarrow as pa
import pytest

from caption_assets.config.schema import Score
from caption_assets.project import Project
from caption_assets.steps.workspace import Workspace
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import Shard, shard_key
from caption_assets.tables import build
from caption_assets_tests.acceptance.test_small_changes import write_tar
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.data import real_model
from caption_assets_tests.support.review import serving
from caption_assets_tests.support.sources import write_files

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("two_cores")]
DOCUMENTED = 1_300_000
IMAGES = int(os.environ.get("REVIEW_IMAGES", DOCUMENTED))
SHARD_IMAGES, EDITS, REPEATS = 2000, 1000, 3
PAGES = {
    "The first page": {},
    "A page by flag, the lowest score first": {"flag": "truncated", "sort": "worst"},
    "A page by disagreement": {"sort": "disagreement"},
    "A page by label": {"label": "label 7"},
    "A page by words": {"words": "branch ab"},
    "A page by SQL on `images`": {"where": "sharpness > 10 and key like '%7.jpg'"},
    "A page by SQL on the final caption": {"where": "score < 0.1 and caption like '%ab%'"},
}
SEARCHES = ("A search by meaning", "A search by likeness")
SAVE = "A save"
LIMITS = {**dict.fromkeys(PAGES, 0.5), **dict.fromkeys(SEARCHES, 2), SAVE: 0.2}
NEW_ID = "md5(copy || image_id) as image_id, copy || '/' || key as key"
NEW_TEXT = "replace({0}, 'small', md5(copy || image_id)[:8]) as {0}"
NEW_SCORE = "hash(copy, score, image_id) % 2000 / 1e4 as score"
COPIES = {
    "images": f"{NEW_ID}, format('{{:06d}}', copy) as shard, 'label ' || copy as label, "
    "md5(copy || content_hash) || md5(content_hash) as content_hash, null as duplicate_of",
    "captions": f"{NEW_ID}, {NEW_TEXT.format('caption')}, {NEW_SCORE}, "
    "if(hash(copy, image_id) % 20 = 0, ['truncated'], []) as flags",
    "final_captions": f"{NEW_ID}, {NEW_TEXT.format('caption')}, "
    f"{NEW_TEXT.format('raw_caption')}, {NEW_SCORE}",
}


def write_project(folder, monkeypatch):
    write_tar(folder / "in", "0000", SHARD_IMAGES)
    text = f'[[sources]]\nname = "s"\npath = "{folder}/in"\n'
    text += f'[score]\nenabled = true\nmodel = "python:{fakes.__name__}:WideScorer"\n'
    for number in range(3):
        text += f'[[captioners]]\nname = "c{number}"\nprompt = "Caption {number}"\n'
        text += f'model = "python:{fakes.__name__}:Instant0"\n'
    project = write_files(folder / "project", {"captions.toml": text})
    assert inline.run(project, monkeypatch) == []

    workspace = Workspace(Project.open(project))
    files, [first] = workspace.files, workspace.shards()
    resized = files.read_table(workspace.resized_file(first))
    scores = files.read_table(workspace.scores(first).file, ["image_id", "embedding"])
    vectors = np.frombuffer(b"".join(scores["embedding"].to_pylist()), np.float16)
    shards = [Shard(shard_key(n), "s", SHARD_IMAGES) for n in range(1, IMAGES // SHARD_IMAGES)]
    for copy, shard in enumerate(shards, 1):
        ids = [
            hashlib.md5(f"{copy}{id}".encode()).hexdigest()
            for id in resized["image_id"].to_pylist()
        ]
        with files.table_writer(workspace.resized_file(shard), resized.schema, {}) as writer:
            writer.write_table(resized.set_column(0, "image_id", [ids]), RESIZED_GROUP_ROWS)
        turned = np.roll(vectors.reshape(SHARD_IMAGES, -1), copy, axis=1)
        embeddings = pa.table({"image_id": ids, "embedding": [row.tobytes() for row in turned]})
        files.write_table(workspace.scores(shard).file, embeddings, {})
    workspace.store.commit_scan(shards, {}, {"dropped": [], "sources": {}})
    with duckdb.connect(project / "captions.duckdb") as database:
        for name, columns in COPIES.items():
            database.execute(
                f"insert into {name} select {name}.* replace ({columns}) "
                f"from range(1, {len(shards) + 1}) copies(copy), {name}"
            )
        database.execute(f"comment on table quality is '{build._inputs(workspace)}'")
    return project


class Client:
    def __init__(self, port):
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def call(self, name, **arguments):
        """Its seconds, and its result."""
        started = time.monotonic()
        reply = self.http.post(f"/api/{name}", json=arguments)
        assert reply.status_code == 200, reply.text
        return time.monotonic() - started, reply.json()

    def measure(self, ids):
        """The least seconds of a few tries. No list is asked for by its name, so none is reused."""
        views = PAGES | dict(zip(SEARCHES, [{"meaning": "a bus"}, {"like": ids[0]}], strict=True))
        seconds = {}
        for row, view in views.items():
            tries = [self.call("find", view=view) for _ in range(REPEATS)]
            assert len(tries[0][1]["cards"]) == 60, row
            seconds[row] = min(each for each, _ in tries)
        assert tries[0][1]["cards"][0]["image_id"] == ids[0]
        seconds["One image, with all its texts"] = min(
            self.call("image", image_id=id)[0] for id in ids[:REPEATS]
        )
        return seconds


def watch_memory(process, peaks):
    while process.poll() is None:
        try:
            family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            peaks.append(sum(member.memory_info().rss for member in family))
        except psutil.Error:
            pass
        time.sleep(0.1)


def test_review_is_quick_at_imagenets_size(cli, tmp_path, port, figures, report, monkeypatch):
    monkeypatch.setenv(fakes.SIGLIP_VARIABLE, real_model(Score().model))
    cli.project = write_project(tmp_path, monkeypatch)
    with duckdb.connect(cli.project / "captions.duckdb", read_only=True) as database:
        sample = f"select image_id from images order by image_id limit {EDITS}"
        ids = [id for (id,) in database.sql(sample).fetchall()]
    random.Random(0).shuffle(ids)
    client, memory, started = Client(port), [], time.monotonic()
    with serving(cli, port) as process:
        once = {"Starting": time.monotonic() - started}
        threading.Thread(target=watch_memory, args=(process, memory), daemon=True).start()
        assert client.call("find")[1]["total"] == IMAGES
        once["The first search, which copies the embeddings"], _ = client.call(
            "find", view={"meaning": "a bus"}
        )
        before = client.measure(ids)
        saves = [client.call("save", image_id=id, caption=f"Bird {id}.")[0] for id in ids]
        after = client.measure(ids)
        before[SAVE], after[SAVE] = statistics.median(saves[:100]), statistics.median(saves[-100:])
        assert client.call("find", view={"show": "edited"})[1]["total"] == EDITS
        os.utime(cli.project / "captions.duckdb")
        once["Taking in new tables, while the old ones answer"], _ = client.call("status")
        assert client.call("find", view={"where": "chosen_from = 'edit'"})[1]["total"] == EDITS
        assert client.call("preview_redo", view={}, prompt="Again")[1]["images"] == IMAGES
        helpers = psutil.Process(process.pid).children()
        assert any("libtorch" in m.path for each in helpers for m in each.memory_maps())
    started = time.monotonic()
    assert len(Workspace(Project.open(cli.project)).decisions.edits) == EDITS
    once["Any command's reading of 1,000 single edits"] = time.monotonic() - started

    if IMAGES == DOCUMENTED:
        for column, seconds in (("At first", before), ("After 1,000 single edits", after)):
            for row, each in seconds.items():
                figures.show(row, f"{each:.2f} s", column)
        for row, each in once.items():
            figures.show(row, f"{each:.1f} s")
        figures.at_most("The server's peak memory, with its helpers", f"{max(memory) / 1e9:.2f} GB")
    else:
        report(f"{before=}\n{after=}\n{once=}\n{max(memory)=}")
    assert max(memory) < 2e9
    assert not [row for row, most in LIMITS.items() if max(before[row], after[row]) > most]
    assert sum(after.values()) < 1.3 * sum(before.values())
    assert after[SAVE] < 1.5 * before[SAVE]
