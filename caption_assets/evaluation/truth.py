"""Reads references, boxes and synonyms, and finds their images, as `--annotations` does."""

import contextlib
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from caption_assets.config.schema import SourceSettings
from caption_assets.errors import UsageError, describe
from caption_assets.evaluation.objects import Phrase, Vocabulary, phrase
from caption_assets.evaluation.overlap import has_words
from caption_assets.evaluation.results import EvaluationTruth
from caption_assets.sources import rows
from caption_assets.sources.annotations import Matcher, is_list, is_usual_list
from caption_assets.sources.base import Context, Findings, Member, extension, printable
from caption_assets.sources.columns import as_list, as_text
from caption_assets.sources.conventions import LIST_WORDS, stem, words
from caption_assets.sources.lists import clean_path, list_columns, paths_of, read_list
from caption_assets.sources.sidecars import TEXT_EXTENSIONS
from caption_assets.sources.source import Source
from caption_assets.sources.tree import Tree
from caption_assets.steps.workspace import Workspace

SOURCE = "source"  # the origin of references that came with the images
_REREAD_BYTES = 32 << 20  # of a source's own list. Flickr30k's has 13 MB
_SIDECAR_BYTES = 8 << 20
_MOST_LISTS = 8  # of a source, that are looked into


class NoMatch(UsageError):
    """A file that was read names none of the images."""


@dataclass(frozen=True)
class TruthFiles:
    """The absolute paths or URLs that the user gave, and how to read the references."""

    references: str | None = None
    boxes: str | None = None
    synonyms: str | None = None
    image_column: str | None = None
    text_column: str | None = None
    encoding: str | None = None


class Image(NamedTuple):
    image_id: str
    source: str
    key: str


# Gives the project's images whose file names, in any case and with or without their extension,
# are among those given. It may give more. So memory follows the list's size, not the project's.
Lookup = Callable[[set[str]], Iterable[Image]]


@dataclass
class Truth:
    """What the files say of the images, by `image_id`."""

    references: dict[str, list[str]] | None = None  # None: the source's are used
    references_from: EvaluationTruth | None = None
    objects: dict[str, set[str]] | None = None
    boxes_from: EvaluationTruth | None = None
    vocabulary: Vocabulary | None = None
    notes: list[str] = field(default_factory=list)


def read_truth(workspace: Workspace, files: TruthFiles, lookup: Lookup) -> Truth:
    if files.synonyms and not files.boxes:
        raise UsageError("--synonyms names the classes of object boxes, so give --boxes too.")
    columns = {"image_column": files.image_column, "text_column": files.text_column}
    if any(columns.values()) and not files.references:
        raise UsageError("--image-column and --text-column are those of --references. Give that.")
    try:
        settings = SourceSettings(name="truth", path="-", encoding=files.encoding or None)
    except ValueError:
        raise UsageError("Give --encoding a name such as utf-8, cp1252 or gbk.") from None
    context = _context(settings.model_copy(update=columns))
    truth, images = Truth(), _Images(workspace, lookup)
    if files.references:
        with _reading(files.references, "--references") as tree:
            _read_references(tree, images, context, truth)
    if files.boxes:
        with _reading(files.boxes, "--boxes") as tree:
            classes = _read_boxes(tree, images, context, truth)
        synonyms: dict[Phrase, str] = {}
        if files.synonyms:
            with _reading(files.synonyms, "--synonyms") as tree:
                synonyms = _read_synonyms(tree, classes, context)
        truth.vocabulary = Vocabulary(classes, synonyms)
    truth.notes += [*context.findings.notes, *context.findings.encoding_notes()]
    return truth


def _context(settings: SourceSettings) -> Context:
    return Context(settings, 0, Findings()).changed(layout="auto", label_column="none")


@contextlib.contextmanager
def _reading(url: str, flag: str) -> Iterator[Tree]:
    try:
        if (tree := Tree(url)).is_folder and not tree.fs.exists(tree.root):
            raise UsageError(f"{url} does not exist. Check the path given to {flag}.")
        yield tree
    except OSError as error:
        raise UsageError(f"Cannot read {url}: {describe(error)}. Check {flag}.") from None


