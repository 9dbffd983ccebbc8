import shutil

import pytest

from caption_assets import CaptionProject
from caption_assets_tests.support.projects import table
from caption_assets_tests.support.review import write_project


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        return write_project(tmp_path_factory.mktemp("review"), patch)


@pytest.fixture(scope="session")
def ids(template):
    """By a file's name without its folder or extension."""
    rows = table(template, "select key, image_id from images")
    return {key.partition("/")[2].removesuffix(".jpg"): id for key, id in rows}


@pytest.fixture
def folder(template, cli, control):
    """A copy of the project, as the CLI's."""
    return shutil.copytree(template, cli.project)


@pytest.fixture
def review(folder):
    opened = CaptionProject(folder).review(quiet=True)
    yield opened
    (folder / ".scratch/edited").unlink(missing_ok=True)  # spares the build
    opened.close()


@pytest.fixture(scope="session")
def reader(template, tmp_path_factory):
    """One review for the tests that store nothing."""
    folder = shutil.copytree(template, tmp_path_factory.mktemp("reader") / "project")
    with CaptionProject(folder).review(quiet=True) as opened:
        yield opened
