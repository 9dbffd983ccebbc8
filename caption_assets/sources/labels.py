"""Reads a file that gives each class its name."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

from caption_assets.errors import UsageError, describe
from caption_assets.sources.base import Findings, printable, read_text
from caption_assets.sources.rows import parse_json
from caption_assets.system.urls import as_os_errors, open_url

_FORMS = "Write one class to a line, as in `n01440764 tench`, or use CSV or a JSON object."
_SYNSET = re.compile(r"n\d{8}")
_ID = re.compile(r"n\d{8}|\d+")
_HEADERS = {"name", "names", "label", "labels", "class", "classes", "class name", "class_name"}


def read_labels(
    url: str, encoding: str | None = None, findings: Findings | None = None
) -> dict[str, str]:
    """From the label that a source has, such as a folder's name, to the name that people use."""
    fs, path = open_url(url)
    try:
        with as_os_errors(fs), fs.open(path, "rb") as stream:
            data = stream.read()
    except OSError as error:
        raise UsageError(
            f"Cannot read the labels file {url}: {describe(error)}. Correct the path with --labels."
        ) from None
    text = read_text(url, data, encoding, findings or Findings()).replace("\0", "").strip()
    names: dict[str, str] = {}
    try:
        for label, name in _json_pairs(text) if text.startswith(("{", "[")) else _line_pairs(text):
            label, name = printable(label.strip()), printable(" ".join(name.split()))
            if _SYNSET.fullmatch(label):
                name = name.split(",")[0].strip()  # WordNet lists synonyms after the usual name
            if name and names.setdefault(label, name) != name:
                raise ValueError(f"{label!r} is named both {names[label]!r} and {name!r}")
        if not names:
            raise ValueError("it names no class")
    except (ValueError, csv.Error) as error:
        raise UsageError(f"Cannot use the labels file {url}: {error}. {_FORMS}") from None
    return names


def _json_pairs(text: str) -> Iterator[tuple[str, str]]:
    value = parse_json(text)
    for label, entry in value.items() if isinstance(value, dict) else enumerate(value):
        match entry:
            case str():
                yield str(label), entry
            case [str(synset), str(name)]:  # imagenet_class_index.json
                yield synset, name.replace("_", " ")
            case _:
                raise ValueError(f"the entry for {label!r} is not a name")


def _line_pairs(text: str) -> Iterator[tuple[str, str]]:
    lines = [
        line.strip()
        for line in text.split("\n")
        if line.strip(" \t\xa0,;") and not line.lstrip().startswith(("#", "sep="))
    ]

    def mostly(pattern: str) -> bool:
        return sum(bool(re.match(pattern, line)) for line in lines) * 2 > len(lines)

    # An id with a digit comes first, as its names may hold commas: "n01 tench, Tinca tinca".
    spaced = [line.split(None, 1) for line in lines]
    if mostly(r"[^\s,;]*\d[^\s,;]*[ \xa0]+[^\s,;]"):
        rows = [[row[0].rstrip(":"), *row[1:]] for row in spaced]
    elif delimiter := next((d for d in "\t;," if mostly(f".*{d}")), None):
        stream = io.StringIO("\n".join(lines))
        rows = list(csv.reader(stream, delimiter=delimiter, skipinitialspace=True))
    elif all(len(row) == 2 for row in spaced) and len(dict(spaced)) == len(spaced):
        rows = spaced
    else:  # one name a line, for classes numbered from 0
        top = text.split("\n", 2)
        titled = len(top) > 2 and not top[1].strip() and "\n\n" not in top[2]
        names = [
            line for line in lines[titled:] if line.lower() not in _HEADERS or line != lines[titled]
        ]
        rows = [[str(number), line] for number, line in enumerate(names)]
    for label, *rest in rows:
        # A class may have both a number and a synset before its name.
        if len(rest) == 1 and _SYNSET.fullmatch(label) and re.fullmatch(r"\d+ \S+", rest[0]):
            rest = rest[0].replace("_", " ").split(" ", 1)  # ImageNet's map_clsloc.txt
        more = list(itertools.takewhile(_ID.fullmatch, rest[:-1]))
        if rest:
            yield from ((id, rest[len(more)]) for id in [label, *filter(_SYNSET.fullmatch, more)])
