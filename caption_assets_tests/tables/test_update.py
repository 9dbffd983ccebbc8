"""An update of the tables gives what a full build does, and touches only what has changed."""

import json
import random
import re
import shutil
import subprocess
import sys

import duckdb
import pytest
from PIL import Image

from caption_assets.api.edits import apply_edits
from caption_assets.api.redo import add_redo
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import Files
from caption_assets.store.store import shard_of
from caption_assets.tables import build
from caption_assets.tables.write import TableWriter, vocabulary_sample
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.projects import Notes, script_captioner, scripted, table
from caption_assets_tests.support.sources import write_files

TEXTS = ["A dog.", "A dog.", "a DOG.", "The image shows a cat.", "A wrong bird.", ""]
CLAIMING = [
    "A dog. There is a unicorn.",
    "There is a unicorn.",
    "There is a ghost. There is a cat.",
]
VERIFY = f'verify = "prune"\nverify_with = "{fakes.DOUBTER}"\n'
# Beside `main`, which has no rules.
OTHER_TASKS = (
    '[variants.short]\nprefix = "ohwx, "\nmax_tokens = 12\nreplace = {dog = "sks dog"}\n'
    + script_captioner("c", 'variant = "short"')
    + script_captioner("d", 'schema = {properties = {legs = {type = "integer"}}}')
)
LONG_TEXTS = [*TEXTS, "A dog. It lies on a rug by the fire.", "A big old dog lies on a red rug."]
ROWS = {f"{n // 3}/{n}.jpg": (f"Ant {n}.", f"A bee, number {n}.") for n in range(12)}


def workspace(folder):
    return Workspace(Project.open(folder))


def edit(folder, key, variants=("main",), **change):
    rows = [{"key": key, "variant": variant, **change} for variant in variants]
    apply_edits(workspace(folder), rows, notes := Notes())
    assert "update failed" not in notes.text


def contents(folder):
    """Every table's rows in a fixed order. Sums of floats depend on their order, so are rounded."""
    found = {}
    with duckdb.connect(folder / "captions.duckdb", read_only=True) as database:
        for (name,) in database.sql("show tables").fetchall():
            rows = database.sql(f"from {name} order by all").fetchall()
            found[name] = [[f"{x:.9g}" if isinstance(x, float) else x for x in row] for row in rows]
    return found


def fully_built(folder):
    """The contents after a full build. The file is then put back, for the next update."""
    files = [folder / "captions.duckdb", folder / ".scratch/tables.json"]
    kept = [file.rename(file.with_name("kept")) for file in files]
    build.build_tables(workspace(folder), Progress())
    found = contents(folder)
    for copy, file in zip(kept, files, strict=True):
        copy.replace(file)
    return found


@pytest.fixture
def writes(monkeypatch):
    """Each finished write of the tables, as "build" or "update"."""
    done = []

    def watch(name, write):
        monkeypatch.setattr(TableWriter, name, lambda *a: write(*a) or done.append(name))

    watch("build", TableWriter.build)
    watch("update", TableWriter.update)
    return done


