"""Manifests, which name image files (CSV, TSV, JSON, COCO, Parquet), and finding those files."""

import functools
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from caption_assets.errors import UsageError
from caption_assets.sources import rows, spill
from caption_assets.sources.base import (
    EXAMPLE_CHARS,
    MISSING,
    SPECIAL,
    Context,
    Member,
    is_clutter,
    is_image,
)
from caption_assets.sources.columns import Columns, NoImages, as_list, as_text, fill, is_url
from caption_assets.sources.conventions import (
    LIST_WORDS,
    clash,
    is_boxes,
    is_generic,
    same,
    splits,
    stem,
    words,
)
from caption_assets.sources.folder import file_member
from caption_assets.sources.lists import (
    clean_path,
    is_absolute,
    list_columns,
    parse_list,
    paths_of,
    read_list,
)
from caption_assets.sources.tree import Entry, Tree

_DRIVE = re.compile(r"[A-Za-z]:/")
_MOST_FOLDERS = 50  # that are searched for a manifest's images, at each level
_MOST_INDEXED_NAMES = 3_000_000  # two for each image, of about 280 bytes each


class Locator:
    """For one manifest, called `name` in the tree."""

    def __init__(self, tree: Tree, name: str, context: Context) -> None:
        self._tree, self._name, self._context = tree, name, context
        self._listing = functools.lru_cache(64)(self._list)
        self._indexes: dict[str, dict[tuple[bool, str], list[str]]] = {}  # by folder
        self._indexed_names = 0
        self._parts = functools.cache(self._list_parts)
        self._moved = False  # whether relative paths, too, start with folders that are not here

    def signature(self, place: str) -> str:
        """Only the source's own file system is asked, whatever protocol a row spells."""
        if self._tree.local:
            return self._tree.signature(place)
        return self._listing(posixpath.dirname(place)).get(place, MISSING)

    def find_root(self, paths: Sequence[str]) -> str | None:
        """The folder in which these paths start. None if none of their files is found."""
        given, (folder, leaf) = self._context.settings.image_root, posixpath.split(self._name)
        split = stem(leaf).rpartition("_")[2]  # captions_val2017.json goes with val2017
        places = ["", split, stem(leaf), "images", f"images/{split}"]
        usual = [posixpath.join(folder, up, place) for up in ("", "..") for place in places]
        for root in [given] if given else usual:
            if any(self.signature(self.literal(root, path)) != MISSING for path in paths):
                return root
        for moved in () if self._context.plain else (False, True):
            self._moved = moved
            for level in [[given]] if given else self._levels(folder):
                # If photos/ is not mounted, backup/1.jpg does not stand in for photos/1.jpg.
                roots = [r for r in level if not moved or r in (given, folder) or is_generic(r)]
                counts = {root: self._count(root, paths) for root in roots}
                if any(counts.values()):
                    return self._choose({root: count for root, count in counts.items() if count})
        self._moved = False
        return None

    def find(self, root: str, path: str) -> Entry:
        """The file that a path means. Its signature is `MISSING` if there is none."""
        place = self.literal(root, path)
        signature = self.signature(place)
        if (
            signature in (MISSING, SPECIAL)
            and (other := self.guess(root, path))
            and self._context.may("find files whose paths are spelt another way")
        ):
            return Entry(other, self.signature(other))
        return Entry(place, signature)

    def literal(self, root: str, path: str) -> str:
        """The first spelling under which the file exists."""
        cleaned = clean_path(path)
        spellings = [cleaned] if path == cleaned else [cleaned, path]
        # From another machine, its last parts may be here. A root that the user gave is absolute.
        if _DRIVE.match(cleaned) or (cleaned.startswith("/") and root.startswith("/")):
            spellings += _tails(cleaned)
        places = [p if "://" in p else _join(root, p) for p in spellings]
        if len(places) == 1:
            return places[0]
        return next((place for place in places if self.signature(place) != MISSING), places[0])

    def guess(self, root: str, path: str) -> str | None:
        """For a path that names no file as it is written."""
        cleaned = clean_path(path)
        if "://" in cleaned:
            return None
        if self._tree.local and cleaned.startswith("/"):
            tries = [("/", cleaned.lstrip("/"))]
        else:
            tries = [(root, cleaned)]
        if self._moved or is_absolute(cleaned):
            tails = _tails(cleaned)
            # If there is a cat/ here, 1.jpg beside it is not /old/cat/1.jpg.
            if tails and self._matches(root, cleaned.split("/")[-2], folder=True):
                tails.pop()
            tries += [(root, tail) for tail in tails]
        given = self._context.settings.image_root  # whatever split its name suggests
        own = frozenset() if given else splits(posixpath.dirname(cleaned))
        for start, rest in tries:
            found = [place for part in self._parts(start) if (place := self._respell(part, rest))]
            if len(found) == 1 and not clash(own, splits(posixpath.dirname(found[0]))):
                return found[0]
        return None

    def _list_parts(self, root: str) -> list[str]:
        """Both images_part_1 and images_part_2, for either. Any other folder stands alone."""
        if "part" not in words(posixpath.basename(root)):
            return [root]
        shape = re.sub(r"\d+", "", root)
        return [n for n in self._folders(posixpath.dirname(root)) if re.sub(r"\d+", "", n) == shape]

    def _count(self, root: str, paths: Sequence[str]) -> int:
        return sum(
            self.signature(self.literal(root, path)) not in (MISSING, SPECIAL)
            or bool(self.guess(root, path))
            for path in paths
        )

    def _levels(self, folder: str) -> Iterator[list[str]]:
        """The manifest's folder, then the folders in it and those beside it, then theirs."""
        yield [folder]
        level = self._folders(folder)
        if not LIST_WORDS.isdisjoint(words(posixpath.basename(self._tree.path(folder)[:-1]))):
            level += self._generic_folders(posixpath.join(folder, ".."))
        yield level
        generic = (parent for parent in level if is_generic(posixpath.basename(parent)))
        yield [child for parent in generic for child in self._generic_folders(parent)]

    def _choose(self, counts: dict[str, int]) -> str:
        """The folder of the manifest's own split, else the one that holds most of its files."""
        own = splits(self._name)
        roots = [root for root in counts if own and splits(root) == own] or list(counts)
        fitting = [root for root in roots if counts[root] == max(map(counts.__getitem__, roots))]
        if rivals := [root for root in fitting if root not in self._parts(fitting[0])]:
            raise UsageError(
                f"{self._name} names files both in {fitting[0]} and in {rivals[0]}. Choose with "
                "--image-root, or give their parent as the source and the list to --annotations."
            )
        return fitting[0]

    def _folders(self, parent: str) -> list[str]:
        """None in a parent of many, which are classes, and of which no one is the root."""
        found = [name for name, signature in self._listing(parent).items() if signature == SPECIAL]
        found = [name for name in found if not is_clutter(posixpath.basename(name))]
        return found if len(found) <= _MOST_FOLDERS else []

    def _generic_folders(self, parent: str) -> list[str]:
        return [name for name in self._folders(parent) if is_generic(posixpath.basename(name))]

    def _respell(self, root: str, path: str) -> str | None:
        """The one file whose name differs only in case, in Unicode's form or by an extension."""
        place = root
        *folders, leaf = path.split("/")
        for part in folders:
            names = [part] if part == ".." else self._matches(place, part, folder=True)
            if len(names) != 1:
                return None
            place = _join(place, names[0])
        names = self._matches(place, leaf, folder=False)
        return _join(place, names[0]) if len(names) == 1 else None

    def _matches(self, parent: str, name: str, *, folder: bool) -> list[str]:
        found = self._spellings(parent).get((folder, same(name).lower()), [])
        return [n for n in found if same(name) in (same(n), same(stem(n)))] or found

    def _spellings(self, parent: str) -> dict[tuple[bool, str], list[str]]:
        """Beyond its bound the newest index goes, as a shuffled list would defeat any LRU."""
        if parent not in self._indexes:
            while self._indexed_names > _MOST_INDEXED_NAMES:
                self._indexed_names -= len(self._indexes.popitem()[1])
            self._indexes[parent] = self._index(parent)
            self._indexed_names += len(self._indexes[parent])
        return self._indexes[parent]

    def _index(self, parent: str) -> dict[tuple[bool, str], list[str]]:
        index = defaultdict(list)
        for path, signature in self._listing(parent).items():
            name, folder = posixpath.basename(path), signature == SPECIAL
            if folder or is_image(name):
                for spelling in [name] if folder else [name, stem(name)]:
                    index[folder, same(spelling).lower()].append(name)
        return index

    def _list(self, folder: str) -> dict[str, str]:
        protocol, found, _ = folder.partition("://")
        if found and protocol != self._tree.url.partition("://")[0]:
            return {}
        try:
            return dict(self._tree.children(posixpath.join(folder, "")))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (PermissionError, ValueError):
            if not self._tree.local:
                raise
            return {}


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def _join(root: str, path: str) -> str:
    joined = posixpath.join(root, path)
    return joined if "://" in joined else posixpath.normpath(joined)


