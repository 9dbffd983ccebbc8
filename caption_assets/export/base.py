"""What the writers share."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from caption_assets.export.extras import Extras
from caption_assets.export.formats import RECORD
from caption_assets.export.samples import Sample
from caption_assets.export.splits import Splits
from caption_assets.system.prefetch import batches

FILE_BYTES = 500 << 20
IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_FILE_SAMPLES = 10_000
_GROUP_ROWS, _GROUP_BYTES = 100, 64 << 20


@dataclass(frozen=True)
class Options:
    instruction: str = "Describe this image."
    pack_tokens: int = 0  # 0: one sample in each row
    pack_images: int = 3
    image_tokens: int = 64
    tokenizer: Path | None = None
    shuffle: bool | None = None  # None: if the format is streamed
    seed: int = 0
    samples_per_file: int = 0  # 0: by the format
    splits: Splits = field(default_factory=Splits)
    original_names: bool = False
    # `export` fills these in.
    extras: Extras = field(default_factory=Extras)
    total: int = 0  # the samples to expect

    @property
    def is_plain(self) -> bool:
        """Whether it has one caption for each id, in one split."""
        return not (self.splits or self.original_names or self.extras.schema)


class Row(NamedTuple):
    content: Any
    size: int  # in bytes
    samples: int = 1


# Fills the folder, and may return sentences for the user and the dataset card.
Writer = Callable[[Iterator[Sample], Path, Options], list[str] | None]


def record(sample: Sample) -> dict[str, Any]:
    # Python reads and writes NaN and integers of any size, which stop the parsers of `datasets`.
    metadata = json.loads(
        sample.row["metadata"],
        parse_constant=lambda _: None,
        parse_int=lambda digits: number if abs(number := int(digits)) < 1 << 63 else digits,
    )
    return {name: sample.row[name] for name in RECORD} | {"metadata": metadata} | sample.extras


def save_picture(sample: Sample, folder: Path, *, flat: bool = False) -> str:
    """Returns its path within `folder`. An id never collides, and spells no split's name."""
    assert sample.picture
    name = f"images/{'' if flat or sample.original_name else f'{sample.id[:2]}/'}{sample.file}"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("xb") as stream:
        stream.write(sample.picture.data)
    return name


def image_struct(sample: Sample) -> dict[str, Any]:
    assert sample.picture
    return {"bytes": sample.picture.data, "path": sample.file}


def weight(sample: Sample) -> int:
    return len(sample.caption) + (len(sample.picture.data) if sample.picture else 0)


def by_file(rows: Iterable[Row], options: Options, spread: bool) -> Iterator[Iterator[Row]]:
    """The rows of each file, which must be used up before the next.

    `spread` is for trainers that give each loader whole files: they get many, equally full.
    """
    rows, left = iter(rows), options.total
    wanted = _file_count(options.total) if spread else 1
    most_bytes = math.inf if options.samples_per_file else FILE_BYTES

    def one_file(first: Row, most: int) -> Iterator[Row]:
        nonlocal left
        count = size = 0
        for row in itertools.chain([first], rows):
            yield row
            count, size = count + row.samples, size + row.size
            if count >= most or size >= most_bytes:
                break
        left -= count

    for number, first in enumerate(rows):
        yield one_file(first, options.samples_per_file or math.ceil(left / max(1, wanted - number)))


def _file_count(samples: int) -> int:
    """A count of files that divides evenly among the loaders of one GPU, or of eight."""
    return 8 if samples < 1000 else 64 * math.ceil(samples / (64 * _FILE_SAMPLES))


def write_parquet(
    files: Iterable[Iterator[Row]], schema: pa.Schema, features: dict[str, Any], folder: Path
) -> None:
    """`features` tells `datasets` which columns are pictures."""
    schema = schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    group_rows = _GROUP_ROWS if features else 100_000
    (folder / "data").mkdir()
    for number, rows in enumerate(files):
        file = folder / f"data/part-{number:05d}.parquet"
        with file.open("xb") as stream, pq.ParquetWriter(stream, schema) as writer:
            for group in batches(rows, lambda row: row.size, group_rows, _GROUP_BYTES):
                writer.write_table(pa.Table.from_pylist([row.content for row in group], schema))
