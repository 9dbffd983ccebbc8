"""The formats that hold each image with its caption: tables, sidecar files and WebDataset tars."""

import csv
import io
import itertools
import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from caption_assets.export import base
from caption_assets.export.formats import RECORD
from caption_assets.export.samples import Sample
from caption_assets.text_files import guarded

_KOHYA_CONFIG = """\
# A key here overrides the trainer's flag, so resolution, batch size and repeats are left to those.
[general]
caption_extension = ".txt"
enable_bucket = true # without it, the trainer stops at an image that is not of its exact shape

[[datasets]]

[[datasets.subsets]]
image_dir = "images"
"""


def write_parquet(samples: Iterator[Sample], folder: Path, options: base.Options) -> None:
    if (first := next(samples, None)) is None:
        return
    columns, features = dict.fromkeys(RECORD, pa.string()) | {"score": pa.float64()}, {}
    if first.picture:
        columns["image"], features["image"] = base.IMAGE, {"_type": "Image"}

    def row(sample: Sample) -> base.Row:
        values = _flat(base.record(sample))
        values["image"] = sample.picture and base.image_struct(sample)
        return base.Row(values, base.weight(sample))

    files = base.by_file(map(row, itertools.chain([first], samples)), options, spread=False)
    base.write_parquet(files, pa.schema(columns), features, folder)


def write_jsonl(samples: Iterator[Sample], folder: Path, options: base.Options) -> None:
    with (folder / "captions.jsonl").open("x", encoding="utf-8") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in _rows(samples, folder))


def write_csv(samples: Iterator[Sample], folder: Path, options: base.Options) -> None:
    # The BOM makes Excel read it as UTF-8.
    with (folder / "captions.csv").open("x", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream)
        for number, row in enumerate(_rows(samples, folder)):
            if not number:
                writer.writerow(row)
            writer.writerow(guarded(v) if isinstance(v, str) else v for v in _flat(row).values())


def write_imagefolder(samples: Iterator[Sample], folder: Path, options: base.Options) -> None:
    """Only columns that are never null, as `datasets` infers their types from the first rows."""
    with (folder / "metadata.jsonl").open("x", encoding="utf-8") as stream:
        for row in _rows(samples, folder):
            kept = {name: row[name] for name in ("file_name", "image_id", "key", "chosen_from")}
            stream.write(json.dumps({**kept, "text": row["caption"]}) + "\n")


def _rows(samples: Iterator[Sample], folder: Path) -> Iterator[dict[str, Any]]:
    for sample in samples:
        file = {"file_name": base.save_picture(sample, folder)} if sample.picture else {}
        yield file | base.record(sample)


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """With `flags` and `metadata` as text, which is their type in Parquet and CSV."""
    metadata = json.dumps(record["metadata"], ensure_ascii=False)
    return record | {"flags": ",".join(record["flags"]), "metadata": metadata}


def write_sidecar(samples: Iterator[Sample], folder: Path, options: base.Options) -> list[str]:
    """Images with `.txt` files beside them, and the config that kohya's trainers need."""
    for sample in samples:
        picture = folder / base.save_picture(sample, folder, flat=True)
        # Only a file's first line is read.
        picture.with_suffix(".txt").write_text(" ".join(sample.caption.split()), encoding="utf-8")
    (folder / "dataset.toml").write_text(_KOHYA_CONFIG, encoding="utf-8")
    return [
        "For kohya's trainers: `--dataset_config dataset.toml`, with your `--resolution`. Its "
        "`image_dir` is relative, so train from this folder or make it absolute."
    ]


def write_webdataset(samples: Iterator[Sample], folder: Path, options: base.Options) -> list[str]:
    """Tars of adjacent KEY.jpg, KEY.txt and KEY.json, with the sizes.json that open_clip reads."""
    sizes: Counter[str] = Counter()
    for number, rows in enumerate(base.by_file(map(_tar_members, samples), options, spread=True)):
        with tarfile.open(file := folder / f"{number:06d}.tar", "x") as tar:
            for row in rows:
                for name, data in row.content.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
                sizes[file.name] += 1
    (folder / "sizes.json").write_text(json.dumps(sizes, indent=1))
    return [
        f"For open_clip, from this folder: `--train-data '{{000000..{len(sizes) - 1:06d}}}.tar' "
        f"--train-num-samples {sizes.total()}`. It needs a tar for each loader, so `--workers` "
        f"times GPUs may be at most {len(sizes):,}; `export --samples-per-file` sets another count."
    ]


def _tar_members(sample: Sample) -> base.Row:
    assert sample.picture
    members = {
        f"{sample.id}.jpg": sample.picture.as_jpeg().data,
        f"{sample.id}.txt": sample.caption.encode(),
        f"{sample.id}.json": json.dumps(base.record(sample)).encode(),
    }
    return base.Row(members, sum(map(len, members.values())))
