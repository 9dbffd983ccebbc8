"""The speed of scanning and resizing. Each side is timed as a whole process."""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import pytest

from caption_assets.bench.turns import Processes, take_turns
from caption_assets.system.processes import usable_cores
from caption_assets_tests.support.commands import COMMAND
from caption_assets_tests.support.data import shared
from caption_assets_tests.support.sources import JPEGS

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("two_cores")]
COPIES = 80  # of the ImageNet sample
FOLDERS = 100  # of 1,000 files
DATA_LOADER = """
import sys
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

class Saving(datasets.ImageFolder):
    def __getitem__(self, index):
        super().__getitem__(index)[0].save(f"{sys.argv[2]}/{index}.jpg", quality=95)
        return index

steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(256)])
for _ in DataLoader(Saving(sys.argv[1], steps), batch_size=64, num_workers=int(sys.argv[3])):
    pass
"""


def seconds(process):
    started = time.monotonic()
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return time.monotonic() - started, output


def test_prepare_beats_a_data_loader(cli, tmp_path, figures):
    source, out, log = tmp_path / "in", tmp_path / "out", tmp_path / "log"
    photos = list(shared("imagenet").glob("*/*"))
    for copy in range(COPIES):
        (source / str(copy)).mkdir(parents=True)
        for file in photos:
            (source / str(copy) / file.name).symlink_to(file.resolve())
    out.mkdir()
    count = len(photos) * COPIES
    os.sync()  # or `prepare`'s own syncs would wait for other tests' files
    with contextlib.ExitStack() as stack:
        stream, started = stack.enter_context(log.open("w")), []

        def start(command, expected_seconds):
            started.append(subprocess.Popen(command, stdout=stream, stderr=stream, process_group=0))
            stack.callback((side := Processes(started[-1:], expected_seconds)).kill)
            return side

        # Only the ratio of the expected times matters.
        theirs = start([sys.executable, "-c", DATA_LOADER, source, out, str(usable_cores())], 4)
        ours = start([*COMMAND, *cli.arguments("prepare", source, "--size", 256, "--crop")], 3)
        take_turns([theirs, ours])
    assert [process.returncode for process in started] == [0, 0], log.read_text()
    assert f"{count:,} ok" in log.read_text()
    assert len(list(out.iterdir())) == count
    for folder in (out, cli.project):
        shutil.rmtree(folder)
    figures.at_least("`prepare` against the DataLoader", f"{theirs.seconds / ours.seconds:.2f}")
    rates = f"{count / ours.seconds:,.0f} / {count / theirs.seconds:,.0f}"
    figures.show("`prepare` / the DataLoader, images/s", rates)


def test_a_rescan_of_100000_files(cli, tmp_path, figures):
    for label in range(FOLDERS):
        (folder := tmp_path / "in" / str(label)).mkdir(parents=True)
        for number in range(1000):
            (folder / f"{number}.jpg").write_bytes(JPEGS[number % len(JPEGS)])
    first, _ = seconds(cli.start("prepare", tmp_path / "in"))
    again, output = seconds(cli.start("prepare"))
    assert f"found {1000 * FOLDERS:,} images in image files (0 new, 0 changed, 0 removed)" in output
    figures.show("A whole second `prepare` of 100,000 unchanged tiny files", f"{again:.1f} s")
    figures.at_most("That, as a share of the first", f"{again / first:.0%}")
