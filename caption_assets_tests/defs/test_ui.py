"""The real webserver and daemon, on loopback."""

import contextlib
import shutil
import subprocess
import sys

import httpx
import psutil
import pytest

from caption_assets_tests.support import fakes
from caption_assets_tests.support.commands import gone, wait_for
from caption_assets_tests.support.data import ROOT

pytestmark = pytest.mark.slow
ASSETS = "{ assetNodes { assetKey { path } partitionStats { numMaterialized numFailed } } }"
BACKFILL = """mutation { launchPartitionBackfill(backfillParams: {
    partitionNames: ["000000", "000001", "000002"],
    assetSelection: [{path: ["captions", "shout"]}, {path: ["merged_captions"]}]
}) { __typename } }"""


@contextlib.contextmanager
def serving(process):
    try:
        yield
    finally:
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        process.wait(90)
        wait_for(lambda: all(gone(member.pid) for member in family), 90)


def ask(port, query):
    with contextlib.suppress(httpx.TransportError):
        url = f"http://127.0.0.1:{port}/graphql"
        return httpx.post(url, json={"query": query}, timeout=60, trust_env=False).json()["data"]
    return {}


def partitions(port):
    """(materialized, failed) by asset."""
    return {
        "/".join(node["assetKey"]["path"]): tuple((node["partitionStats"] or {}).values())
        for node in (ask(port, ASSETS) or {}).get("assetNodes", [])
    }


def test_the_ui_shows_cli_runs_reloads_and_backfills(cli, echo_flags, control, port):
    control.set(refuse="bee")
    cli("run", *echo_flags, code=1)
    control.take("loads")
    with serving(cli.start("ui", "--port", port, stdout=None, stderr=None)):
        assert wait_for(lambda: partitions(port)) == {
            "raw_shards": (3, 0),
            "resized_images": (3, 0),
            "captions/echo": (2, 1),
            "merged_captions": (2, 1),
            "quality_stats": (),
        }
        assert "Choose another with --port" in cli("ui", "--port", port, code=2).err
        cli.edit(f'"{fakes.MODEL}"', f'"{fakes.OTHER_MODEL}"')
        cli.edit('name = "echo"', 'name = "shout"')
        wait_for(lambda: "captions/shout" in partitions(port))
        launched = ask(port, BACKFILL)["launchPartitionBackfill"]
        assert launched == {"__typename": "LaunchBackfillSuccess"}
        wait_for(lambda: partitions(port)["merged_captions"] == (3, 0), 240)
        wait_for(
            lambda: (
                cli.sql("select captioner, ok from quality") == [{"captioner": "shout", "ok": 12}]
            )
        )
        assert len(control.read("loads")) == 1


def test_plain_dagster_dev_shows_the_default_project_in_a_browser(cli, echo_flags, tmp_path, port):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    for name in ("workspace.yaml", "dagster.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    cli.project = tmp_path / "captions"
    cli("run", *echo_flags)
    command = [sys.executable, "-m", "dagster", "dev", "--port", str(port)]
    with serving(subprocess.Popen(command, cwd=tmp_path)), sync_playwright() as playwright:
        assert wait_for(lambda: partitions(port))["merged_captions"] == (3, 0)
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        url = f"http://127.0.0.1:{port}"
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        page.set_default_timeout(60_000)
        page.goto(f"{url}/assets/captions/echo?view=partitions&partition=000001")
        page.get_by_text("images_per_second").first.wait_for()
        assert page.get_by_text("preview").first.is_visible()
