"""The real webserver and daemon, on loopback."""

import contextlib
import shutil
import subprocess
import sys
from collections import Counter

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from caption_assets_tests.support import fakes
from caption_assets_tests.support.catalog import scored_project
from caption_assets_tests.support.commands import gone, wait_for
from caption_assets_tests.support.data import ROOT
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import statuses

pytestmark = pytest.mark.slow
ASSETS = "{ assetNodes { assetKey { path } partitionStats { numMaterialized numFailed } } }"
CATALOG = """{ assetNodes { assetKey { path } partitionStats { numMaterialized numPartitions }
    assetMaterializations(limit: 1) { runId } } }"""
RUNS = "{ runsOrError { ... on Runs { results { id status } } } }"
BACKFILLS = "{ partitionBackfillsOrError { ... on PartitionBackfills { results { id status } } } }"
POOL = "{ instance { poolConfig { defaultPoolLimit } } }"
PROMPT = "{ assetNodes { metadataEntries { ... on TextMetadataEntry { text } } } }"
CHECKS = """{ assetNodeOrError(assetKey: {path: ["merged_captions"]}) { ... on AssetNode {
    assetChecksOrError { ... on AssetChecks {
        checks { executionForLatestMaterialization { runId status } } } } } } }"""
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


def checks_of_merged(port):
    checks = ask(port, CHECKS)["assetNodeOrError"]["assetChecksOrError"]["checks"]
    return [check["executionForLatestMaterialization"] for check in checks]


@pytest.mark.acceptance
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


