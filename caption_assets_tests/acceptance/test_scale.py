"""The pipeline's own cost: ImageNet's size in tiny images, through instant models."""

import contextlib
import shutil
import time
from dataclasses import dataclass

import psutil
import pytest

from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.tables.build import build_tables
from caption_assets_tests.support.machines import duckdb_sees
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.projects import statuses, table
from caption_assets_tests.support.sources import write_files

pytestmark = pytest.mark.acceptance
CAPTIONERS = 3


@dataclass
class Cost:
    whole: float  # seconds
    resizing: float
    memory: float  # GB, of all processes together
    tables: dict[int, float]  # by the cores that DuckDB sees
    status: float
    edit: float  # the slower of a correction and an exclusion


def write_source(folder, count):
    """A JPEG may end in any bytes, which makes each file unique."""
    data = encode(picture(size=(16, 16)), optimize=True)
    for label in range(count // 1300):
        (folder / f"n{label:08d}").mkdir(parents=True)
        for number in range(1300):
            name = f"n{label:08d}/n{label:08d}_{number}.JPEG"
            (folder / name).write_bytes(data + name.encode())


def measure(cli, folder, count, monkeypatch):
    write_source(folder / "in", count)
    cli.project = folder / "project"
    scorer = "python:caption_assets_tests.support.machines:InstantScorer"
    write_files(cli.project, {"captions.toml": f'[score]\nenabled = true\nmodel = "{scorer}"'})
    flags = [folder / "in", "--prompt", "The image shows a {label}. Caption it in one sentence."]
    for number in range(CAPTIONERS):
        flags += ["--model", f"python:caption_assets_tests.support.fakes:Instant{number}"]
    memory, resizing, started = 0, [], time.monotonic()
    with (folder / "output").open("w+") as output:
        process = cli.start("run", *flags, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                memory = max(memory, sum(member.memory_info().rss for member in family))
            # Up to the line that sums it up.
            lines = [x for x in (folder / "output").read_text().split("\n") if x[:8] == "Resizing"]
            if len(resizing) < bool(lines) + any(", in " in line for line in lines):
                resizing.append(time.monotonic())
            time.sleep(0.25)
    whole = time.monotonic() - started
    assert process.returncode == 0, (folder / "output").read_text()
    assert statuses(cli.project) == {"ok": count * CAPTIONERS}
    assert len(cli.stamps("merged/*")) == count // 2000

    tables = {}
    for cores in (2, 64, 192):
        (cli.project / "captions.duckdb").unlink()  # so that they are built whole
        with monkeypatch.context() as patch:
            duckdb_sees(patch, cores, gigabytes=16)
            started = time.monotonic()
            build_tables(Workspace(Project.open(cli.project)), Progress())
            tables[cores] = time.monotonic() - started
        assert table(cli.project, "select images from win_rates") == [(count,)] * 6
        assert table(cli.project, "select count(*) from final_captions") == [(count,)]
    started = time.monotonic()
    assert "Nothing is left" in cli.start("status").communicate()[0]
    status, edits = time.monotonic() - started, []
    for row in ("n00000001/n00000001_1.JPEG,A bird.,", "n00000009/n00000009_1.JPEG,,true"):
        (folder / "fix.csv").write_text(f"key,caption,exclude\n{row}")
        started = time.monotonic()
        assert cli.start("edit", folder / "fix.csv").wait() == 0
        edits.append(time.monotonic() - started)
    final = "select count(*), count(*) filter (chosen_from = 'edit') from final_captions"
    assert table(cli.project, final) == [(count - 1, 1)]
    return Cost(whole, resizing[1] - resizing[0], memory / 1e9, tables, status, max(edits))


@pytest.mark.usefixtures("two_cores")
def test_imagenets_size_costs_little_and_grows_linearly(cli, tmp_path, figures, monkeypatch):
    costs = []
    for count, column in ((130_000, "130,000 images"), (1_300_000, "1.3 million images")):
        costs.append(cost := measure(cli, tmp_path / str(count), count, monkeypatch))
        each = cost.whole / count / CAPTIONERS * 1000
        figures.show("The whole run", f"{cost.whole:,.0f} s", column)
        figures.show(
            "Of that, resizing, beside the first captioner", f"{cost.resizing:,.0f} s", column
        )
        figures.show("The whole run, for each caption", f"{each:.2f} ms", column)
        figures.at_most("Memory of all processes", f"{cost.memory:.1f} GB", column)
        figures.show("A full build of the tables", f"{cost.tables[2]:.0f} s", column)
        figures.show("The same, with DuckDB set to 64 cores", f"{cost.tables[64]:.0f} s", column)
        figures.show("The same, with DuckDB set to 192 cores", f"{cost.tables[192]:.0f} s", column)
        figures.show("`status`", f"{cost.status:.1f} s", column)
        cli("report", "--out", page := tmp_path / "report.html")
        assert page.stat().st_size < 10e6
        shutil.rmtree(tmp_path / str(count))
    growth = f"{cost.whole / costs[0].whole:.1f} times"
    figures.at_most("The whole run, against the smaller one", growth, column)
    figures.show("An `edit` at 1.3 million images", f"{cost.edit:.1f} s")
    figures.at_most("That, as a share of a full build", f"{cost.edit / cost.tables[2]:.1%}")
    assert cost.edit < cost.tables[2] / 10
