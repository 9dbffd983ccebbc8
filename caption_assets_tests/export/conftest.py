import json

import pytest

from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.sources import write_files

KEYS = [f"{label}/{n:02}.jpg" for label in ("ant", "bee", "cat", "dog") for n in range(10)]
# Each comes late in the source's order, and on one image alone.
RARE = {
    "dog/06.jpg": {"label": "007"},
    "dog/07.jpg": {"text": "NA"},
    "dog/08.jpg": {"iso": 100, "tags": ["x"], "lens": {"mm": 35.5}},
    "dog/09.jpg": {"say": "I cannot help with that."[::-1]},
}


def finished(folder):
    """Runs the project in `folder`, for a fixture that outlives a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(fakes.VARIABLE, str(folder))
        assert inline.run(folder / "project", patch) == []
    return folder / "project"


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    """A finished project of four classes of ten. Tests only read it."""
    folder = tmp_path_factory.mktemp("classes")
    rows = ({"file_name": key, "say": f"A {key}."[::-1]} | RARE.get(key, {}) for key in KEYS)
    write_photos(folder / "in", *KEYS)
    write_files(folder / "in", {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    config = f'[[sources]]\nname = "s"\npath = "{folder / "in"}"\nlabel_column = "label"\n'
    config += f'[[captioners]]\nname = "a"\nmodel = "{fakes.SCRIPT}"\n'
    config += 'prompt = "a {metadata.say}"\nfallback_prompt = "nothing"\n'
    write_files(folder / "project", {"captions.toml": config})
    return finished(folder)


@pytest.fixture
def exporting(cli, tmp_path):
    """Exports the CLI's project into a new folder, which it returns."""
    names = (tmp_path / f"out{n}" for n in range(99))

    def do(*flags, code=0):
        do.ran = cli("export", "--out", folder := next(names), *flags, code=code)
        return folder

    return do
