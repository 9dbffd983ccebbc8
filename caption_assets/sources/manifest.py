"""Tables that name image files: CSV, TSV, JSON, JSON Lines, COCO, or Parquet with paths."""

import functools
import posixpath
import re
from collections.abc import Callable, Iterator

from caption_assets.errors import UsageError
from caption_assets.sources import rows
from caption_assets.sources.base import MISSING, Context, Member
from caption_assets.sources.columns import NoImages, as_list, choose_columns, fill, is_url
from caption_assets.sources.companions import clean_path
from caption_assets.sources.folder import file_member
from caption_assets.sources.tree import Tree


def list_text_manifest(tree: Tree, name: str, context: Context) -> Iterator[Member]:
    if (data := tree.read(name, rows.MAX_BYTES)) is None:
        raise UsageError(f"{name} is over {rows.MAX_BYTES >> 30} GiB. Split it, and give a glob.")
    return list_manifest(
        tree, name, rows.read_rows(name, data, context.settings.image_column), context
    )


def list_manifest(tree: Tree, name: str, table: rows.Rows, context: Context) -> Iterator[Member]:
    """An image that several rows name is one member, with the first row's values."""
    if not table.rows:
        raise NoImages(f"{name} has no rows. Give a file with one for each image.")
    sample = [row for _, row in table.rows[:200]]
    columns = choose_columns(context, name, table.names, sample)
    if (kind := f"{table.kind} manifest") not in context.findings.kinds:
        context.findings.kinds.append(kind)
    signature = _signatures(tree)
    paths = [p for row in sample for p in as_list(row.get(columns.image)) if isinstance(p, str)]
    root = context.settings.image_root or _find_root(name, paths, signature)

    seen = set()
    for number, row in table.rows:
        for path in as_list(row.get(columns.image)) or [None]:
            if not isinstance(path, str) or not path.strip() or is_url(path):
                why = (
                    "it has a URL; download it with img2dataset"
                    if is_url(path)
                    else "it names no file"
                )
                member = Member(f"{name}/{number}", error=why)
            else:
                place = _place(root, path, signature)
                key = clean_path(posixpath.join(posixpath.dirname(name), clean_path(path)))
                member = file_member(key, place, signature(place))
            if member.key in seen:
                context.findings.skipped["rows that repeat an image"] += 1
            else:
                seen.add(member.key)
                yield fill(member, row, columns, context)
    for number, reason in table.damaged:
        yield Member(f"{name}/{number}", error=f"line {number} is {reason}")


def _signatures(tree: Tree) -> Callable[[str], str]:
    """Only the source's own file system is asked, whatever protocol a row spells."""
    if tree.local:
        return tree.signature

    @functools.lru_cache(64)
    def listing(folder: str) -> dict[str, str]:
        try:
            return dict(tree.children(posixpath.join(folder, "")))
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def signature(name: str) -> str:
        protocol, found, _ = name.partition("://")
        if found and protocol != tree.url.partition("://")[0]:
            return MISSING
        return listing(posixpath.dirname(name)).get(name, MISSING)

    return signature


def _find_root(name: str, paths: list[str], signature: Callable[[str], str]) -> str:
    """The manifest's folder, or else the usual place beside it that has its images."""
    folder, leaf = posixpath.split(name)
    stem = posixpath.splitext(leaf)[0]
    split = stem.rpartition("_")[2]  # captions_val2017.json goes with val2017
    places = ["", split, stem, "images", f"images/{split}"]
    roots = [posixpath.join(folder, up, place) for up in ("", "..") for place in places]
    found = (r for r in roots if any(signature(_place(r, p, signature)) != MISSING for p in paths))
    return next(found, folder)


def _place(root: str, path: str, signature: Callable[[str], str]) -> str:
    """The first spelling under which the file exists."""
    cleaned = clean_path(path)
    spellings = [cleaned] if path == cleaned else [cleaned, path]
    # From another machine, its last parts may be here. A root that the user gave is absolute.
    if re.match(r"[A-Za-z]:/", cleaned) or (cleaned.startswith("/") and root.startswith("/")):
        parts = cleaned.split("/")
        spellings += ["/".join(parts[start:]) for start in range(1, len(parts))]
    places = [p if "://" in p else _join(root, p) for p in spellings]
    if len(places) == 1:
        return places[0]
    return next((place for place in places if signature(place) != MISSING), places[0])


def _join(root: str, path: str) -> str:
    joined = posixpath.join(root, path)
    return joined if "://" in joined else posixpath.normpath(joined)
