"""Decides which of the images that a scan has found each row of a list describes."""

import bisect
import functools
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from caption_assets.sources.base import Member, is_image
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

ARCHIVE = re.compile(r"\.(zip|cbz|tgz|tbz2?|txz|tar(\.\w+)?)(?=/)", re.I)


def _spelling(path: str) -> str:
    """An archive counts as a folder of its name."""
    return ARCHIVE.sub("", same(path))


class Matcher:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members

    @functools.cached_property
    def _by_path(self) -> dict[str, list[Member]]:
        """Also by the path without its extension, as an id."""
        index = defaultdict(list)
        for member in self._members:
            path = _spelling(member.key)
            index[path].append(member)
            if is_image(path):
                index[stem(path)].append(member)
        return index

    @functools.cached_property
    def _by_key(self) -> dict[str, list[Member]]:
        """Also by `*/` and the file's name."""
        index = defaultdict(list)
        for member in self._members:
            for spelling in {member.key, f"*/{posixpath.basename(member.key)}"}:
                index[same(spelling)].append(member)
        return index

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """The paths in order, by their last one, two and three parts in lower case."""
        index = defaultdict(list)
        for path in sorted(self._by_path):
            parts = path.lower().split("/")
            for ending in {"/".join(parts[-count:]) for count in (1, 2, 3)}:
                index[ending].append(path)
        return index

    @functools.cached_property
    def _folders(self) -> set[str]:
        """Those that have images in or below them."""
        direct = {posixpath.dirname(path) for path in self._by_path}
        parts = [folder.split("/") for folder in direct]
        return {"/".join(each[:end]) for each in parts for end in range(len(each) + 1)}

    @functools.cached_property
    def _parent_names(self) -> set[str]:
        """Of the folders that hold images, in lower case."""
        return {path.lower().split("/")[-2] for path in self._by_path if "/" in path}

    def is_foreign(self, name: str) -> bool:
        """Whether a list lies where there are no images, in a folder not named for lists."""
        folder = _spelling(posixpath.dirname(name))
        while folder and folder not in self._folders:
            folder, leaf = posixpath.split(folder)
            if not LIST_WORDS.isdisjoint(words(leaf)) or (is_generic(leaf) and not splits(leaf)):
                return False
        return folder != _spelling(posixpath.dirname(name))

    def match(
        self, name: str, paths: Iterable[str], *, anywhere: bool = False
    ) -> dict[str, list[Member]]:
        """What each path in the list `name` may mean. Several images mean that it is unclear.

        If any path starts at the list's own folder, all do, unless they may lie `anywhere`.
        """
        folder = _spelling(posixpath.dirname(name))
        spelt = {path: _spelling(clean_path(path)) for path in paths}
        found = {
            path: self._by_path.get(posixpath.normpath(posixpath.join(folder, spelling)), [])
            for path, spelling in spelt.items()
        }
        anchored = any(found.values()) and not anywhere
        taken = {id(member) for members in found.values() for member in members}
        while folder not in self._folders and folder:  # from annotations/ up to the dataset
            folder = posixpath.dirname(folder)
        search = functools.cache(functools.partial(self._search, name, folder))
        claims = defaultdict(list)
        for path, spelling in spelt.items():
            if not found[path]:
                own = splits(posixpath.dirname(spelling)) or splits(name)
                rule = "any" if is_absolute(spelling) else "whole" if anchored else "end"
                near = search(self._telling_parts(spelling), own, rule)
                free = (member for member in near if id(member) not in taken)
                found[path] = list(itertools.islice(free, 2))
                if len(found[path]) == 1:
                    claims[id(found[path][0])].append(path)
        for rivals in claims.values():  # /old/cat/1.jpg and /old/dog/1.jpg, where only 1.jpg is
            if len({spelt[path] for path in rivals}) > 1:
                found |= {path: [] for path in rivals}
        return found

    def match_plainly(
        self, name: str, paths: Iterable[str], *, anywhere: bool = False
    ) -> dict[str, list[Member]]:
        """Paths start at the list's folder. With `anywhere`, each means all files of its name."""
        folder = "*" if anywhere else posixpath.dirname(name)
        spelt = {path: clean_path(posixpath.join(folder, clean_path(path))) for path in paths}
        return {path: self._by_key.get(same(spelling), []) for path, spelling in spelt.items()}

    def _telling_parts(self, path: str) -> tuple[str, ...]:
        """With a blank for folders that no image is in, so that each frame_0 is sought once."""
        parts = [part for part in path.lower().split("/") if part not in ("", "..")] or [""]
        is_here = len(parts) > 1 and parts[-2] in self._parent_names  # cat/1.jpg is not dog/1.jpg
        return tuple(parts) if is_here or len(parts) == 1 else ("", parts[-1])

    def _ending_in(self, parts: Sequence[str], prefix: str) -> list[str]:
        """Those that also start with `prefix`. Thousands of folders may each have a frame_0."""
        paths = self._by_name.get("/".join(filter(None, parts)), [])
        start, end = (bisect.bisect_left(paths, prefix + last) for last in ("", "\U0010ffff"))
        return paths[start:end]

    def _search(
        self, name: str, folder: str, wanted: tuple[str, ...], own: frozenset[str], rule: str
    ) -> list[Member]:
        """The images below `folder`, and in no split but `own`, whose paths end most like `wanted`.

        By `rule`, the paths must share the `whole`, the whole of one as an `end`, or `any` end.
        """
        prefix, named = posixpath.join(folder, ""), set(words(name))
        ranked: dict[tuple[int, bool, int], list[Member]] = defaultdict(list)
        for path in self._ending_in(wanted[-3:], prefix) or self._ending_in(wanted[-2:], prefix):
            parts, parent = path[len(prefix) :].lower().split("/"), posixpath.dirname(path)
            shared = len(posixpath.commonprefix([list(wanted[::-1]), parts[::-1]]))
            shorter, longer = sorted([len(wanted), len(parts)])
            needed = {"whole": longer, "end": shorter, "any": 1}[rule]
            if shared >= needed and not clash(own, splits(parent)):
                alike = len(named.intersection(words(parent)))
                ranked[shared, bool(own & splits(parent)), alike] += self._by_path[path]
        return ranked[max(ranked)] if ranked else []
