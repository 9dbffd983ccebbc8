"""A project whose model is not on this machine."""

import os
import shutil
from pathlib import Path

import pytest

from caption_assets import CaptionProject, plugins
from caption_assets.api.gc import find_garbage
from caption_assets.config.parse import parse_document, validate
from caption_assets.models.locate import ModelName, folder_of_pin
from caption_assets.project import Project
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import checkpoints, fakes, inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import table
from caption_assets_tests.support.sources import write_files

ROWS = "select key, caption, score from captions order by key"
CAPTIONER = '[[captioners]]\nname = "a"\nmodel = "{}"\ncheck = false\nmax_new_tokens = 4\n'


@pytest.fixture
def captioned(cli, tmp_path, monkeypatch):
    """Captions three photos with the model of that name, with workers in this process."""
    inline.use(monkeypatch)

    def run(model, score="enabled = false"):
        if not (photos := tmp_path / "photos").exists():
            write_photos(photos, "0.jpg", "1.jpg", "2.jpg")
        text = f'[[sources]]\nname = "s"\npath = "{photos}"\n[score]\n{score}\n'
        text += "[checks]\nmin_mean_score = -1\nmax_flagged_rate = 1\n"
        write_files(cli.project, {"captions.toml": text + CAPTIONER.format(model)})
        assert inline.run(cli.project, monkeypatch) == []
        return Workspace(Project.open(cli.project))

    return run


def version(project):
    workspace = Workspace(Project.open(project))
    return workspace.version(workspace.config.captioners[0])


def retrain(folder, seconds):
    checkpoints.edit_weights(folder, lambda tensors: next(iter(tensors.values())).mul_(1.5))
    os.utime(next(folder.glob("*.safetensors")), (seconds, seconds))


def test_only_new_work_needs_the_weights(cli, captioned, small_smolvlm, tmp_path, monkeypatch):
    model = shutil.copytree(small_smolvlm, tmp_path / "disk/model")
    scorer = checkpoints.save_siglip(tmp_path / "disk/scorer", small_smolvlm)
    captioned(model, f'model = "{scorer}"')
    rows, project = table(cli.project, ROWS), CaptionProject(cli.project)
    assert len(rows) == 3 and all(score is not None for _, _, score in rows)

    def code_versions():
        specs = project.definitions().resolve_all_asset_specs()
        return {spec.key: spec.code_version for spec in specs}

    versions = code_versions()
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    assert code_versions() == versions
    assert project.status().next_run == []
    cli("edit", write_files(tmp_path, {"e.csv": "key,caption\n1.jpg,Corrected.\n"}) / "e.csv")
    cli("export", "--out", tmp_path / "out", "--format", "jsonl")
    assert any("Corrected." in file.read_text() for file in (tmp_path / "out").rglob("*.jsonl"))
    cli("report", "--out", tmp_path / "report.html")
    assert find_garbage(Workspace(Project.open(cli.project))) == []
    cli("gc", "--delete")
    cli("run")
    assert [tuple(row.values()) for row in cli.sql(ROWS)] == rows

    write_photos(tmp_path / "photos", "0.jpg", "1.jpg", "2.jpg", "3.jpg")
    assert f"The model folder {model} does not exist" in inline.run(cli.project, monkeypatch)[0]
    shutil.copytree(tmp_path / "unmounted/model", model)
    assert f"The model folder {scorer} does not exist" in inline.run(cli.project, monkeypatch)[0]


@pytest.mark.parametrize(
    ("name", "lost"),
    [("models/tuned", "folder"), ("tuned", "folder"), ("./a", "contents"), ("./a", "weights")],
)
def test_captions_stay_in_use_however_the_folder_is_named_or_lost(
    cli, captioned, small_smolvlm, name, lost
):
    folder = shutil.copytree(small_smolvlm, cli.project / name)
    workspace = captioned(name)
    before = workspace.version(workspace.config.captioners[0])
    for file in folder.glob("*.safetensors" if lost == "weights" else "*"):
        file.unlink()
    if lost == "folder":
        folder.rmdir()
    assert version(cli.project) == before
    assert CaptionProject(cli.project).status().captioners["a"]["ok"] == 3


def test_a_project_moves_without_its_model(cli, captioned, small_smolvlm, tmp_path):
    shutil.copytree(small_smolvlm, cli.project / "tuned")
    captioned("./tuned")
    ignore = shutil.ignore_patterns("tuned")
    assert version(shutil.copytree(cli.project, tmp_path / "moved", ignore=ignore)) == version(
        cli.project
    )


def test_of_several_checkpoints_the_one_used_last_holds(cli, captioned, small_smolvlm, tmp_path):
    folder = shutil.copytree(small_smolvlm, tmp_path / "model")
    versions = []
    for seconds in (2e9, 3e9):
        retrain(folder, seconds)
        captioned(folder)
        versions.append(version(cli.project))
        shutil.copytree(folder, tmp_path / str(seconds))
    shutil.rmtree(folder)
    assert version(cli.project) == versions[1] != versions[0]
    shutil.copytree(tmp_path / str(2e9), folder)
    captioned(folder)
    shutil.rmtree(folder)
    assert version(cli.project) == versions[0]


def test_gc_spares_captions_whose_folder_cannot_be_traced(cli, captioned, small_smolvlm):
    cli.project.mkdir()
    (cli.project / "link").symlink_to(small_smolvlm)
    captioned("./link")
    (cli.project / "link").unlink()
    assert find_garbage(Workspace(Project.open(cli.project))) == []
    assert "link does not exist" in cli("run", code=2).err


def test_a_hub_id_is_not_taken_for_a_local_copy_of_it(cli, captioned, small_smolvlm, tmp_path):
    captioned(shutil.copytree(small_smolvlm, tmp_path / "mirror/owner/name"))
    config = validate(parse_document(CAPTIONER.format("owner/name"), ""), "")
    assert Workspace(Project(cli.project, config)).model(config.captioners[0]).kind == "hub"


def test_an_uninstalled_plug_ins_captions_stay_in_use(
    cli, captioned, control, tmp_path, monkeypatch
):
    entry = f"[{plugins.CAPTIONERS}]\nparrot = {fakes.MODEL.removeprefix('python:')}\n"
    files = {"METADATA": "Name: parrot\nVersion: 1\n", "entry_points.txt": entry}
    package = write_files(tmp_path / "site/parrot-1.dist-info", files)
    monkeypatch.syspath_prepend(package.parent)
    plugins.installed.cache_clear()
    captioned("parrot", score="")
    shutil.rmtree(package)
    plugins.installed.cache_clear()

    workspace = Workspace(Project.open(cli.project))
    assert workspace.scorer is None and find_garbage(workspace) == []
    assert CaptionProject(cli.project).status().next_run == []
    assert inline.run(cli.project, monkeypatch) == []
    assert len(control.read("calls")) == 3


@pytest.mark.parametrize("name", ["plain", "a:[('b', 1, 2)]", "line\nbreak"])
def test_a_pins_key_gives_its_folder_back(small_smolvlm, tmp_path, name):
    folder = shutil.copytree(small_smolvlm, tmp_path / name)
    newest = max(file.stat().st_mtime_ns for file in Path(folder).iterdir())
    assert folder_of_pin(ModelName("folder", str(folder)).pin_key()) == (str(folder), newest)