class RandomUser:
    """Changes a project in all the ways that the tables must follow."""

    STEPS = ("add", "copy", "shrink", "remove", "rename", "replace", "correct", "exclude", "undo")

    def __init__(self, tmp_path, seed):
        self.folder, self.photos = tmp_path / "project", tmp_path / "photos"
        self.rng, self.rows, self.edited = random.Random(seed), {}, []
        for _ in range(7):
            self.add()
        settings = "[flags]\nduplicate_images = 3\n"
        if seed:  # a second verifier makes each run longer, so it is left to the acceptance tests
            settings += f"[final]\nuse_source_text = true\n[source_text]\n{VERIFY}"
        scripted(self.folder, self.photos, dict.fromkeys(self.rows, ("", "")), settings)
        config = self.folder / "captions.toml"
        verifying = config.read_text().replace('name = "a"\n', f'name = "a"\n{VERIFY}')
        config.write_text(verifying + OTHER_TASKS)
        self.describe()

    def add(self, data=None):
        number = self.rng.randrange(10**6)
        flat = Image.new("RGB", (64, 48), "red")
        data = data or encode(picture(number, (64, 48)) if number % 7 else flat)
        write_files(self.photos, {(key := f"{number}.jpg"): data})
        said = [self.rng.choice(texts) for texts in (TEXTS + CLAIMING * 2, TEXTS, LONG_TEXTS)]
        said.append(json.dumps({"legs": number % 3}))
        self.rows[key] = {name: text[::-1] for name, text in zip("abcd", said, strict=True)}
        self.rows[key]["label"] = self.rng.choice([None, "ant", "bee"])
        self.rows[key]["text"] = self.rng.choice([None, *CLAIMING])
        self.describe()

    def describe(self):
        rows = [{"file_name": key, **row} for key, row in self.rows.items()]
        write_files(self.photos, {"metadata.jsonl": "\n".join(map(json.dumps, rows))})

    def do(self, step):
        file = self.photos / (key := self.rng.choice(sorted(self.rows)))
        if step == "add":
            self.add()
        elif step in ("copy", "rename"):
            self.add(file.read_bytes())
        elif step == "shrink":
            with Image.open(file) as image:
                self.add(encode(image.resize((56, 42)), quality=self.rng.randrange(50, 90)))
        elif step == "replace":
            file.write_bytes(encode(picture(self.rng.randrange(10**6))))
        elif step in ("correct", "exclude"):
            self.edited.append(key)
            change = {"caption": "My dog."} if step == "correct" else {"exclude": 1}
            edit(self.folder, key, self.rng.choice([["short"], ["main", "short"]]), **change)
        elif step == "undo":
            for key in self.rows.keys() & self.edited[-2:]:
                edit(self.folder, key, ["main", "short"], caption=None, exclude=False)
        elif step == "redo":
            given = {"captioner": "a", "model": fakes.MODEL, "prompt": f"again {self.rng.random()}"}
            add_redo(Project.open(self.folder), f"key <= '{key}'", given, print)
        elif step == "setting":
            config = self.folder / "captions.toml"
            old, new = self.rng.choice(
                [("images = 3", "images = 2"), ("tokens = 12", "tokens = 9")]
            )
            config.write_text(config.read_text().replace(old, new))
        elif step == "mode":
            config = self.folder / "captions.toml"
            modes = iter(self.rng.sample(['"flag"', self.rng.choice(['"prune"', '"off"'])], 2))
            config.write_text(re.sub('"prune"', lambda _: next(modes), config.read_text(), count=2))
        if step in ("remove", "rename"):
            file.unlink()
            del self.rows[key]
            self.describe()


def prunes(folder):
    """Whether a captioner of `main` does, which gives that variant rules."""
    return any(each.verify == "prune" for each in Project.open(folder).config.captioners)


def check_random_changes(tmp_path, patch, writes, seed):
    patch.setattr(build, "_MOST_CHANGED", 99)  # so that a small project is updated too
    user = RandomUser(tmp_path, seed)
    assert inline.run(user.folder, patch) == []
    steps = [*user.STEPS, "redo", "setting", "mode"]
    user.rng.shuffle(steps)
    for number, step in enumerate(steps):
        writes.clear()
        pruned = prunes(user.folder)
        user.do(step)
        if step not in ("correct", "exclude", "undo"):
            if user.rng.random() < 0.3:  # a build in the middle of a run
                inline.run(user.folder, patch, interrupt=user.rng)
                build.build_tables(workspace(user.folder), Progress())
                assert contents(user.folder) == fully_built(user.folder), steps[: number + 1]
                writes.pop()
            assert inline.run(user.folder, patch) == []
        new_rules = step == "setting" or prunes(user.folder) != pruned
        assert ("build" in writes) == new_rules, steps[: number + 1]
        assert contents(user.folder) == fully_built(user.folder), steps[: number + 1]


def test_random_changes_give_what_a_full_build_does(tmp_path, control, monkeypatch, writes):
    check_random_changes(tmp_path, monkeypatch, writes, seed=0)


@pytest.mark.acceptance
@pytest.mark.parametrize("seed", range(1, 9))
def test_more_random_changes_give_that_too(tmp_path, control, monkeypatch, writes, seed):
    check_random_changes(tmp_path, monkeypatch, writes, seed)


def test_the_flag_duplicate_comes_and_goes_in_other_shards(cli, judged, tmp_path, writes):
    rows = ROWS | dict.fromkeys(["0/0.jpg", "2/6.jpg"], ("Same.", ""))
    flagged = "select count(*) from captions where 'duplicate' in flags"
    judged(rows, settings := "[flags]\nduplicate_images = 3")
    for count, more in ((3, {"new.jpg": ("SAME.", "")}), (0, {})):
        (tmp_path / "in/new.jpg").unlink(missing_ok=True)
        judged(rows | more, settings)
        assert (writes[-1], table(cli.project, flagged)) == ("update", [(count,)])
        assert table(cli.project, "select count(*) from final_captions") == [(12 - 2 * bool(more),)]
        assert contents(cli.project) == fully_built(cli.project)