class _Images:
    """Matches the paths in a list with the project's images."""

    def __init__(self, workspace: Workspace, lookup: Lookup) -> None:
        self._lookup = lookup
        roots = {name: root for name in workspace.sources if (root := _root(workspace, name))}
        # Keys start at the sources' common folder, so that train/1.jpg is not val/1.jpg.
        self._top = posixpath.commonpath(list(roots.values())) if roots else None
        self._folders = {name: posixpath.relpath(root, self._top) for name, root in roots.items()}

    def place(self, tree: Tree) -> str:
        """The folder of a list among the keys, or "" if it lies outside the sources."""
        inside = posixpath.relpath(tree.root, self._top) if tree.local and self._top else "."
        return "" if inside.startswith(".") else f"{inside}/"

    def match(self, name: str, paths: Collection[str], anywhere: bool) -> dict[str, list[str]]:
        """The ids of the images that each path in the list `name` may mean."""
        leaves = {posixpath.basename(clean_path(path)) for path in paths}
        members, ids = [], {}
        for image in self._lookup(leaves):
            folder = self._folders.get(image.source, ".")
            members.append(Member(image.key if folder == "." else f"{folder}/{image.key}"))
            ids[id(members[-1])] = image.image_id
        found = Matcher(members).match(name, paths, anywhere=anywhere)
        return {path: [ids[id(member)] for member in each] for path, each in found.items()}


def _root(workspace: Workspace, name: str) -> str | None:
    """None for a source that is not on this machine."""
    tree = source.local_tree() if isinstance(source := workspace.open(name), Source) else None
    return tree.root if tree else None


@dataclass
class _Matched:
    """The values of a file's rows, by image."""

    values: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    unmatched: int = 0
    ambiguous: int = 0
    example: str = ""  # of a name that fits no image, or several

    def add(self, path: str, ids: Sequence[str], values: Iterable[str], rows: int = 1) -> None:
        if len(ids) == 1:
            self.values[ids[0]] += values
        else:
            self.example = self.example or printable(path)
            self.unmatched += 0 if ids else rows
            self.ambiguous += rows if ids else 0

    def summary(self, url: str, what: str) -> EvaluationTruth:
        if not (self.values or self.example):
            raise UsageError(f"{url} holds no {what}. Check that it is the right one, and whole.")
        if not self.values:
            fits = "several images" if self.ambiguous > self.unmatched else "no image"
            raise NoMatch(
                f"{url} has {what} for none of the images: its {self.example!r} fits {fits}. "
                "Name each by its path within the source."
            )
        return EvaluationTruth(
            origin=url, images=len(self.values), unmatched=self.unmatched, ambiguous=self.ambiguous
        )


def _read_references(tree: Tree, images: _Images, context: Context, truth: Truth) -> None:
    """A text file with an image's name is its reference. Other files are lists."""
    names = [entry.name for entry in tree.entries(Counter()) if entry.size]
    texts = [name for name in names if extension(name) in TEXT_EXTENSIONS]
    owners = images.match(images.place(tree), [stem(name) for name in texts], anywhere=True)
    matched = _Matched()
    if any(owners.values()):
        for name in texts:
            ids = owners[stem(name)]
            own = _texts(_text(tree, name, context, _SIDECAR_BYTES)) if len(ids) == 1 else []
            matched.add(name, ids, own)
        if count := sum("\n" in text for each in matched.values.values() for text in each):
            context.findings.note(
                f"{count:,} files of references have several lines, and each file is read as one "
                "reference. If each line is one, give a list with a row for each."
            )
    elif not tree.is_folder:
        for name in names:
            _read_list(tree, name, images, context, matched)
    elif lists := [name for name in names if is_list(name) and name not in texts]:
        raise UsageError(
            f"{tree.url} has no .txt file with an image's name. If {lists[0]} in it has the "
            "references, give its path to --references."
        )
    elif texts:
        matched.add(texts[0], [], [])
    matched.values = {id: each for id, each in matched.values.items() if each}
    truth.references_from = matched.summary(tree.url, "references")
    truth.references = matched.values


