"""How well the filter's columns tell spoilt photos from untouched ones, and what they cost.

Thresholds come from the ImageNet photos. The figures are of the COCO and CC12M photos.
"""

import contextlib
import itertools
import os
import shutil
import subprocess
import tarfile
import time

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from caption_assets import images
from caption_assets.bench.turns import Processes, take_turns
from caption_assets.config.schema import Filter
from caption_assets.steps.similar_hashes import similar_hashes
from caption_assets_tests.support import inline
from caption_assets_tests.support.commands import COMMAND
from caption_assets_tests.support.data import ROOT, resized, shared
from caption_assets_tests.support.pictures import encode
from caption_assets_tests.support.projects import table
from caption_assets_tests.support.sources import write_files

pytestmark = pytest.mark.acceptance
PHRASE = "a stock photo with a watermark"


def read(pattern):
    folder, _, names = pattern.partition("/")
    return [file.read_bytes() for file in sorted(shared(folder).glob(names))]


@pytest.fixture(scope="module")
def unseen():
    with tarfile.open(shared("containers/cc12m-train-0000.tar")) as tar:
        web = [tar.extractfile(each).read() for each in tar if each.name.endswith(".jpg")]
    return read("coco/val2017/*") + web


def auc(higher, lower):
    return (np.array(higher)[:, None] > np.array(lower)).mean()


