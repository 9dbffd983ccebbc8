"""The API in a real Jupyter kernel, which has a running event loop and no terminal."""

import os

import pytest

from caption_assets_tests.support import fakes
from caption_assets_tests.support.data import ROOT

CELLS = [
    "from caption_assets import CaptionProject\nproject = CaptionProject('captions')",
    f"project.configure('photos', models=['{fakes.MODEL}'], prompt='a {{label}}')",
    "project.run()",
    "project.edit([{'key': 'ant/0.jpg', 'caption': 'An ant.'}])",
    "project.report()",
    "project.gc()",
    "import tqdm.auto",  # as a model or source on the Hub does
    "project.export('out')",
]


@pytest.mark.acceptance
def test_a_notebook_gets_plain_progress_readable_results_and_no_warning(photos, control, tmp_path):
    from jupyter_client.manager import start_new_kernel

    messages = []
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path / "ipython")}
    kernel, client = start_new_kernel(cwd=str(tmp_path), env=environment, startup_timeout=120)
    try:
        for cell in CELLS:
            reply = client.execute_interactive(cell, timeout=300, output_hook=messages.append)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)

    def stream(name):
        return "".join(m["content"]["text"] for m in messages if m["content"].get("name") == name)

    assert stream("stderr") == ""
    assert "12/12" in stream("stdout")
    assert "\x1b" not in stream("stdout")
    shown = [m["content"]["data"]["text/plain"] for m in messages if "data" in m["content"]]
    assert len(shown) == 6
    assert shown[-1].startswith("ExportResult(folder=")
    assert "\n             exported=12,\n" in shown[-1]


def test_only_hide_progress_bar_sets_the_option_that_duckdb_refuses_in_a_notebook():
    files = [*ROOT.glob("caption_assets/**/*.py"), *ROOT.glob("caption_assets/**/*.sql")]
    assert [file.name for file in files if "enable_progress_bar" in file.read_text()] == ["sql.py"]