def _read_list(
    tree: Tree, name: str, images: _Images, context: Context, into: _Matched, least_rows: int = 1
) -> None:
    """Keeps every row of an image, where a source keeps the first."""
    placed = images.place(tree) + name
    table = read_list(name, _bytes(tree, name, rows.MAX_BYTES), context)
    if not table.rows:
        return
    columns = list_columns(
        name, table, context, lambda ids: any(images.match(placed, ids, False).values())
    )
    if columns.text is None:
        raise UsageError(
            f"{name} has no column of captions, only {', '.join(table.names[:30])}. Call it "
            "`caption`, or name it with `evaluate --text-column`."
        )
    listed: dict[str, list[str]] = defaultdict(list)
    counts = Counter[str]()
    for _, row in table.rows:
        for path in paths_of([row], columns.image):
            listed[path] += _texts(row.get(columns.text))
            counts[path] += 1
    if table.kind == "COCO" and not any(listed.values()):
        raise UsageError(f"{name} has no captions. If it has object boxes, give it to --boxes.")
    if table.damaged:
        number, reason = table.damaged[0]
        context.findings.note(
            f"{len(table.damaged):,} lines of {name} are not used. Line {number} is {reason}."
        )
    paths = [path for path in listed if counts[path] >= least_rows]
    for path, ids in images.match(placed, paths, anywhere=table.kind == "COCO").items():
        into.add(path, ids, listed[path], counts[path])


def _texts(cell: Any) -> list[str]:
    return [text for value in as_list(cell) if (text := as_text(value)) and has_words(text)]


def _bytes(tree: Tree, name: str, limit: int) -> bytes:
    if (data := tree.read(name, limit)) is None:
        raise UsageError(f"{name} is over {limit >> 20:,} MiB. Give a part of it.")
    return data


def _text(tree: Tree, name: str, context: Context, limit: int) -> str:
    rows.refuse_workbook(name, data := _bytes(tree, name, limit))
    return context.text(name, data)


def _one_file(tree: Tree, flag: str) -> str:
    if tree.is_folder or len(names := [entry.name for entry in tree.entries(Counter())]) != 1:
        raise UsageError(f"{tree.url} is not one file. Give {flag} a file's path.")
    return names[0]


def _read_boxes(tree: Tree, images: _Images, context: Context, truth: Truth) -> list[str]:
    """Returns the classes. An image that is listed with no box holds none of them."""
    name = _one_file(tree, "--boxes")
    form = "COCO's instances file, with `images`, `categories` and `annotations`"
    try:
        whole = rows.parse_json(_text(tree, name, context, rows.MAX_BYTES))
        spellings: dict[Phrase, str] = {}
        classes = {
            str(each["id"]): spellings.setdefault(phrase(each["name"]), each["name"].strip())
            for each in whole["categories"]
        }
        paths = {str(each["id"]): each["file_name"].strip() for each in whole["images"]}
        boxes = [(str(each["image_id"]), str(each["category_id"])) for each in whole["annotations"]]
    except KeyError as error:
        raise UsageError(f"{name} lacks {error.args[0]!r}. Give --boxes {form}.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot read {name} ({error}). Give --boxes {form}.") from None
    listed: dict[str, list[str]] = {path: [] for path in paths.values()}
    for image, category in boxes:
        if category not in classes:
            raise UsageError(f"{name} has a box of category {category}. Add that to `categories`.")
        if image in paths:
            listed[paths[image]].append(classes[category])
    if not any(listed.values()):
        raise UsageError(f"{name} has no box for any of its images. Give --boxes {form}.")
    matched = _Matched()
    for path, ids in images.match(images.place(tree) + name, listed, anywhere=True).items():
        matched.add(path, ids, listed[path])
    truth.boxes_from = matched.summary(tree.url, "boxes")
    truth.objects = {id: set(found) for id, found in matched.values.items()}
    return list(spellings.values())


