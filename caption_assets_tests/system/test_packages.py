import shlex
import sys
import tomllib

import pytest

from caption_assets.config.schema import Compute
from caption_assets.errors import UsageError
from caption_assets.execution import doctor
from caption_assets.execution.launcher import LAUNCHERS, Launchers
from caption_assets_tests.support.data import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_doctors_advice_needs_no_index_to_have_us_and_builds_flash_attn_with_torch(monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda _: None)
    monkeypatch.setattr(doctor, "_ask_torch", lambda: {"devices": [], "problems": []})
    advice = doctor.examine()["missing"]
    assert advice["flash-attn"].endswith("pip install flash-attn --no-build-isolation")
    assert not any("caption-assets" in text for text in advice.values())


@pytest.mark.parametrize(("launcher", "package"), [("slurm", "submitit"), ("ray", "ray")])
def test_a_missing_launcher_names_what_its_extra_holds(tmp_path, monkeypatch, launcher, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, LAUNCHERS[launcher].partition(":")[0], raising=False)
    with pytest.raises(UsageError) as refusal:
        Launchers(tmp_path).get(Compute(launcher=launcher))
    assert shlex.split(str(refusal.value).partition("pip install")[2]) == EXTRAS[launcher]