@pytest.mark.acceptance
def test_plain_dagster_dev_shows_the_default_project(cli, echo_flags, tmp_path, port):
    for name in ("workspace.yaml", "dagster.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    cli.project = tmp_path / "captions"
    cli("run", *echo_flags)
    command = [sys.executable, "-m", "dagster", "dev", "--port", str(port)]
    with serving(subprocess.Popen(command, cwd=tmp_path)):
        assert wait_for(lambda: partitions(port))["merged_captions"] == (3, 0)


class Browser:
    """A newcomer's clicks, and what the catalog then shows."""

    def __init__(self, page, port):
        self.page, self.port = page, port
        page.set_default_timeout(180_000)

    def open(self, path):
        self.page.goto(f"http://127.0.0.1:{self.port}{path}")

    def press(self, name, exact=False):
        self.page.get_by_role("button", name=name, exact=exact).last.click()

    def see(self, text):
        self.page.get_by_text(text).first.wait_for()

    def left(self):
        """The number of shards that each asset lacks; `quality_stats` counts as one."""
        found = {}
        for node in (ask(self.port, CATALOG) or {}).get("assetNodes", []):
            stats = node["partitionStats"]
            done = stats["numMaterialized"] if stats else len(node["assetMaterializations"])
            if lacking := (stats["numPartitions"] if stats else 1) - done:
                found["/".join(node["assetKey"]["path"])] = lacking
        return found

    def runs(self):
        return ask(self.port, RUNS)["runsOrError"]["results"]

    def backfill(self):
        return ask(self.port, BACKFILLS)["partitionBackfillsOrError"]["results"][0]

    @contextlib.contextmanager
    def launching(self, until):
        """Waits for the run that the block launches to have this status."""
        before = len(self.runs())
        yield
        wait_for(lambda: len(self.runs()) > before, 300)
        self.page.goto("about:blank")  # its polling would slow the run
        wait_for(lambda: self.runs()[0]["status"] in (until, "SUCCESS", "FAILURE"), 600)
        assert self.runs()[0]["status"] == until

    def materialize_all(self, choice, count, until="SUCCESS"):
        self.open("/asset-groups")
        self.press("Materialize all")
        self.see("Partition selection")
        selected = self.page.get_by_text(f"{count} partition{'s' * (count > 1)}", exact=True)
        # The button goes by the assets whose status the dialog has loaded so far.
        wait_for(lambda: self.press(choice, exact=True) or selected.count())
        with self.launching(until):
            self.press("Launch backfill" if count > 1 else "Launch 1 run")


@pytest.mark.acceptance
def test_a_newcomer_captions_and_keeps_a_project_up_to_date_in_a_browser(
    cli, photos, control, port, page, tmp_path
):
    cli.project = scored_project(tmp_path / "it's [2024], My%20Photos? a#b", photos)
    browser, later = Browser(page, port), ("scores", "merged_captions")

    def is_left(count, *assets):
        expected = {**dict.fromkeys(assets, count), "quality_stats": 1} if count else {}
        wait_for(lambda: browser.left() == expected, 300)
        cli("status", code=1 if count else 0)

    with serving(cli.start("ui", "--port", port, "--size", 64, stdout=None, stderr=None)):
        pixels = ("resized_images", "image_embeddings")
        is_left(3, *pixels, "captions/echo", "captions/shout", *later)
        assert ask(port, POOL)["instance"]["poolConfig"] == {"defaultPoolLimit": 1}
        browser.materialize_all("All", 3)
        is_left(0)
        browser.open("/assets/quality_stats")
        browser.see("select key, caption from final_captions")
        browser.see("ant/0.jpg")
        browser.open("/assets/captions/echo")
        browser.see("cat/0.jpg")
        expect(page.get_by_text("cat/0.jpg").first).to_be_in_viewport()

        browser.open("/assets/merged_captions?view=checks")
        with browser.launching("SUCCESS"):
            browser.press("Execute all")
        run = browser.runs()[0]["id"]
        wait_for(lambda: [c["runId"] for c in checks_of_merged(port)] == [run] * 4)
        assert {check["status"] for check in checks_of_merged(port)} == {"SUCCEEDED"}

        (photos / "ant/0.jpg").unlink()
        browser.open("/locations/caption_assets/jobs/scan/playground")
        with browser.launching("SUCCESS"):
            browser.press("Launch Run")
        is_left(1, *later)
        browser.materialize_all("Failed and missing", 1)
        is_left(0)
        assert len(cli.sql("from final_captions")) == 11

        # A new prompt, whose backfill is cancelled when the last shard has begun.
        control.set(wait="the cat")
        control.take("calls")
        cli.edit("a {label}", "the {label}")
        is_left(3, "captions/echo", *later)
        wait_for(lambda: "the {label}" in str(ask(port, PROMPT)), 300)
        browser.materialize_all("Failed and missing", 3, until="STARTED")
        wait_for(lambda: browser.left()["captions/echo"] == 1, 300)
        worker = control.read("loads")[-1]["pid"]
        browser.open(f"/runs/{browser.runs()[0]['id']}")
        browser.see("rank 0: loaded")  # the worker's own output
        browser.open(f"/runs/b/{browser.backfill()['id']}")
        page.get_by_role("button", name="expand_more").first.click()
        page.get_by_text("Cancel backfill").first.click()
        browser.press("Cancel backfill")
        wait_for(lambda: browser.runs()[0]["status"] == "CANCELED", 300)
        assert gone(worker)
        assert browser.left() == {"captions/echo": 1, **dict.fromkeys(later, 3), "quality_stats": 1}

        control.set(refuse="the cat")
        browser.materialize_all("Failed and missing", 3, until="FAILURE")
        assert partitions(port)["merged_captions"] == (2, 1)
        browser.open("/assets/quality_stats")
        browser.see("cat/3.jpg")

        control.set()
        wait_for(lambda: browser.backfill()["status"] == "COMPLETED_FAILED", 300)
        browser.open(f"/runs/{browser.runs()[0]['id']}")
        browser.see("From asset failure")  # in the failure's own message
        page.get_by_role("button", name="arrow_drop_down", exact=True).first.click()
        with browser.launching("SUCCESS"):
            page.get_by_role("menuitem", name="From asset failure").click()
            browser.press("Confirm")  # that the backfill is over
        is_left(0)
        prompts = Counter(call["prompt"] for call in control.read("calls"))
        assert prompts == {"the ant": 3, "the bee": 4, "the cat": 8}
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(
        ["control", "photos", cli.project.name]
    )


@pytest.mark.acceptance
def test_a_scheduled_tick_captions_new_files_and_nothing_else(
    cli, echo_flags, photos, control, port
):
    cli("run", *echo_flags)
    control.take("calls")
    before = cli.stamps("*/*/00000[012].parquet")
    write_photos(photos, "dog/0.jpg", "dog/1.jpg")
    with serving(cli.start("ui", "--port", port, "--cron", "* * * * *", stdout=None, stderr=None)):
        wait_for(lambda: statuses(cli.project) == {"ok": 14}, 300)
        assert partitions(port)["merged_captions"] == (4, 0)
    assert [call["prompt"] for call in control.read("calls")] == ["a dog"] * 2
    assert cli.stamps("*/*/00000[012].parquet") == before