def test_sharpness_finds_blur(unseen, figures):
    def blur(share):
        return lambda photo: photo.filter(ImageFilter.GaussianBlur(share * max(photo.size)))

    def sharpness(change):
        files = (encode(change(images.decode(file)), quality=85) for file in unseen)
        return np.array([resized(file).measures["sharpness"] for file in files])

    untouched = np.array([resized(file).measures["sharpness"] for file in unseen])
    figures.show("Untouched", f"{np.median(untouched):.0f}", "Median")
    figures.at_most("Untouched", f"{np.mean(untouched <= 20):.0%}", "Dropped at 20")
    dark = sharpness(lambda photo: photo.point(lambda value: value // 4))
    figures.show("Darkened to a quarter", f"{np.median(dark):.0f}", "Median")
    figures.at_most("Darkened to a quarter", f"{np.mean(dark <= 20):.0%}", "Dropped at 20")
    for row, change in {
        "Blurred by 0.2%": blur(0.002),
        "Blurred by 0.4%": blur(0.004),
        "Blurred by 1%": blur(0.01),
        "Shaken by 4%": lambda p: p.filter(ImageFilter.BoxBlur((0.02 * max(p.size), 0))),
    }.items():
        found = sharpness(change)
        figures.show(row, f"{np.median(found):.0f}", "Median")
        figures.at_least(row, f"{np.mean(found <= 20):.0%}", "Dropped at 20")
        figures.at_least(row, f"{auc(untouched, found):.3f}", "AUC")


def test_the_default_distance_finds_copies(unseen, figures):
    def bits(a, b):
        return 64 if None in (a, b) else ((a ^ b) % 2**64).bit_count()

    def copy(file, scale, quality):
        photo = images.decode(file)
        size = (round(photo.width * scale), round(photo.height * scale))
        return encode(photo.resize(size), quality=quality)

    hashes = [resized(file).measures["phash"] for file in unseen]
    for scale, quality in ((0.75, 75), (0.5, 60), (0.3, 40)):
        copies = [resized(copy(file, scale, quality)).measures["phash"] for file in unseen]
        found = np.mean(np.array(list(map(bits, hashes, copies))) <= Filter().duplicate_distance)
        figures.at_least(f"Copies found at {scale:.0%} size, quality {quality}", f"{found:.0%}")
    hashes += [resized(file).measures["phash"] for file in read("imagenet/*/*")]
    least = min(itertools.starmap(bits, itertools.combinations(hashes, 2)))
    figures.at_least(f"The least distance among {len(hashes)} different photos", f"{least} bits")

    many = pa.array(np.random.default_rng(0).integers(-(2**63), 2**63, 1_300_000))
    for distance in (4, 6):
        started = time.process_time()
        similar_hashes(many, distance)
        row = f"Searching 1.3 million random hashes at distance {distance}"
        figures.show(row, f"{time.process_time() - started:.1f} s")


def stamped(file, kind):
    photo = images.decode(file).convert("RGBA")
    (width, height), layer = photo.size, Image.new("RGBA", photo.size, (255, 255, 255, 0))
    draw, font = ImageDraw.Draw(layer), ImageFont.load_default(width // 16)
    if kind == "tiled":
        for row, column in itertools.product(range(5), range(3)):
            place = ((column - row % 2 / 2) * width / 2.2, (row + 0.3) * height / 5)
            draw.text(place, "PhotoStock", (255, 255, 255, 130), font)
        layer = layer.rotate(20, Image.Resampling.BICUBIC)
    elif kind == "corner":
        draw.text((width * 0.98, height * 0.98), "© PhotoStock", (255, 255, 255, 220), font, "rd")
    return encode(Image.alpha_composite(photo, layer).convert("RGB"), quality=90)


def test_a_phrase_finds_watermarks(cli, tmp_path, monkeypatch, figures):
    sets = {"choose": read("imagenet/*/*")[::8], "report": read("coco/val2017/*")}
    files = {
        f"{name}_{kind}/{number}.jpg": stamped(file, kind)
        for name, photos in sets.items()
        for kind in ("none", "tiled", "corner")[: 2 if name == "choose" else 3]
        for number, file in enumerate(photos)
    }
    write_files(cli.project, {"captions.toml": f'[similarity]\nwatermark = "{PHRASE}"\n'})
    inline.use(monkeypatch)
    cli("prepare", write_files(tmp_path / "in", files), "--score")
    rows = cli.pairs("select label, list(similarity_watermark) from images group by label")
    found = {label: np.array(values) for label, values in rows.items()}
    clean, marked = found["choose_none"], found["choose_tiled"]
    steps = np.arange(-40, 40) / 200
    errors = np.array([np.sum(clean >= step) + np.sum(marked < step) for step in steps])
    threshold = np.median(steps[errors == errors.min()])
    untouched, column = found["report_none"], f"Dropped at {threshold:.3f}"
    figures.at_most("No stamp", f"{np.mean(untouched >= threshold):.0%}", column)
    for row, kind in (("Text all over, half transparent", "tiled"), ("In a corner", "corner")):
        figures.at_least(row, f"{np.mean(found[f'report_{kind}'] >= threshold):.0%}", column)
        figures.at_least(row, f"{auc(found[f'report_{kind}'], untouched):.2f}", "AUC")


ONLY_A_HASH = """
def measure(picture):
    small = picture.resize((32, 32), Image.Resampling.BOX, reducing_gap=1.0).convert("L")
    low = (_COSINES @ np.asarray(small, np.float32) @ _COSINES.T).ravel()
    return {"phash": int.from_bytes(np.packbits(low > 0).tobytes(), signed=True)}
"""


@pytest.mark.usefixtures("two_cores")
def test_the_measures_add_little_to_prepare(tmp_path, figures):
    """Against a copy of the package that takes only the cheapest perceptual hash."""
    photos = list(shared("imagenet").glob("*/*"))
    for copy, file in itertools.product(range(50), photos):
        (folder := tmp_path / "in" / str(copy)).mkdir(parents=True, exist_ok=True)
        (folder / file.name).symlink_to(file.resolve())
    sides, processes = [], []
    with contextlib.ExitStack() as stack:
        for name, addition in (("with", ""), ("without", ONLY_A_HASH)):
            package = shutil.copytree(ROOT / "caption_assets", tmp_path / name / "caption_assets")
            with (package / "images/measures.py").open("a") as module:
                module.write(addition)
            log = stack.enter_context((package.parent / "log").open("w"))
            process = subprocess.Popen(
                [*COMMAND, "prepare", tmp_path / "in"],
                cwd=package.parent,
                env={**os.environ, "PYTHONPATH": str(package.parent)},
                stdout=log,
                stderr=log,
                process_group=0,
            )
            processes.append(process)
            sides.append(Processes([process], 1))
            stack.callback(sides[-1].kill)
        take_turns(sides)
    assert [process.returncode for process in processes] == [0, 0]
    for name, measured in (("with", 50 * len(photos)), ("without", 0)):
        project = tmp_path / name / "captions"
        assert table(project, "select count(sharpness) from images") == [(measured,)]
        shutil.rmtree(project)
    added = sides[0].seconds / sides[1].seconds - 1
    figures.show("The measures' addition to `prepare`", f"{added:.1%}")
    assert added < 0.1
