"""Tars of adjacent KEY.jpg, KEY.txt and KEY.json, with the sizes.json that open_clip reads."""

import io
import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from caption_assets.export import base
from caption_assets.export.samples import Sample


def write_webdataset(samples: Iterator[Sample], folder: Path, options: base.Options) -> list[str]:
    sizes: Counter[str] = Counter()
    for number, rows in enumerate(base.by_file(map(_members, samples), options, spread=True)):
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


def _members(sample: Sample) -> base.Row:
    assert sample.picture
    members = {
        f"{sample.id}.jpg": sample.picture.as_jpeg().data,
        f"{sample.id}.txt": sample.caption.encode(),
        f"{sample.id}.json": json.dumps(base.record(sample)).encode(),
    }
    return base.Row(members, sum(map(len, members.values())))
