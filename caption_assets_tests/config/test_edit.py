import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_assets.api.configure import configure
from caption_assets.config.overrides import Overrides
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets_tests.support.pictures import write_photos


@pytest.fixture
def apply(tmp_path, photos):
    folder = tmp_path / "project"

    def apply(**arguments):
        changes = []
        project = configure(folder, Overrides.pick(arguments), changes.append, pin_models=False)
        assert Project.open(folder) == project
        return project, changes

    apply(source=str(photos), models=["smolvlm2-256m"], prompt="first")
    return apply


def test_flags_edit_the_file_keep_comments_and_say_what_changed(apply):
    file = apply()[0].config_file
    file.write_text("# mine\n" + file.read_text().replace("crop = false", "crop = false # wide"))
    _, changes = apply(crop=True, prompt="second", size=512)
    assert changes == [
        "captions.toml: resize.crop: False -> True",
        "captions.toml: smolvlm2_256m.prompt: 'first' -> 'second'",
    ]
    assert "# mine\n" in file.read_text()
    assert "crop = true # wide" in file.read_text()
    assert apply(crop=False)[0].config.resize.crop is False
    assert apply(crop=False)[1] == []


def test_models_replace_the_list_and_take_over_the_task(apply):
    file = apply(tiling=True)[0].config_file
    file.write_text(file.read_text() + "# why I chose this prompt\n")
    project, _ = apply(models=["smolvlm2-500m", "someone/smolvlm2-500m"])
    assert [(c.name, c.prompt, c.tiling) for c in project.config.captioners] == [
        ("smolvlm2_500m", "first", False),
        ("smolvlm2_500m_2", "first", False),
    ]
    assert "# why I chose this prompt" in file.read_text()


def test_a_model_keeps_its_entry_under_another_spelling(apply):
    _, changes = apply(models=["HuggingFaceTB/SmolVLM2-256M-Video-Instruct"])
    assert changes == []


def test_a_source_is_added_once_and_named_apart(apply, photos, tmp_path, monkeypatch):
    other = write_photos(tmp_path / "elsewhere" / "photos", "a.jpg")
    monkeypatch.chdir(photos)
    assert apply(source=".")[1] == []
    assert [s.name for s in apply(source=f"{other}/")[0].config.sources] == ["photos", "photos_2"]


def test_labels_go_to_the_source_named_and_can_be_dropped(apply, photos, tmp_path):
    (tmp_path / "names.tsv").write_text("ant\tAnt\n")
    apply(source=str(write_photos(tmp_path / "more", "x/a.jpg")))
    project, _ = apply(source=str(photos), labels=str(tmp_path / "names.tsv"))
    assert [bool(source.labels) for source in project.config.sources] == [True, False]
    assert not any(source.labels for source in apply(labels="")[0].config.sources)


def test_inline_arrays_can_be_edited(apply, photos):
    file = apply()[0].config_file
    file.write_text('captioners = [{name = "mine", model = "smolvlm2-256m"}]\n')
    project, _ = apply(source=str(photos), models=["smolvlm2-256m", "smolvlm2-500m"], size=64)
    assert [c.name for c in project.config.captioners] == ["mine", "smolvlm2_500m"]


@given(prompt=st.text(min_size=1).filter(str.strip))
def test_any_prompt_survives_the_file(apply, prompt):
    assert apply(prompt=prompt)[0].config.captioners[0].prompt == prompt


@pytest.mark.parametrize(
    "arguments", [{"size": 3}, {"source": "/no/such/folder"}, {"labels": "/no/such/file"}]
)
def test_a_wrong_call_changes_nothing(apply, arguments):
    file = apply()[0].config_file
    before = file.read_bytes()
    with pytest.raises(UsageError):
        apply(prompt="changed", **arguments)
    assert file.read_bytes() == before
