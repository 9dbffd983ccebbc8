"""The recipes with real weights, by the commands that their pages give."""

import io
import json
import shutil
import subprocess
import tarfile

import pytest
from PIL import Image, ImageFilter

from caption_assets_tests.support.commands import COMMAND
from caption_assets_tests.support.data import shared
from caption_assets_tests.support.projects import table

pytestmark = pytest.mark.acceptance
MODEL = ("--model", "smolvlm2-500m")  # a GPU would get a larger one


def command(folder, *words):
    ran = subprocess.run(
        [*COMMAND, *map(str, words), "--json"], cwd=folder, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads(ran.stdout)


def clip_tokens(text):
    """By open_clip's tokenizer, which shares no code with ours. With the start and end tokens."""
    from open_clip.tokenizer import SimpleTokenizer

    return len(SimpleTokenizer().encode(text)) + 2


def write_junk(folder, tar):
    """Blurred photos are of others than the tar's, or they would be dropped as copies too."""
    folder.mkdir()
    for number, file in enumerate(sorted(shared("coco/val2017").iterdir())[:3]):
        blurred = Image.open(file).filter(ImageFilter.GaussianBlur(3 * (number + 1)))
        blurred.save(folder / f"blurred_{number}.jpg")
    for colour in ("white", "black", "grey"):
        Image.new("RGB", (512, 512), colour).save(folder / f"blank_{colour}.jpg")
    with tarfile.open(tar) as archive:
        photos = [archive.extractfile(m).read() for m in archive if m.name.endswith(".jpg")]
    (folder / "copy_exact.jpg").write_bytes(photos[0])
    for number, data in enumerate(photos[1:3]):
        photo = Image.open(io.BytesIO(data))
        smaller = photo.resize((photo.width * 2 // 3, photo.height * 2 // 3))
        smaller.save(folder / f"copy_smaller_{number}.jpg", quality=60)
    return len(photos)


def test_text_to_image_takes_a_tar_and_junk_to_one_webdataset(tmp_path, report):
    import datasets
    import pyarrow.parquet as pq
    import webdataset

    tar, project = shared("containers/cc12m-train-0000.tar"), tmp_path / "captions"
    photos = write_junk(junk := tmp_path / "junk", tar)
    shutil.copy(sorted(shared("coco/val2017").iterdir())[3], junk / "no_alt_text.jpg")
    command(tmp_path, "run", tar, junk, "--recipe", "text-to-image", *MODEL)
    command(tmp_path, "export", "--format", "webdataset", "--variant", "all", "--out", "train")

    dropped = dict(table(project, "select image_id, key from images where skipped = 'filter'"))
    assert sorted(dropped.values()) == sorted(
        {f.name for f in junk.iterdir()} - {"no_alt_text.jpg"}
    )
    stored = [
        pq.read_table(file)["image_id"] for file in project.glob("store/captions/*/*.parquet")
    ]
    asked = [id for column in stored for id in column.to_pylist()]
    assert (len(asked), dropped.keys() & set(asked)) == (4 * (photos + 1), set())

    tars = sorted(map(str, tmp_path.glob("train/**/*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode("pil"))
    loaded = datasets.load_dataset(str(tmp_path / "train"), cache_dir=str(tmp_path / "cache"))
    rows = {row["__key__"]: row for row in loaded["train"]}
    flagged = "select captioner, key from captions where list_contains(flags, 'mismatch')"
    mismatches = table(project, flagged)
    emptied = table(project, "select captioner, key from captions where pruned = ''")
    assert len(samples) == len(rows) == photos + 1 - sum(name == "short" for name, _ in mismatches)
    assert sum(all(s["json"][f"caption_{n}"] for n in ("long", "fused")) for s in samples) >= 27
    for sample in samples:
        fields, row = sample["json"], rows[sample["__key__"]]
        short, long, fused = (fields[f"caption_{name}"] for name in ("main", "long", "fused"))
        report(f"{fields['key']} {fields['answers_facts']}\n  {short}\n  {long}\n  {fused}")
        assert (row["txt"], row["jpg"].size) == (sample["txt"], sample["jpg"].size)
        for name in ("caption_long", "caption_fused", "answers_facts"):
            assert row["json"][name] == fields[name]
        assert sample["txt"] == short
        assert long or ("long", fields["key"]) in mismatches + emptied
        assert clip_tokens(fused) <= 77 if fused else ("fused", fields["key"]) in mismatches
        assert clip_tokens(short) <= 77
    lengths = [sum(len(s["json"][f"caption_{n}"] or "") for s in samples) for n in ("main", "long")]
    assert lengths[1] > 2 * lengths[0]
    assert {s["json"]["answers_facts"]["style"] for s in samples} == {"photo", "illustration"}
    types = loaded["train"].features["json"]["answers_facts"]
    assert types == dict.fromkeys(["subject", "style"], datasets.Value("string"))

    fusions = """select source_text, short.caption, fused.prompt, fused.caption from images
        join captions short using (image_id) join captions fused using (image_id)
        where short.captioner = 'short' and fused.captioner = 'fused'"""
    for alt_text, short, prompt, fused in table(project, fusions):
        assert short in prompt
        assert alt_text.strip() in prompt if alt_text else fused == short


def test_lora_takes_photos_to_sidecars_in_two_commands_and_a_later_photo_too(tmp_path, report):
    (photos := tmp_path / "photos").mkdir()
    *first, later = sorted(shared("coco/val2017").iterdir())[:16]

    def two_commands():
        command(tmp_path, "run", photos, "--recipe", "lora", "--trigger", "ohwx dog", *MODEL)
        command(tmp_path, "export", "--in-place")
        texts = {file.stem: file.read_text().strip() for file in photos.glob("*.txt")}
        assert texts.keys() == {file.stem for file in photos.glob("*.jpg")}
        for text in texts.values():
            assert text.startswith("ohwx dog, ") and text.count("ohwx") == 1
            assert 8 < clip_tokens(text) <= 77
        return {file: file.stat().st_mtime_ns for file in photos.glob("*.txt")}

    for file in first:
        shutil.copy(file, photos)
    before, config = two_commands(), (tmp_path / "captions/captions.toml").read_bytes()
    shutil.copy(later, photos)
    after = two_commands()
    report("\n".join(f"{file.name} {file.read_text().strip()}" for file in sorted(after)))
    assert (len(before), len(after)) == (15, 16)
    assert before.items() <= after.items()
    assert (tmp_path / "captions/captions.toml").read_bytes() == config
    generated = "select count(*) from captions where seconds is not null"
    assert table(tmp_path / "captions", generated) == [(16,)]
