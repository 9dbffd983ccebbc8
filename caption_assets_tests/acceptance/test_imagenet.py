"""The ImageNet job with real weights: `bench`, and then whole runs. Its tests share both."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from caption_assets.config.schema import Score
from caption_assets_tests.support.commands import COMMAND, Cli
from caption_assets_tests.support.data import imagenet_flags, real_model
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import table

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("two_cores")]
SMALL, LARGE = "smolvlm2-256m", "smolvlm2-500m"
PINNED = ["--device", "cpu", "--dtype", "float32"]  # which every machine has
PHOTOS = 256  # all of them
SAMPLE = 32  # two of B's batches, and all of C's slots
CAPTIONS = "select key, caption from captions"


@dataclass
class Run:
    project: Path
    seconds: float
    memory: float  # GB: the most that any one of its processes held
    lines: list[tuple[float, str]]  # what it printed, and when

    def when(self, start):
        """Of the last line that starts so."""
        return max(seconds for seconds, line in self.lines if line.startswith(start))

    @property
    def scoring_seconds(self):
        return self.when("Building the tables") - self.when(f"Fetching {Score().model}")


def job_flags(model):
    real_model(model)  # so that no download is timed
    return [*imagenet_flags(), "--model", model, *PINNED]


def run(project, *words):
    started, peak = time.monotonic(), 0
    with Cli(project, None).start("run", *words) as process, ThreadPoolExecutor(1) as reader:
        lines = reader.submit(list, ((time.monotonic() - started, x) for x in process.stdout))
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(process.pid).children(recursive=True)
                peak = max([peak, *(child.memory_info().rss for child in children)])
            time.sleep(0.25)
    assert process.returncode == 0, "".join(line for _, line in lines.result())
    return Run(project, time.monotonic() - started, peak / 1e9, lines.result())


def json_of(project, *words):
    with Cli(project, None).start(*words, "--json", stderr=None) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return json.loads(output)


def least_seconds(tries, *commands):
    """Of each command. They are tried in rounds."""

    def seconds(command):
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started

    rounds = [[seconds(command) for command in commands] for _ in range(tries)]
    return map(min, zip(*rounds, strict=True))


def bench(folder, model, *words):
    [race] = json_of(folder / "none", "bench", *job_flags(model), "--images", SAMPLE, *words)
    assert race["contenders"]["B"]["captions"] == race["contenders"]["C"]["captions"]
    return race


def milliseconds(contender):
    phases = contender["phase_seconds"]
    return " / ".join(f"{1000 * phases[name]:,.0f}" for name in ("vision", "prefill", "decode"))


def show_race(figures, name, race):
    b, c = (race["contenders"][letter] for letter in "BC")
    figures.at_least(f"{name}: C/B", f"{race['ratios']['C/B']:.2f}")
    figures.at_least(f"{name}: C's share of the matmul rate", f"{race['matmul_share']['C']:.0%}")
    figures.show(f"{name}: B's share of the matmul rate", f"{race['matmul_share']['B']:.0%}")
    figures.show(f"{name}: B, images/s", f"{b['images_per_second']:.2f}")
    figures.show(f"{name}: C, images/s", f"{c['images_per_second']:.2f}")
    figures.show(f"{name}: B's vision / prefill / decode, ms an image", milliseconds(b))
    figures.show(f"{name}: C's vision / prefill / decode, ms an image", milliseconds(c))
    figures.show(f"{name}: B's idle decode slots", f"{b['idle_share']:.0%}")
    assert c["idle_share"] == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("DAGSTER_HOME", raising=False)  # the shared runs precede any test's fixtures
        yield tmp_path_factory.mktemp("imagenet")


@pytest.fixture(scope="module")
def race(folder):
    return bench(folder, SMALL, "--slow-images", 1, "--quantize", "int8")


@pytest.fixture(scope="module")
def job(folder):
    real_model(Score().model)
    return run(folder / "job", *job_flags(SMALL), "--workers", 1)


def test_the_500m_speed(folder, figures):
    show_race(figures, "500M", bench(folder, LARGE, "--slow-images", 0))


def test_the_256m_speed(race, figures):
    show_race(figures, "256M", race)
    figures.at_least("256M: C/A", f"{race['ratios']['C/A']:.0f}")
    figures.show("256M: A, images/s", f"{race['contenders']['A']['images_per_second']:.3f}")
    figures.show("The matmul rate", f"{race['matmul_flops'] / 1e9:,.0f} GFLOP/s")


def test_int8_speed(race, figures):
    assert race["contenders"]["D"]["provenance"]["quantize"] == "int8"
    figures.at_least("int8 against float32, D/C", f"{race['ratios']['D/C']:.2f}")
    figures.at_least("int8 against `generate`, D/B", f"{race['ratios']['D/B']:.1f}")


def test_the_job_captions_each_photo_once(job, cli):
    cli.project = job.project
    rows = cli.sql("select label, caption, score from captions join images using (image_id)")
    assert len(rows) == PHOTOS
    assert all(row["caption"] and row["score"] is not None for row in rows)
    assert sum(row["label"].lower() in row["caption"].lower() for row in rows) > PHOTOS / 2
    launches = set((job.project / "logs").iterdir())
    assert len(launches) == 2  # the captioner and the scorer
    assert "already done" in cli("run").out
    assert set((job.project / "logs").iterdir()) == launches


@pytest.fixture(scope="module")
def fixed(folder):
    """The seconds of a whole run of a new project with one image, less that image's.

    The least of three, as for the imports: the first may read libraries and weights from the disk.
    """
    real_model(SMALL)
    photo = write_photos(folder / "photo", "a.jpg")
    flags = ["--model", SMALL, *PINNED, "--max-new-tokens", 11, "--no-score"]
    runs = [run(folder / f"one{number}", photo, *flags) for number in range(3)]
    return min(r.seconds - table(r.project, "select seconds from captions")[0][0] for r in runs)


def test_the_jobs_fixed_cost(fixed, figures):
    [imports] = least_seconds(3, [sys.executable, "-c", "import dagster, torch"])
    figures.show("Fixed cost with cached weights", f"{fixed:.0f} s")
    figures.at_most("That, against importing torch and Dagster", f"{fixed / imports:.1f} times")


def test_the_job_costs_little_beyond_the_engine(race, job, fixed, figures):
    rate = race["contenders"]["C"]["images_per_second"]
    unscored = job.seconds - job.scoring_seconds
    kept = PHOTOS / (unscored - fixed) / rate
    figures.at_least("Its rate, less scoring and the fixed cost, as a share of C's", f"{kept:.0%}")
    figures.at_most("What scoring adds", f"{job.scoring_seconds / unscored:.0%}")
    figures.at_most("The worker's memory", f"{job.memory:.1f} GB")


def test_the_job_takes_as_long_as_estimated(job, tmp_path, figures):
    shutil.copy(job.project / "captions.toml", tmp_path)
    seconds = 3600 * json_of(tmp_path, "estimate")["hours"][1]
    figures.show("`estimate` / the run", f"{seconds:,.0f} s / {job.seconds:,.0f} s")
    shorter, longer = sorted([seconds, job.seconds])
    figures.at_least("The shorter of those, as a share of the longer", f"{shorter / longer:.0%}")


def test_the_job_with_two_workers_gives_the_same_captions(job, cli):
    run(cli.project, *job_flags(SMALL), "--workers", 2, "--limit", SAMPLE, "--no-score")
    [log] = (cli.project / "logs").iterdir()
    assert log.read_text().count(" loaded ") == 2
    captions, cli.project = cli.pairs(CAPTIONS), job.project
    assert len(captions) == SAMPLE
    assert captions.items() <= cli.pairs(CAPTIONS).items()


def test_help_is_instant(figures):
    ours, least = least_seconds(10, [*COMMAND, "--help"], [sys.executable, "-c", "import typer"])
    figures.show("`--help`", f"{ours:.2f} s")
    figures.at_most("That, against importing Typer", f"{ours / least:.1f} times")