def test_an_image_that_leaves_a_shard_before_it_is_resized_leaves_the_tables(cli, tmp_path, writes):
    rows = dict(ROWS)
    for count in (12, 11):
        scripted(cli.project, tmp_path / "in", rows)
        scan(workspace(cli.project), Progress(), allow_removals=True)
        build.build_tables(workspace(cli.project), Progress())
        assert table(cli.project, "select count(*) from images") == [(count,)]
        (tmp_path / "in" / rows.popitem()[0]).unlink()
    assert writes == ["build", "update"]


def test_an_edit_reads_only_its_shard_and_keeps_the_rows_in_order(cli, judged, monkeypatch, writes):
    judged(ROWS)
    orders = [f"select key from {name}" for name in ("images", "captions", "final_captions")]
    before = [table(cli.project, sql) for sql in orders]
    [(shard,)] = table(cli.project, "select shard from images where key = '0/0.jpg'")
    opened, parquet = set(), Files.parquet
    monkeypatch.setattr(Files, "parquet", lambda *a: opened.add(shard_of(a[1])) or parquet(*a))

    edit(cli.project, "0/0.jpg", caption="An ant.")
    assert not opened
    assert [table(cli.project, sql) for sql in orders] == before
    edit(cli.project, "0/0.jpg", exclude=True)
    assert opened == {shard}
    assert [table(cli.project, sql) for sql in orders] == [*before[:2], before[2][1:]]
    build.build_tables(workspace(cli.project), Progress())
    assert writes == ["build", "update", "update"]


def test_a_redo_reads_only_its_shard(cli, judged, monkeypatch, writes):
    judged(ROWS)
    read, shards = build._read_shard, set()
    monkeypatch.setattr(build, "_read_shard", lambda *a: shards.add(a[1].key) or read(*a))
    cli("redo", "--where", "key = '0/0.jpg'", "--model", fakes.MODEL, "--prompt", "again")
    assert (shards, set(writes[1:])) == ({"000000"}, {"update"})
    assert table(cli.project, "select ok from quality") == [(12,), (12,), (1,)]


def test_a_file_that_others_have_changed_is_built_whole(cli, judged, writes):
    judged(ROWS)
    expected, file = contents(cli.project), cli.project / "captions.duckdb"

    def write():
        with duckdb.connect(file) as database:
            database.execute("delete from captions; create table mine as select 1")

    for change in (
        write,
        lambda: file.write_bytes(file.read_bytes()[:20_000]),
        lambda: shutil.rmtree(cli.project / ".scratch"),
    ):
        change()
        build.build_tables(workspace(cli.project), Progress())
        assert contents(cli.project) == expected
    assert writes == ["build"] * 4


def test_a_file_that_has_outgrown_its_rows_is_built_whole(cli, judged, monkeypatch, writes):
    judged(ROWS)
    monkeypatch.setattr(build, "_SPARE_BYTES", -(cli.project / "captions.duckdb").stat().st_size)
    for number in range(2):
        edit(cli.project, "0/0.jpg", caption=f"Ant {number}.")
    assert writes == ["build", "update", "build"]


KILLED_BEFORE_THE_SWAP = """
import os
from pathlib import Path
from caption_assets.cli.app import main
replace = Path.replace
die = lambda: os.kill(os.getpid(), 9)
Path.replace = lambda old, new: die() if new.suffix == ".duckdb" else replace(old, new)
main()
"""


def test_a_killed_update_leaves_the_old_file_and_the_next_reader_ends_it(cli, judged, tmp_path):
    judged(ROWS)
    before = contents(cli.project)
    (file := tmp_path / "fix.csv").write_text("key,exclude\n0/0.jpg,true")
    command = [sys.executable, "-c", KILLED_BEFORE_THE_SWAP, *cli.arguments("edit", file)]
    assert subprocess.run(command).returncode == -9
    assert contents(cli.project) == before
    assert len(cli.sql("from final_captions")) == 11
    assert contents(cli.project) == fully_built(cli.project)
    assert not list(cli.project.glob(".captions.duckdb*"))


@pytest.mark.parametrize("images", [0, 100_000, 118_000, 120_000, 1_300_000, 10**9])
def test_the_vocabulary_is_of_about_100_000_images(images):
    share = int(vocabulary_sample(images)[:6], 16) / 0xFFFFFF
    assert min(images, 99_900) <= share * images <= 119_000
