"""Decides which columns hold the image, the label and the text, and fills members from rows."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from caption_assets.errors import UsageError
from caption_assets.sources.base import Context, Member, is_image, printable

Row = Mapping[str, Any]

# By role, the usual names. A later group counts only if no column is in an earlier one.
USUAL = {
    "label": (
        {"label", "class", "category", "class name", "label name", "image/class/text"},
        {"cls", "labels", "image/class/synset"},
        {"image/class/label"},
    ),
    "text": (
        {"text", "caption", "txt", "captions", "alt text", "alt", "source text", "image/caption"},
        {"description"},
    ),
}
PATH_NAMES = {"file name", "filename", "file", "path", "file path", "filepath", "image", "img"}
PATH_NAMES |= {"image path", "img path", "image file", "images", "url", "image url"}
_URL = re.compile(r"\s*https?://", re.I)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


class NoImages(UsageError):
    """A container or manifest that holds none. Beside others that do, it is only skipped."""


def plain_name(name: str) -> str:
    """Equal for names that differ in case, spaces, dashes and underscores."""
    return " ".join(re.sub(r"[_-]", " ", name).lower().split())


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(_URL.match(value))


def is_path(value: object) -> bool:
    return isinstance(value, str) and is_image(value.strip()) and not is_url(value)


def _is_base64(value: object) -> bool:
    """By how JPEG, PNG, GIF and WebP files start."""
    start = r"\W{0,2}(b')?(data:image/|(/9j/|iVBORw0K|R0lGOD|UklGR)[\w+/-]{32})"
    return any(isinstance(item, str) and re.match(start, item) for item in as_list(value))


def urls_only(where: str, column: str) -> NoImages:
    return NoImages(
        f"{where} has URLs in its column {column!r}, not images. Download them with img2dataset "
        "(--output_format webdataset), and give the folder that it writes."
    )


@dataclass(frozen=True)
class Columns:
    image: str
    label: str | None
    text: str | None
    of: str = ""  # the file that has them, if it is not the images' own

    def describe(self) -> dict[str, str]:
        roles = {"image": self.image, "label": self.label, "text": self.text}
        return {role: name for role, name in roles.items() if name}

    def origin(self, name: str) -> str:
        return f"{name!r} in {self.of}" if self.of else f"the column {name!r}"


def choose_columns(
    context: Context,
    where: str,
    names: Sequence[str],
    sample: Sequence[Row],
    pictures: Sequence[str] = (),
    classes: Collection[str] = (),
) -> Columns:
    """`pictures` are known to hold images, and `classes` are typed as labels."""

    def pick(role: str, groups: Iterable[Sequence[str]]) -> str | None:
        if (wanted := getattr(context.settings, f"{role}_column")) is not None:
            same = [name for name in names if plain_name(name) == plain_name(wanted)]
            if wanted == "none" or same:
                return wanted if wanted in same else next(iter(same), None)
            raise (NoImages if role == "image" else UsageError)(
                f"{where} has no column {wanted!r}. Give --{role}-column one of: {_list(names)}."
            )
        candidates = next(filter(None, groups), [])
        if len(candidates) > 1:
            none = "" if role == "image" else ", or none"
            raise UsageError(
                f"{where} has several columns that could be the {role}: {_list(candidates)}. "
                f"Choose with --{role}-column NAME{none}."
            )
        return next(iter(candidates), None)

    def mostly(test: Any) -> list[str]:
        def passes(name: str) -> bool:
            values = [v for row in sample for v in as_list(row.get(name)) if v not in (None, "")]
            return sum(map(test, values)) * 2 > len(values)

        return [name for name in names if passes(name)]

    def usual(role: str) -> list[list[str]]:
        return [
            [n for n in names if plain_name(n) in group and n != image] for group in USUAL[role]
        ]

    urls = mostly(is_url)
    named = [n for n in mostly(lambda v: isinstance(v, str)) if plain_name(n) in PATH_NAMES]
    named = [n for n in named if n not in urls]
    image = pick("image", [pictures, mostly(is_path), named, mostly(_is_base64)[:1]])
    if image in urls or (image is None and urls):
        raise urls_only(where, image or urls[0])
    if image is None:
        raise NoImages(
            f"{where} has no column of images or their paths, only {_list(names) or 'none'}. "
            "If one is, name it with --image-column."
        )
    if any(_is_base64(row.get(image)) for row in sample):
        raise NoImages(
            f"{where} holds its images as base64 text, in the column {image!r}. Decode them to "
            "files, and give their folder or a list of their paths."
        )
    labels = usual("label")
    typed = [[name for name in labels[0] if name in classes], list(classes)]
    columns = Columns(image, pick("label", typed + labels), pick("text", usual("text")))
    context.findings.columns |= columns.describe()
    return columns


def loose_columns(context: Context, row: Row) -> Columns:
    """For one image's own JSON file, which need not have the keys that the others have."""

    def pick(role: str) -> str | None:
        wanted = getattr(context.settings, f"{role}_column")
        groups = USUAL[role] if wanted is None else [{plain_name(wanted)}]
        return next((n for group in groups for n in row if plain_name(n) in group), None)

    return Columns("", pick("label"), pick("text"), ".json files")


def fill(member: Member, row: Row, columns: Columns, context: Context) -> Member:
    """For a row that is all there is to say of its image."""
    assign(member, row, columns, context)
    context.findings.sample(member)
    return member


def assign(member: Member, row: Row, columns: Columns, context: Context) -> None:
    """Every value of the row that JSON can hold passes through to the metadata."""
    if columns.label:
        label = row.get(columns.label)
        member.label = None if label == -1 else as_text(label, ", ")  # as test splits have it
        member.label_from = columns.origin(columns.label)
    if columns.text:
        member.source_text = as_text(as_list(row.get(columns.text))[:1])
        member.text_from = columns.origin(columns.text)
    earlier = {} if member.metadata == "{}" else json.loads(member.metadata)
    member.metadata = _ENCODER.encode(earlier | _jsonable(row))
    if len(member.metadata) > context.settings.max_record_bytes:
        oversized(member, context)


def oversized(member: Member, context: Context) -> None:
    limit = context.settings.max_record_bytes
    member.error = f"its text is over the limit; raise max_record_bytes ({limit}) to include it"
    member.label, member.source_text, member.metadata = None, None, "{}"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_text(value: Any, separator: str = "") -> str | None:
    """None for what is blank, and for what is neither text nor a number."""
    parts = [str(v) for v in as_list(value) if isinstance(v, (str, int, float)) and v == v]
    text = separator.join(parts).replace("\r\n", "\n").replace("\0", "").strip()
    return printable(text) or None


def _jsonable(value: Any, depth: int = 0) -> Any:
    match value:
        case str():
            return printable(value)
        case None | bool() | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Mapping() if depth < 50:
            return {
                printable(str(key)): _jsonable(item, depth + 1)
                for key, item in value.items()
                if not isinstance(item, bytes)
            }
        case list() | tuple() if depth < 50:
            return [_jsonable(item, depth + 1) for item in value]
        case bytes() | Mapping() | list() | tuple():
            return None
    return str(value)  # dates, decimals


def _list(names: Sequence[str]) -> str:
    return ", ".join(printable(name[:80]) for name in names[:30])