# Takes a member, whose key it may change, and says whether it is no repeat of an earlier one.
Admit = Callable[[Member], bool]


def list_text_manifest(
    tree: Tree, entry: Entry, context: Context, admit: Admit
) -> Iterator[Member]:
    name = entry.name
    try:
        if (data := tree.read(name, spill.MEMORY_BYTES)) is not None:
            yield from list_manifest(tree, name, read_list(name, data, context), context, admit)
            return
        with tree.rereading(entry) as reopen:
            with reopen() as file:
                rows.refuse_workbook(name, file.read(4))
            table = parse_list(name, rows.Text.stream(name, reopen, context), context)
            yield from list_manifest(tree, name, table, context, admit)
    except UsageError as error:  # a wrong encoding may be its cause
        raise type(error)(" ".join([str(error), *context.findings.encoding_notes()])) from None


def list_manifest(
    tree: Tree, name: str, table: rows.Rows, context: Context, admit: Admit
) -> Iterator[Member]:
    """An image that several rows name is one member, with the first row's values."""
    if not table.rows:
        raise NoImages(f"{name} has no rows. Give a file with one for each image.")
    locator, folder = Locator(tree, name, context), posixpath.dirname(name)
    columns = list_columns(name, table, context, lambda ids: locator.find_root(ids) is not None)
    if (kind := f"{table.kind} manifest") not in context.findings.kinds:
        context.findings.kinds.append(kind)

    def paths() -> Iterator[str]:
        return (path for _, row in table.rows for path in paths_of([row], columns.image))

    first_paths = list(itertools.islice(paths(), rows.SAMPLE_ROWS))
    root = locator.find_root(first_paths) or context.settings.image_root or folder
    if not context.settings.image_root and (shown := posixpath.normpath(root)) != (folder or "."):
        context.findings.columns["folder"] = shown
    find = functools.lru_cache(64)(functools.partial(locator.find, root))  # repeats are adjacent
    if not (columns.text or context.settings.text_column or context.settings.annotations):
        first_files = (find(path) for path in dict.fromkeys(first_paths) if not is_url(path))
        _mention_sidecar(locator, first_files, context)
        _mention_columns(name, table, columns, context)
    # This takes a pass of its own, which only a manifest with inexact paths needs.
    shared_files = functools.cache(lambda: _shared_files(paths(), find))
    plain = context.plain

    for number, row in table.rows:
        for path in as_list(row.get(columns.image)) or [None]:
            path = str(path) if type(path) is int and not plain else path
            if is_url(path):
                member = Member(
                    f"{name}/{number}", error="it has a URL; download it with img2dataset"
                )
            elif not isinstance(path, str) or not path.strip():
                member = Member(f"{name}/{number}", error="it names no file")
            else:
                file, cleaned = find(path), clean_path(path)
                key = clean_path(posixpath.join(folder, cleaned))
                member = file_member(key, *file)
                exact = plain or f"/{file.name}".endswith(f"/{cleaned.lstrip('./')}")
                if not exact and file.signature != MISSING and file.name in shared_files():
                    member.error = f"{file.name} may be another row's file; correct the paths"
            if admit(member):
                yield fill(member, row, columns, context)
    for number, reason in table.damaged:
        if admit(member := Member(f"{name}/{number}", error=f"line {number} is {reason}")):
            yield member


def _mention_columns(name: str, table: rows.Rows, columns: Columns, context: Context) -> None:
    """Tells of the first other column that holds a sentence, else of those with no header."""
    first = table.sample()[0]
    for column, cell in first.items():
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
            f"{name} has no header. If its {others[0]} ({first[others[0]]!r:.40}) "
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


def _shared_files(paths: Iterable[str], find: Callable[[str], Entry]) -> set[str]:
    """The files that two different paths were taken to mean."""
    first_paths, shared = spill.FirstValues(), set()
    for path in paths:
        if not is_url(path) and (file := find(path)).signature != MISSING:
            spelling = ascii(same(clean_path(path)))
            if first_paths.add(file.name, spelling) not in (None, spelling):
                shared.add(file.name)
    return shared
