"""Runs each page's commands, queries and Python, in order. Test captioners stand in for presets."""

import itertools
import re
import shlex
import sqlite3
import sys
import tomllib
from contextlib import closing

import pytest
import typer
from markdown_it import MarkdownIt
from PIL import Image

from caption_assets.cli.app import app, main
from caption_assets.config.recipes import NAMES as RECIPES
from caption_assets.config.schema import Config
from caption_assets.models.catalog import PRESETS
from caption_assets.models.locate import ModelName
from caption_assets_tests.support import checkpoints, fakes, inline
from caption_assets_tests.support.data import ROOT
from caption_assets_tests.support.pictures import encode, picture, write_photos
from caption_assets_tests.support.sources import JPEGS, tar_bytes, write_files

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# They never end, or need 8 GB or the Hub. Their own tests run them on something smaller.
ONLY_PARSED = re.compile(r"^caption-assets (ui|review|bench|run ILSVRC/)")


def blocks(page, *languages):
    fences = (token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence")
    return [(fence.info, fence.content) for fence in fences if fence.info in languages]


def steps(page):
    for language, text in blocks(page, "sh", "sql", "python"):
        if language == "sh":
            lines = text.replace("\\\n", " ").splitlines()
            yield from (("sh", line) for line in lines if line.startswith("caption-assets "))
        else:
            yield language, text


@pytest.fixture
def home(tmp_path, small_smolvlm, control, monkeypatch):
    """The current folder, with the files that the docs name and a project that scores."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    inline.use(monkeypatch)
    names = (f"{fakes.__name__}:{name}" for name in ("Instant0", "Instant1", "Instant2", "Shout"))
    stand_ins, parse = dict(zip(PRESETS, itertools.cycle(names))), ModelName.parse
    stand_ins["HuggingFaceTB/SmolLM2-360M-Instruct"] = f"{fakes.__name__}:Instant0"
    monkeypatch.setattr(
        ModelName,
        "parse",
        lambda model, *rest: (
            ModelName("plugin", stand_ins[model]) if model in stand_ins else parse(model, *rest)
        ),
    )
    write_photos(tmp_path, "photos/birds/1.jpg", "photos/birds/2.jpg", "annotations/1.jpg")
    write_photos(tmp_path, "data/imagenet/train/n01440764/1.jpg")
    coco = '{"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": []}'
    scorer = checkpoints.save_siglip(tmp_path / "siglip", small_smolvlm)
    files = {
        "annotations/captions_val2017.json": coco,
        "data/imagenet/LOC_synset_mapping.txt": "n01440764 tench",
        "corrections.csv": blocks(ROOT / "docs/quality.md", "csv")[0][1],
        "references.csv": blocks(ROOT / "docs/evaluate.md", "csv")[0][1],
        "synonyms.txt": blocks(ROOT / "docs/evaluate.md", "text")[1][1],
        "instances.json": '{"images": [{"id": 1, "file_name": "birds/1.jpg"}], "categories": '
        '[{"id": 1, "name": "dog"}], "annotations": [{"image_id": 1, "category_id": 1}]}',
        "captions/captions.toml": f'[score]\nenabled = true\nmodel = "{scorer}"\n'
        "[flags]\nmismatch_below = -1",
    }
    with closing(sqlite3.connect(tmp_path / "data/photos.db", isolation_level=None)) as database:
        database.execute(
            "create table images as select 'a' name, 1 modified, 'b' label, ? data", JPEGS[:1]
        )
    return write_files(tmp_path, files)


@pytest.fixture
def call(monkeypatch, capfd):
    def once(*words):
        monkeypatch.setattr(sys, "argv", ["caption-assets", *words])
        with pytest.raises(SystemExit) as stop:
            main()
        assert not stop.value.code, (words, capfd.readouterr())

    return once


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.acceptance] if page.stem in RECIPES else [])
        for page in PAGES
        if list(steps(page))
    ],
    ids=lambda page: page.name,
)
def test_what_a_page_shows_works(page, home, call, server, request, monkeypatch):
    if page.name in ("cookbook.md", "export.md", "tables.md", "troubleshooting.md"):
        write_files(home, {"photos/large.png": encode(picture(1, (300, 300)), "PNG")})
        call("run", "photos", "--model", "smolvlm2-256m", "--model", "smolvlm2-500m")
    if page.name == "text-to-image.md":  # one that its filter keeps
        write_files(home, {"photos/sharp.png": encode(Image.effect_noise((200, 200), 60), "PNG")})
    for language, text in steps(page):
        if language == "python":
            exec(text, {"__name__": "docs"})
        elif language == "sql":
            call("sql", text)
        elif ONLY_PARSED.match(text):
            name, *words = shlex.split(text, comments=True)[1:]
            typer.main.get_command(app).commands[name].make_context(name, words)
        else:
            if "sqlite://" in text:
                request.getfixturevalue("example_plugin")
            if "s3://" in text:
                fs, _ = request.getfixturevalue("bucket")
                for number in range(4):
                    fs.pipe(f"bucket/cc12m/{number:05}.tar", tar_bytes({"1.jpg": JPEGS[number]}))
            text = text.replace("/data/", f"{home}/data/")
            call(
                *shlex.split(text.replace("http://localhost:8000/v1", server.url), comments=True)[
                    1:
                ]
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_configs_are_valid_and_its_links_and_benchmarks_exist(page):
    for _, text in blocks(page, "toml"):
        Config.model_validate(tomllib.loads(text))
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    tests = "".join(
        f.name + f.read_text() for f in ROOT.glob("caption_assets_tests/acceptance/*.py")
    )
    for name in re.findall(r"ONLY=(?!name)(\w+)", page.read_text()):
        assert re.search(rf"test\w*_{name}", tests), name
