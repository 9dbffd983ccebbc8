"""The example package, really installed, and sources that misbehave."""

import io
import sqlite3
from contextlib import closing
from importlib import metadata
from typing import ClassVar

import pytest
from PIL import Image

from caption_assets import Result, SourceImage, UnreadableImage, UsageError, plugins
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.projects import Notes, project, table


def png(colour):
    Image.new("RGB", (40, 30), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@pytest.mark.slow
def test_the_example_captions_a_database(example_plugin, cli, tmp_path):
    with closing(sqlite3.connect(tmp_path / "photos.db", isolation_level=None)) as database:
        database.execute("create table images (name primary key, modified, label, data)")
        rows = [("a", png("red")), ("b", png("blue")), ("c", b"text")]
        database.executemany("insert into images values (?, 1, 'square', ?)", rows)
        source = f"sqlite://{tmp_path}/photos.db"
        assert "Did you mean colours?" in cli("run", source, "--model", "colors", code=2).err
        cli("run", source, "--model", "colours")
        assert cli.pairs("select key, caption from captions") == {
            "a": "A mostly red picture.",
            "b": "A mostly blue picture.",
        }
        assert cli.pairs("select key, status from images where label = 'square'")["c"] == "rejected"
        cli("export", "--format", "sidecar", "--out", tmp_path / "out")
        exported = {file.read_bytes() for file in (tmp_path / "out").glob("images/*.png")}
        assert exported == {png("red"), png("blue")}
        database.execute("update images set modified = 2, data = ? where name = 'a'", [png("tan")])
    assert "take 0 new and 1 changed" in cli("status", code=1).out


class Scripted:
    """Lists the keys of `answers`, and returns or raises their values."""

    answers: ClassVar = []

    def __init__(self, location):
        self.location = location

    def list(self):
        if self.location == "down":
            raise ConnectionError("no route")
        return [SourceImage(key, metadata={"n": 1, "raw": b"x"}) for key, _ in self.answers]

    def read(self, key):
        if isinstance(answer := dict(self.answers)[key], Exception):
            raise answer
        return answer


@pytest.fixture
def run(tmp_path, control, monkeypatch):
    point = metadata.EntryPoint("mine", f"{__name__}:Scripted", plugins.SOURCES)
    installed = {point.group: {"mine": point}}
    monkeypatch.setattr(plugins, "installed", lambda group: installed.get(group, {}))

    def once(answers, location="up"):
        monkeypatch.setattr(Scripted, "answers", answers)
        folder = project(tmp_path / "p", f"mine://{location}", more="[compute]\nretry_seconds = 0")
        problems = inline.run(folder, monkeypatch)
        return problems, table(folder, "select key, status, error, metadata from images order by 1")

    return once


def test_each_listed_image_ends_as_a_row(run):
    answers = [("a", png("red")), ("b", UnreadableImage("withdrawn")), ("c", None)]
    _, rows = run([*answers, ("d", KeyError("d"))])
    assert rows[0] == ("a", "ok", None, '{"n": 1}')
    assert [row[1:3] for row in rows[1:3]] == [
        ("rejected", "withdrawn"),
        ("rejected", "the source gave NoneType, not a file's bytes"),
    ]
    assert rows[3][1] == "pending"


def test_a_failed_read_is_never_stored(run):
    problems, rows = run([("a", TimeoutError("slow"))])
    assert "mine://up cannot read a: TimeoutError: slow" in problems[0]
    assert rows[0][1] == "pending"
    assert "KeyError: 'MY_TOKEN'" in run([("a", KeyError("MY_TOKEN"))])[0][0]
    assert run([("a", png("red"))])[1][0][1] == "ok"


def test_a_wrong_listing_names_its_cause(run):
    with pytest.raises(UsageError, match="lists the key 'a'"):
        run([("a", b""), ("a", b"")])
    with pytest.raises(UsageError, match="Cannot list mine://down: ConnectionError: no route"):
        run([], "down")


class Sloppy:
    def __init__(self, *_):
        self.provenance, self.stats = {}, {"calls": 0}

    def caption(self, requests):
        for request in requests:
            yield {
                "a ant": Result(request.id, error=ValueError("no")),
                "a bee": Result(request.id, None, "stop"),
                "a cat": Result(request.id, "A cat."),
            }[request.prompt]


def test_a_captioners_slip_fails_only_its_image(cli, photos, monkeypatch):
    inline.use(monkeypatch)
    project(cli.project, photos, top="")
    cli.edit(fakes.MODEL, f"python:{__name__}:Sloppy")
    cli("run", code=1)
    assert cli.pairs("select key[:3], coalesce(caption, error) from captions") == {
        "ant": "no",
        "bee": "the captioner gave a caption of type NoneType, not str",
        "cat": "A cat.",
    }


class Odd:
    """Its `revision` says how it answers the bees."""

    calls: ClassVar = []

    def __init__(self, model, settings, placement):
        self.way = settings.revision
        self.provenance = {"engine": "\ud83d", "layers": object} if self.way == "provenance" else {}

    def caption(self, requests):
        for request in requests:
            self.calls.append(id := request.id)
            odd = {
                "surrogate": [Result(id, "Half \ud83d, whole \ud83d\udc1d")],
                "nul": [Result(id, "A\0bee")],
                "error": [Result(id, error="no \udc80")],
                "counts": [Result(id, "A bee.", "stop", 2**40, -1)],
                "provenance": [Result(id, "A bee.")],
                "twice": [Result(id, "A bee."), Result(id, "Again.")],
                "unknown": [Result(id + 1, "A bee.")],
                "text": ["A bee."],
                "silent": [],
                "thinking": [Result(id, "<think>Hm", "length")],
            }
            yield from odd[self.way] if "bee" in request.prompt else [Result(id, "Fine.")]


@pytest.mark.parametrize(
    ("way", "row", "note"),
    [
        ("surrogate", "Half \ufffd, whole \U0001f41d", ""),
        ("nul", "A\0bee", ""),
        ("error", "no \ufffd", ""),
        ("counts", "A bee.", ""),
        ("provenance", "A bee.", ""),
        ("twice", "A bee.", "answered a request twice"),
        ("unknown", "the captioner gave no result for it", "an id that no request has"),
        ("text", "the captioner gave no result for it", "a str in place of a result"),
        ("silent", "the captioner gave no result for it", ""),
        ("thinking", "", "Raise max_new_tokens"),
    ],
)
def test_whatever_a_captioner_gives_costs_one_call_and_one_row(
    cli, photos, monkeypatch, way, row, note
):
    project(cli.project, photos, top="")
    cli.edit(fakes.MODEL, f'python:{__name__}:Odd"\nrevision = "{way}')
    monkeypatch.setattr(Odd, "calls", [])
    inline.run(cli.project, monkeypatch, progress=(notes := Notes()))
    rows = table(cli.project, "select coalesce(caption, error) from captions order by key")
    assert rows == [("Fine.",)] * 4 + [(row,)] * 4 + [("Fine.",)] * 4
    assert len(Odd.calls) == 12
    assert note in notes.text
    assert "Trying again" not in notes.text
