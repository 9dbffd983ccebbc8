"""Finds the files that a manifest's paths mean."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from caption_assets.errors import UsageError
from caption_assets.sources.base import MISSING, SPECIAL, Context, is_clutter, is_image
from caption_assets.sources.conventions import (
    LIST_WORDS,
    clash,
    is_generic,
    same,
    splits,
    stem,
    words,
)
from caption_assets.sources.lists import clean_path, is_absolute
from caption_assets.sources.tree import Tree

_MOST_FOLDERS = 50  # that are searched for a manifest's images, at each level


class Locator:
    """For one manifest, called `name` in the tree."""

    def __init__(self, tree: Tree, name: str, context: Context) -> None:
        self._tree, self._name, self._context = tree, name, context
        self._listing = functools.lru_cache(64)(self._list)
        self._spellings = functools.cache(self._index)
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

    def literal(self, root: str, path: str) -> str:
        """The first spelling under which the file exists."""
        cleaned = clean_path(path)
        spellings = [cleaned] if path == cleaned else [cleaned, path]
        # From another machine, its last parts may be here. A root that the user gave is absolute.
        if re.match(r"[A-Za-z]:/", cleaned) or (cleaned.startswith("/") and root.startswith("/")):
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
