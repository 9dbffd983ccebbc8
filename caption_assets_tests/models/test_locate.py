import os
import shutil

import huggingface_hub
import pytest

from caption_assets.errors import UsageError
from caption_assets.models.locate import ModelName
from caption_assets_tests.support.data import real_model


def test_a_folders_version_is_its_content(small_smolvlm, tmp_path):
    original = ModelName.parse(small_smolvlm, tmp_path)
    folder = shutil.copytree(small_smolvlm, tmp_path / "copy")
    copy = ModelName.parse("copy", tmp_path)
    [file] = folder.glob("*.safetensors")
    os.utime(file, (0, 0))
    assert copy.resolve() == original.resolve()
    key = copy.pin_key()
    with file.open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"tune")
    assert copy.pin_key() != key
    assert copy.resolve() != original.resolve()


@pytest.mark.parametrize(
    ("model", "message"),
    [("smolvlm-256m", "Did you mean smolvlm2-256m"), ("./gone", "does not exist"), (".", "config")],
)
def test_a_wrong_model_is_explained(tmp_path, model, message):
    with pytest.raises(UsageError, match=message):
        ModelName.parse(model, tmp_path).resolve()


@pytest.mark.slow
def test_a_cached_model_needs_no_network(tmp_path, monkeypatch):
    folder = real_model()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = ModelName.parse("smolvlm2-256m", tmp_path)
    assert model.fetch(model.resolve().version) == folder


def test_a_download_reports_nothing_once_it_is_over(small_smolvlm, tmp_path, monkeypatch):
    bars, heard = [], []

    def download(*_, tqdm_class, **__):
        bars.append(tqdm_class(total=2e6, unit="B"))
        return small_smolvlm

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    ModelName.parse("smolvlm2-256m", tmp_path).fetch("m@1", heard.append)
    bars[0].close()
    assert heard == ["0/2 MB"]


def test_a_later_preset_gives_way_to_a_model_folder_of_its_name(tmp_path):
    def kinds():
        return [ModelName.parse(name, tmp_path).kind for name in ("joycaption", "moondream2")]

    for name in ("joycaption", "moondream2"):
        (tmp_path / name).mkdir()
    assert kinds() == ["hub", "hub"]
    for folder in tmp_path.iterdir():
        (folder / "config.json").write_text("{}")
    assert kinds() == ["folder", "hub"]
