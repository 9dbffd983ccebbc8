import functools
import os
import shutil
import socket
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from caption_assets import plugins
from caption_assets.project import PROJECT_VARIABLE
from caption_assets_tests.support import fakes, inline, speed
from caption_assets_tests.support.commands import Cli
from caption_assets_tests.support.data import ROOT
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import scripted
from caption_assets_tests.support.server import ChatServer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish(session):
    if not any(item.get_closest_marker("acceptance") for item in session.items):  # they time runs
        speed.spare_fixed_costs()


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.delenv(PROJECT_VARIABLE, raising=False)
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # workers import the fakes


@pytest.fixture
def cli(tmp_path, capfd):
    return Cli(tmp_path / "project", capfd)


@pytest.fixture
def control(tmp_path, monkeypatch):
    (folder := tmp_path / "control").mkdir()
    monkeypatch.setenv(fakes.VARIABLE, str(folder))
    return fakes.Control(folder)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def page():
    """A tab of a real Chromium."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        tab = playwright.chromium.launch(executable_path=chromium, args=offline).new_page()
        tab.set_default_timeout(60_000)
        yield tab


@pytest.fixture
def server():
    with ChatServer() as running:
        yield running
        running.shutdown()


@pytest.fixture
def photos(tmp_path):
    """Three classes of four, so that `--shard-size 4` gives each class a shard."""
    keys = [f"{label}/{n}.jpg" for label in ("ant", "bee", "cat") for n in range(4)]
    return write_photos(tmp_path / "photos", *keys)


@pytest.fixture
def echo_flags(photos, control):
    return [photos, "--model", fakes.MODEL, "--prompt", "a {label}", "--shard-size", 4]


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A random checkpoint's folder, by the name of its geometry."""
    from caption_assets_tests.support import checkpoints

    return functools.cache(
        lambda name: checkpoints.save(
            tmp_path_factory.mktemp(name), getattr(checkpoints, name.upper())
        )
    )


@pytest.fixture(scope="session")
def small_smolvlm(small):
    return small("smolvlm")


@pytest.fixture
def judged(cli, control, tmp_path, monkeypatch):
    """Builds the CLI's project from scripted captions. Workers run in this process."""
    inline.use(monkeypatch)

    def build(rows, more="", problems=0):
        scripted(cli.project, tmp_path / "in", rows, more)
        found = inline.run(cli.project, monkeypatch)
        assert len(found) == problems, found
        return found

    return build


@pytest.fixture
def example_plugin(tmp_path, monkeypatch):
    """examples/plugin, installed by pip."""
    package, site = shutil.copytree(ROOT / "examples/plugin", tmp_path / "copy"), tmp_path / "site"
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.check_call([sys.executable, "-m", "pip", "install", *offline, "-t", site, package])
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    plugins.installed.cache_clear()
    yield
    plugins.installed.cache_clear()


@pytest.fixture
def bucket(monkeypatch):
    from caption_assets_tests.support import s3

    with s3.serving(monkeypatch) as served:
        yield served
