"""What a scan costs at size. SCAN_IMAGES sets the size of the large ones, to try a smaller."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import time

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.projects import project, table
from caption_assets_tests.support.sources import tar_bytes, write_files

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("two_cores")]
FULL_SIZE = 20_000_000
IMAGES = int(os.environ.get("SCAN_IMAGES", FULL_SIZE))
GROUP = 2000  # images in each folder or container. All are links to one, to spare the disk.
TINY = encode(picture(size=(16, 16)), optimize=True)
NAMES = [f"{number:06}.jpg" for number in range(GROUP)]
SCAN = """
import json, pathlib, sys, time
import dagster  # a real scan runs within it
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace

class Listener(Progress):
    def detail(self, text):
        heard.append(time.monotonic())

heard = [time.monotonic()]
[changes] = scan(Workspace(Project.open(pathlib.Path(sys.argv[1]))), Listener())
heard.append(time.monotonic())
print(json.dumps([changes.counts(), max(b - a for a, b in zip(heard, heard[1:]))]))
"""


def folders(root, groups):
    write_files(root / "one", dict.fromkeys(NAMES, TINY))
    (root / "in").mkdir()
    for group in range(groups):
        (root / f"in/n{group:08}").symlink_to(root / "one")
    return root / "in"


def manifest(root, groups):
    with (path := folders(root, groups) / "list.csv").open("w") as file:
        file.write("path,caption\n")
        for name in NAMES:  # not in the order of the paths, which would be the easy case
            file.writelines(f"n{g:08}/{name},A photo of thing {g}.\n" for g in range(groups))
    return path


def linked(root, groups, file):
    (root / "in").mkdir()
    for group in range(groups):
        (root / f"in/{group:05}{file.suffix}").symlink_to(file)
    return root / "in"


def tars(root, groups):
    write_files(root, {"one.tar": tar_bytes(dict.fromkeys(NAMES, TINY))})
    return linked(root, groups, root / "one.tar")


def parquet_files(root, groups):
    rows = pa.table({"image": [TINY] * GROUP, "caption": [f"A photo, {name}." for name in NAMES]})
    pq.write_table(rows, root / "one.parquet", row_group_size=100)
    return linked(root, groups, root / "one.parquet")


SOURCES = {
    "One CSV manifest": manifest,
    "Parquet files": parquet_files,
}


def measured_scan(folder):
    """The scan's counts, its minutes, and the peak GB of all its processes."""
    started, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-c", SCAN, folder], stdout=subprocess.PIPE)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    counts, longest_silence = json.loads(process.communicate()[0])
    assert longest_silence < 10
    assert peak < 2e9
    return counts, (time.monotonic() - started) / 60, peak / 1e9


@pytest.mark.parametrize("row", SOURCES, ids=[write.__name__ for write in SOURCES.values()])
def test_20_million_images_are_scanned_in_bounded_memory(tmp_path, figures, report, row):
    source = SOURCES[row](tmp_path, groups := IMAGES // GROUP)
    folder = project(tmp_path / "project", source, top="")
    for column, kind in (("First scan", "new"), ("Rescan", "unchanged")):
        counts, minutes, gigabytes = measured_scan(folder)
        assert counts[kind] == counts["found"] == groups * GROUP
        report(f"{row}, {column}, {IMAGES:,} images: {minutes:.1f} min, {gigabytes:.2f} GB")
        if IMAGES == FULL_SIZE:
            figures.show(row, f"{minutes:.1f} min", column)
            figures.at_most(row, f"{gigabytes:.2f} GB", f"{column}: memory")
    shutil.rmtree(tmp_path)


def test_a_scan_of_one_new_tar_costs_the_same_beside_more_tars(tmp_path, figures):
    seconds = []
    for images in (10_000, 100_000):
        source = tars(root := tmp_path / str(images), images // GROUP)
        folder, tries = project(root / "project", source, top=""), []
        scan(Workspace(Project.open(folder)), Progress())
        for number in range(5):
            write_files(source, {f"new{number}.tar": tar_bytes({"0.jpg": TINY})})
            started = time.process_time()
            [changes] = scan(Workspace(Project.open(folder)), Progress())
            tries.append(time.process_time() - started)
            assert (changes.new, changes.unchanged) == (1, images + number)
        seconds.append(min(tries))
    figures.show(
        "A scan that finds one new tar beside 10,000 / 100,000 images",
        " / ".join(f"{1000 * each:.0f} ms" for each in seconds),
    )
    assert seconds[1] - seconds[0] < 0.1


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def test_2000_small_tars_cost_little_more_than_2_large(cli, tmp_path, figures):
    """A JPEG may end in any bytes, which makes each file unique."""
    images, seconds = [(f"{n}.jpg", TINY + str(n).encode()) for n in range(10_000)], []
    for count in (2000, 2):
        files = {f"{n:04}.tar": tar_bytes(images[n::count]) for n in range(count)}
        source = write_files(tmp_path / f"in{count}", files)
        cli.project, before = tmp_path / f"project{count}", children_cpu_seconds()
        output = (process := cli.start("prepare", source)).communicate()[0]
        seconds.append(children_cpu_seconds() - before)
        assert process.returncode == 0, output
        assert table(cli.project, "select count(*) from images where status = 'ok'") == [(10_000,)]
    figures.show(
        "`prepare` of 10,000 tiny images in 2,000 tars / in 2 tars",
        " / ".join(f"{each:.1f} s" for each in seconds),
    )
    figures.at_most("2,000 tars against 2", f"{seconds[0] / seconds[1]:.2f}")
    assert seconds[0] <= 1.5 * seconds[1]