def _read_synonyms(tree: Tree, classes: Sequence[str], context: Context) -> dict[Phrase, str]:
    """A line is for the first class that it names."""
    name, known = _one_file(tree, "--synonyms"), {phrase(each): each for each in classes}
    synonyms: dict[Phrase, str] = {}
    unused = []
    for number, line in enumerate(_text(tree, name, context, _SIDECAR_BYTES).split("\n"), 1):
        phrases = [each for cell in re.split(r"[,;:|\t]", line) if (each := phrase(cell))]
        if line.lstrip('" ').startswith("#") or not phrases:
            continue
        if (meant := next((known[each] for each in phrases if each in known), None)) is None:
            unused.append(f"line {number} ({' '.join(phrases[0])[:40]!r})")
            continue
        for each in phrases:
            if each not in known and synonyms.setdefault(each, meant) != meant:
                raise UsageError(
                    f"Line {number} of {name} gives {' '.join(each)!r} to {meant}, and an earlier "
                    f"line to {synonyms[each]}. Remove one."
                )
    if not synonyms:
        raise UsageError(
            f"{name} has no synonym for any class of the boxes, such as {classes[0]!r}. Give "
            "--synonyms a line for each class: its name and its other names, with commas between."
        )
    if unused:
        context.findings.note(
            f"{len(unused):,} lines of {name} name no class of the boxes and are not used, such "
            f"as {unused[0]}."
        )
    return synonyms


def source_references(
    workspace: Workspace, sample: Sequence[Mapping[str, Any]]
) -> dict[str, list[str]]:
    """All the texts that came with these rows of `images`, by id. `source_text` is the first."""
    found, single = {}, defaultdict(list)
    for row in sample:
        text, values = row["source_text"], rows.parse_json(row["metadata"] or "{}").values()
        lists = [v for v in values if isinstance(v, list) and text and as_text(v[:1]) == text]
        found[row["image_id"]] = _texts(max(lists, key=len, default=text))
        if text and not lists:
            single[row["source"]].append(row)
    for source, own in single.items():
        found |= _further_rows(workspace, source, own)
    return found


def _further_rows(
    workspace: Workspace, source: str, sample: Sequence[Mapping[str, Any]]
) -> dict[str, list[str]]:
    """Flickr's lists have a row for each caption, and a scan stores only an image's first.

    A list counts for an image only if it starts with the stored text, so no other is mistaken
    for the one that was scanned.
    """
    own = [Image(row["image_id"], source, row["key"]) for row in sample]
    images, found = _Images(workspace, lambda _: own), dict[str, list[str]]()
    for path in _lists_of(workspace, source):
        matched, context = _Matched(), _context(workspace.sources[source])
        with contextlib.suppress(UsageError, OSError):  # it is no list of captions
            if os.path.getsize(path) <= _REREAD_BYTES:
                name = posixpath.basename(path)
                _read_list(Tree(path), name, images, context, matched, least_rows=2)
        for row in sample:
            if (texts := matched.values[row["image_id"]])[:1] == [row["source_text"]]:
                found.setdefault(row["image_id"], texts)
    return found


def _lists_of(workspace: Workspace, source: str) -> list[str]:
    """The local files that a source's texts may have come from."""
    settings = workspace.sources[source]
    named = map(workspace.project.locate, filter(None, [settings.annotations, settings.path]))
    paths, folders = [], []
    for path in named:
        if os.path.isdir(path):
            folders.append(path)
        elif is_list(path) and os.path.isfile(path):
            paths.append(path)
    for folder in folders:  # which grows
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if not LIST_WORDS.isdisjoint(words(entry.name)):
                        folders.append(entry.path)
                elif is_usual_list(entry.name):
                    paths.append(entry.path)
    return sorted(paths)[:_MOST_LISTS]
