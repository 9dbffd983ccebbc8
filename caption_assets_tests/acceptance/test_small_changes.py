"""What an edit or one new image costs as a project grows, and the flags as a caption does."""

import random
import resource
import time

import pyarrow as pa
import pytest
from PIL import Image

from caption_assets.config.schema import DEFAULT_PROMPT, Flags
from caption_assets.steps.flags import with_flags
from caption_assets.store import schemas
from caption_assets_tests.support.pictures import encode
from caption_assets_tests.support.projects import statuses, table
from caption_assets_tests.support.sources import tar_bytes, write_files

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("two_cores")]
SIZES = (10_000, 100_000)
TAR_IMAGES = 2000
REPEATS = 3
MODEL = "python:caption_assets_tests.support.fakes:Instant0"
CORRECTION, EXCLUSION = "`edit` of one caption", "`edit` of one exclusion"
ARRIVAL = "`run` with one new image in a new tar"
MOST_GROWTH = {CORRECTION: 1.5, EXCLUSION: 1.5, ARRIVAL: 1.25}


def write_tar(source, name, count):
    """Of noise, so that the pictures differ in their perceptual hashes too."""
    noise = random.Random(name).randbytes
    images = {f"{n}.jpg": encode(Image.frombytes("L", (16, 16), noise(256))) for n in range(count)}
    write_files(source, {f"{name}.tar": tar_bytes(images)})


def cpu_seconds(cli, *words):
    """Of a whole command, with its workers."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = cli.start(*words)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(cli, folder, count):
    cli.project, source, file = folder / "project", folder / "in", folder / "fix.csv"
    for number in range(count // TAR_IMAGES):
        write_tar(source, f"{number:04d}", TAR_IMAGES)
    cpu_seconds(cli, "run", source, "--model", MODEL)
    ids = table(cli.project, f"select image_id from images order by 1 limit {2 * REPEATS}")
    costs = {row: [] for row in MOST_GROWTH}
    for repeat in range(REPEATS):
        for row, cells in ((CORRECTION, "A bird.,"), (EXCLUSION, ",true")):
            file.write_text(f"image_id,caption,exclude\n{ids.pop()[0]},{cells}")
            costs[row].append(cpu_seconds(cli, "edit", file))
        write_tar(source, f"new{repeat}", 1)
        costs[ARRIVAL].append(cpu_seconds(cli, "run"))
    assert statuses(cli.project) == {"ok": count + REPEATS}
    final = "select count(*), count(*) filter (chosen_from = 'edit') from final_captions"
    assert table(cli.project, final) == [(count, REPEATS)]
    return {row: min(seconds) for row, seconds in costs.items()}


def test_a_small_change_costs_little_more_in_a_large_project(cli, tmp_path, figures):
    small, large = (measure(cli, tmp_path / str(count), count) for count in SIZES)
    for row in MOST_GROWTH:
        figures.show(row, f"{small[row]:.2f} s", "10,000 images")
        figures.show(row, f"{large[row]:.2f} s", "100,000 images")
        figures.at_most(row, f"{large[row] / small[row]:.2f} times", "Growth")
    assert not [row for row, most in MOST_GROWTH.items() if large[row] > most * small[row]]


def flagging_milliseconds(length, count=500):
    """Words recur, as in any long text, so that the costly count of repeated runs is made."""
    rng, words = random.Random(0), [f"word{n}" for n in range(100)]
    captions = [" ".join(rng.choices(words, k=length // 5))[:length] for _ in range(count)]
    rows = pa.Table.from_pylist(
        [{"status": "ok", "caption": text, "prompt": DEFAULT_PROMPT} for text in captions],
        schemas.CAPTIONS,
    )
    seconds = []
    for _ in range(REPEATS):
        started = time.process_time()
        flagged = with_flags(rows, Flags(token_window=0))
        seconds.append(time.process_time() - started)
        assert flagged["flags"].to_pylist() == [[]] * count
    return min(seconds) / count * 1000


def test_the_flags_cost_is_linear_in_a_captions_length(figures):
    short, long = flagging_milliseconds(1000), flagging_milliseconds(8000)
    figures.show("Flagging a caption of 1,000 characters", f"{short:.2f} ms")
    figures.show("Flagging one of 8,000", f"{long:.2f} ms")
    figures.at_most("The longer against the shorter", f"{long / short:.1f} times")
    assert long < 12 * short
