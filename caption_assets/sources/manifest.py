"""Lists that name image files: CSV, TSV, JSON, JSON Lines, COCO, or Parquet with paths."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator

from caption_assets.errors import UsageError
from caption_assets.sources import rows
from caption_assets.sources.base import EXAMPLE_CHARS, MISSING, SPECIAL, Context, Member
from caption_assets.sources.columns import Columns, NoImages, as_list, as_text, fill, is_url
from caption_assets.sources.conventions import is_boxes, same, stem
from caption_assets.sources.folder import file_member
from caption_assets.sources.lists import SAMPLE_ROWS, clean_path, list_columns, paths_of, read_list
from caption_assets.sources.locating import Locator
from caption_assets.sources.tree import Entry, Tree


def list_text_manifest(tree: Tree, name: str, context: Context) -> Iterator[Member]:
    if (data := tree.read(name, rows.MAX_BYTES)) is None:
        raise UsageError(f"{name} is over {rows.MAX_BYTES >> 30} GiB. Split it, and give a glob.")
    try:
        yield from list_manifest(tree, name, read_list(name, data, context), context)
    except UsageError as error:  # a wrong encoding may be its cause
        raise type(error)(" ".join([str(error), *context.findings.encoding_notes()])) from None


def list_manifest(tree: Tree, name: str, table: rows.Rows, context: Context) -> Iterator[Member]:
    """An image that several rows name is one member, with the first row's values."""
    if not table.rows:
        raise NoImages(f"{name} has no rows. Give a file with one for each image.")
    locator, folder = Locator(tree, name, context), posixpath.dirname(name)
    columns = list_columns(name, table, context, lambda ids: locator.find_root(ids) is not None)
    if (kind := f"{table.kind} manifest") not in context.findings.kinds:
        context.findings.kinds.append(kind)
    paths = paths_of((row for _, row in table.rows), columns.image)
    root = locator.find_root(paths[:SAMPLE_ROWS]) or context.settings.image_root or folder
    if not context.settings.image_root and (shown := posixpath.normpath(root)) != (folder or "."):
        context.findings.columns["folder"] = shown
    files, disputed = _find_files(locator, root, paths, context)
    if not (columns.text or context.settings.text_column or context.settings.annotations):
        _mention_sidecar(locator, files.values(), context)
        _mention_columns(name, table, columns, context)

    seen = set()
    for number, row in table.rows:
        for path in as_list(row.get(columns.image)) or [None]:
            path = str(path) if type(path) is int and not context.plain else path
            if is_url(path):
                member = Member(
                    f"{name}/{number}", error="it has a URL; download it with img2dataset"
                )
            elif not isinstance(path, str) or not path.strip():
                member = Member(f"{name}/{number}", error="it names no file")
            else:
                key = clean_path(posixpath.join(folder, clean_path(path)))
                member = file_member(key, *files[path])
                if path in disputed:
                    member.error = (
                        f"{files[path].name} may be another row's file; correct the paths"
                    )
            if member.key in seen:
                context.findings.skipped["rows that repeat an image"] += 1
            else:
                seen.add(member.key)
                yield fill(member, row, columns, context)
    for number, reason in table.damaged:
        yield Member(f"{name}/{number}", error=f"line {number} is {reason}")


def _mention_columns(name: str, table: rows.Rows, columns: Columns, context: Context) -> None:
    """Tells of the first other column that holds a sentence, else of those with no header."""
    for column, cell in table.rows[0][1].items():
        value = as_text(as_list(cell)[:1]) or ""
        is_sentence = len(value.split()) > 2 and not is_boxes(value)
        if is_sentence and column not in (columns.image, columns.label):
            context.findings.notes.append(
                f"The column {column!r} of {name} looks like captions ({value[:EXAMPLE_CHARS]!r}). "
                "To use it, name it with --text-column."
            )
            return
    others = [n for n in table.names if n.startswith("column ") and n != columns.image]
    if others and not (table.headed or columns.label):
        context.findings.note(
            f"{name} has no header. If its {others[0]} ({table.rows[0][1][others[0]]!r:.40}) "
            f"holds labels, give --label-column '{others[0]}'."
        )


def _mention_sidecar(locator: Locator, files: Iterable[Entry], context: Context) -> None:
    """A manifest's images get no text but its own, unless `annotations` asks for it."""
    for file in itertools.islice(files, 5):
        if locator.signature(name := f"{stem(file.name)}.txt") not in (MISSING, SPECIAL):
            context.findings.notes.append(
                f"Files such as {name} lie beside the images. If they are captions, give the path "
                "of their folder to --annotations."
            )
            return


def _find_files(
    locator: Locator, root: str, paths: list[str], context: Context
) -> tuple[dict[str, Entry], set[str]]:
    """The file of each path, and the paths that were taken to mean another path's file."""
    files, claims, inexact = {}, defaultdict(set), []
    for path in dict.fromkeys(path for path in paths if not is_url(path)):
        place = locator.literal(root, path)
        signature = locator.signature(place)
        if (
            signature in (MISSING, SPECIAL)
            and (other := locator.guess(root, path))
            and context.may("find files whose paths are spelt another way")
        ):
            place, signature = other, locator.signature(other)
        files[path], cleaned = Entry(place, signature), clean_path(path)
        if signature != MISSING and not context.plain:
            claims[place].add(same(cleaned))
            if not f"/{place}".endswith(f"/{cleaned.lstrip('./')}"):
                inexact.append(path)
    return files, {path for path in inexact if len(claims[files[path].name]) > 1}
