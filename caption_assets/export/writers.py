"""The formats that hold each image with its caption: tables, sidecar files and WebDataset tars."""

import csv
import io
import itertools
import json
import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import tomlkit

from caption_assets.export import base
from caption_assets.export.extras import Extras
from caption_assets.export.formats import RECORD
from caption_assets.export.samples import Sample, one_line, sidecar_endings
from caption_assets.system.prefetch import batches
from caption_assets.text_files import guarded

_KOHYA_CONFIG = """\
# A key here overrides the trainer's flag, so resolution, batch size and repeats are left to those.
[general]
caption_extension = ".txt"
enable_bucket = true # without it, the trainer stops at an image that is not of its exact shape

[[datasets]]
"""
_IMAGEFOLDER_COLUMNS = ("file_name", "image_id", "key", "chosen_from")


def write_parquet(samples: Iterator[Sample], folder: Path, options: base.Options) -> None:
    if (first := next(samples, None)) is None:
        return
    columns, features = dict.fromkeys(RECORD, pa.string()) | {"score": pa.float64()}, {}
    extras = options.extras
    columns |= {field.name: field.type for field in extras.schema}
    columns |= dict.fromkeys(extras.flags, pa.string())
    if first.picture:
        columns["image"], features["image"] = base.IMAGE, {"_type": "Image"}

    def row(sample: Sample) -> base.Row:
        values = _flat(base.record(sample), extras)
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
            cells = _cells(_flat(row, options.extras), options.extras)
            if not number:
                writer.writerow(cells)
            writer.writerow(guarded(v) if isinstance(v, str) else v for v in cells.values())


def _cells(row: dict[str, Any], extras: Extras) -> dict[str, Any]:
    """With a column for each field of an answer. One that nests is JSON."""
    answers = {f"answers_{name}": row.pop(f"answers_{name}") or {} for name in extras.answers}
    for name, (column, field) in extras.fields().items():
        value = answers[column].get(field)
        is_json = isinstance(value, list | dict | bool)
        row[name] = json.dumps(value, ensure_ascii=False) if is_json else value
    return row | extras.variant_cell


def write_imagefolder(samples: Iterator[Sample], folder: Path, options: base.Options) -> list[str]:
    _write_metadata(_rows(samples, folder), folder, options.extras.schema)
    return _mistaken_for_paths(options.extras)


def _mistaken_for_paths(extras: Extras) -> list[str]:
    """A note on the answers' fields that `datasets` would open as pictures, at any depth."""
    names = re.findall(r'"((?:[^"]*_)?file_names?)":', json.dumps(extras.features))
    return [
        f"`datasets` takes the field {name} for a picture's path, and cannot load this folder. "
        "For it, export another format, such as parquet."
        for name in dict.fromkeys(names)
    ]


def _write_metadata(records: Iterator[dict[str, Any]], folder: Path, extras: pa.Schema) -> None:
    """`datasets` infers the types in JSON Lines from the first rows, so what may be null is left
    out, or takes Parquet.
    """
    rows = (
        {name: row[name] for name in _IMAGEFOLDER_COLUMNS}
        | {"text": row["caption"]}
        | {name: row[name] for name in extras.names}
        for row in records
    )
    if not extras:
        with (folder / "metadata.jsonl").open("x", encoding="utf-8") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in rows)
        return
    schema = pa.schema(
        [*((name, pa.string()) for name in (*_IMAGEFOLDER_COLUMNS, "text")), *extras]
    )
    with (folder / "metadata.parquet").open("xb") as file, pq.ParquetWriter(file, schema) as writer:
        for group in batches(rows, lambda _: 0, 10_000, 1):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _rows(samples: Iterator[Sample], folder: Path) -> Iterator[dict[str, Any]]:
    for sample in samples:
        file = {"file_name": base.save_picture(sample, folder)} if sample.picture else {}
        yield file | base.record(sample)


def _flat(record: dict[str, Any], extras: Extras) -> dict[str, Any]:
    """With `flags` and `metadata` as text, which is their type in Parquet and CSV."""
    metadata = json.dumps(record["metadata"], ensure_ascii=False)
    flags = {name: record[name] for name in ("flags", *extras.flags) if record[name] is not None}
    return record | {name: ",".join(each) for name, each in flags.items()} | {"metadata": metadata}


def write_sidecar(samples: Iterator[Sample], folder: Path, options: base.Options) -> list[str]:
    """Images with `.txt` files beside them, and the config that kohya's trainers need."""
    variants, subsets = options.extras.variants, set()
    endings = sidecar_endings(variants)

    def save(sample: Sample) -> dict[str, Any]:
        name = base.save_picture(sample, folder, flat=True)
        subsets.add(posixpath.dirname(name))
        captions = [sample.caption, *(sample.extras[f"caption_{each}"] for each in variants[1:])]
        for ending, caption in zip(endings, captions, strict=True):
            if caption is not None:
                with (folder / f"images/{sample.stem}{ending}").open("x", encoding="utf-8") as file:
                    file.write(one_line(caption))
        return {"file_name": name} | sample.row | sample.extras

    if options.is_plain:
        for sample in samples:
            save(sample)
    else:  # it holds the answers, and lets `datasets` load the folder
        _write_metadata(map(save, samples), folder, options.extras.schema)
    # kohya does not look into a subset's folders.
    tables = (f"\n[[datasets.subsets]]\n{tomlkit.dumps({'image_dir': d})}" for d in sorted(subsets))
    (folder / "dataset.toml").write_text(_KOHYA_CONFIG + "".join(tables), encoding="utf-8")
    notes = [
        "For kohya's trainers: `--dataset_config dataset.toml`, with your `--resolution`. Its "
        "`image_dir` is relative, so train from this folder or make it absolute."
    ]
    if endings[1:]:
        notes.append(
            f"The .txt files hold {variants[0]}. To train on another variant, set its "
            f"`caption_extension` in dataset.toml: {' or '.join(endings[1:])}."
        )
    return notes + _mistaken_for_paths(options.extras)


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
        f"{sample.stem}.jpg": sample.picture.as_jpeg().data,
        f"{sample.stem}.txt": sample.caption.encode(),
        f"{sample.stem}.json": json.dumps(base.record(sample)).encode(),
    }
    return base.Row(members, sum(map(len, members.values())))
