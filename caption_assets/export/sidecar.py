"""Images with `.txt` files beside them, and the config that kohya's trainers need."""

from collections.abc import Iterator
from pathlib import Path

from caption_assets.export import base
from caption_assets.export.samples import Sample

_CONFIG = """\
# A key here overrides the trainer's flag, so resolution, batch size and repeats are left to those.
[general]
caption_extension = ".txt"
enable_bucket = true # without it, the trainer stops at an image that is not of its exact shape

[[datasets]]

[[datasets.subsets]]
image_dir = "images"
"""


def write_sidecar(samples: Iterator[Sample], folder: Path, options: base.Options) -> list[str]:
    for sample in samples:
        picture = folder / base.save_picture(sample, folder, flat=True)
        # Only a file's first line is read.
        picture.with_suffix(".txt").write_text(" ".join(sample.caption.split()), encoding="utf-8")
    (folder / "dataset.toml").write_text(_CONFIG, encoding="utf-8")
    return [
        "For kohya's trainers: `--dataset_config dataset.toml`, with your `--resolution`. Its "
        "`image_dir` is relative, so train from this folder or make it absolute."
    ]
