"""Formats with a row for each image: Parquet, JSON Lines, CSV, and `datasets`' image folder."""

import csv
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from caption_assets.export import base
from caption_assets.export.formats import RECORD
from caption_assets.export.samples import Sample
from caption_assets.text_files import guarded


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
