"""The formats by name. Imports no writer, so that `--help` can list them."""

from typing import Any, Literal, NamedTuple

# What is exported of an image, in the types of `datasets`. A list or a dict nests.
RECORD: dict[str, Any] = {
    **dict.fromkeys(("image_id", "source", "key", "caption", "chosen_from"), "string"),
    "label": "string",
    "source_text": "string",
    "score": "float64",
    "flags": ["string"],
    "metadata": "json",
}
_PARQUET = ("data/*.parquet",)
_IMAGES = ("metadata.*", "images/**/*[gGpP]")  # .jpg, .png and .webp, and no .txt


class Format(NamedTuple):
    writer: str  # a `Writer` in this package
    needs_images: bool = True
    streamed: bool = False  # trainers read its files from start to end, so it is shuffled
    # For the dataset card: what `datasets` would not find itself, or would guess from a few rows.
    config: dict[str, Any] | None = None
    features: dict[str, Any] | None = None
    untyped: bool = False  # its parser needs the features too, or would read a label "007" as 7
    patterns: tuple[str, ...] = ()  # of the files that `datasets` reads, if it has no `config`
    # What it names for an image: its file, that and its sidecars, a tar's members, or nothing.
    files: Literal["images", "sidecars", "members"] | None = "images"
    several_captions: bool = True  # for one image
    answers: bool = True


FORMATS = {
    "parquet": Format(
        "writers:write_parquet", needs_images=False, streamed=True, patterns=_PARQUET, files=None
    ),
    "jsonl": Format(
        "writers:write_jsonl",
        needs_images=False,
        config={"data_files": "captions.jsonl"},
        features={"file_name": "string", **RECORD},
    ),
    "csv": Format(
        "writers:write_csv",
        needs_images=False,
        # Otherwise pandas reads a label such as "NA" or "None" as null.
        config={"data_files": "captions.csv", "keep_default_na": False, "na_values": [""]},
        features={"file_name": "string", **RECORD, "flags": "string"},
        untyped=True,
    ),
    "imagefolder": Format("writers:write_imagefolder", patterns=_IMAGES),
    "sidecar": Format("writers:write_sidecar", patterns=_IMAGES, files="sidecars"),
    "webdataset": Format(
        "writers:write_webdataset",
        streamed=True,
        config={"data_files": "*.tar"},
        features={
            "jpg": "image",
            "txt": "string",
            "json": RECORD,
            "__key__": "string",
            "__url__": "string",
        },
        files="members",
    ),
    "conversations": Format(
        "conversations:write_conversations",
        streamed=True,
        patterns=_PARQUET,
        files=None,
        several_captions=False,
        answers=False,
    ),
    "llava": Format(
        "conversations:write_llava",
        config={"data_files": "llava.json"},
        several_captions=False,
        answers=False,
    ),
}
