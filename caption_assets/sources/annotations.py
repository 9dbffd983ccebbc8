"""Lists that describe images: those beside them, and what a source's `annotations` key names."""

import bisect
import dataclasses
import functools
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from caption_assets.errors import UsageError
from caption_assets.sources import rows
from caption_assets.sources.base import (
    EXAMPLE_CHARS,
    Context,
    Findings,
    Member,
    extension,
    is_image,
    printable,
    skip_reason,
)
from caption_assets.sources.columns import Columns, NoImages, Row, as_list, as_text, assign, is_path
from caption_assets.sources.conventions import (
    LIST_WORDS,
    clash,
    is_generic,
    same,
    splits,
    stem,
    words,
)
from caption_assets.sources.lists import (
    clean_path,
    is_absolute,
    list_columns,
    paths_of,
    read_list,
)
from caption_assets.sources.sidecars import (
    KINDS,
    TEXT_EXTENSIONS,
    Load,
    apply_sidecar,
    mention_sidecars,
)
from caption_assets.sources.tree import Entry, Tree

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


_METADATA = re.compile(r"(^|/)(metadata\.(jsonl|csv|tsv|parquet)|captions_\w+\.json)$", re.I)
_USUAL = re.compile(
    r"caption|metadata|meta_(cap|clean|lat)|\.token|^(labels|results)\.|^dataset_(coco|flickr)"
)
_NOT_TRUTH = frozenset(
    {"results", "pred", "preds", "predicted", "predictions", "generated", "lemma"}
    | {"old", "backup", "bak", "copy"}
)
# Every scan looks into files that may be lists, but only into a few, and not into large ones.
_MOST_MISSES, _PEEKED_BYTES = 8, 32 << 20
_NO_IMAGE = "metadata rows that match no image"
_SEVERAL_IMAGES = "metadata rows that match several images"
_NO_OWNER = "annotation files that match no image, or several"

_Done = set[tuple[int, str]]  # a member's id, and "label", "text" or "row"


def is_metadata(name: str) -> bool:
    """Whether it is read under any layout."""
    return bool(_METADATA.search(name))


def is_list(name: str) -> bool:
    return extension(name) in rows.EXTENSIONS or is_metadata(name)


def is_usual_list(name: str) -> bool:
    """By its name. Others may hold predictions as well as the truth, so they are only mentioned."""
    leaf = posixpath.basename(name).lower()
    return is_metadata(name) or (is_list(name) and bool(_USUAL.search(leaf)))


@dataclasses.dataclass
class _Described:
    """What one list says of the images."""

    name: str
    columns: Columns
    rows: list[tuple[Member, Row]]  # the first of each image
    findings: Findings  # said only if the list is used
    foreign: bool  # it may be of other images with the same names

    def example(self) -> str | None:
        """None if it gives no image a text or a label."""
        for kind, column in (("captions", self.columns.text), ("labels", self.columns.label)):
            for member, row in self.rows if column else ():
                if value := as_text(as_list(row.get(column or ""))[:1]):
                    return f"{kind}, such as {value[:EXAMPLE_CHARS]!r} for {member.key}"
        return None

    def is_doubtful(self) -> bool:
        """Only Flickr's results.csv is the truth. The 0 in a labels.json may be a class."""
        leaf = posixpath.basename(self.name).lower()
        if self.foreign or not _NOT_TRUTH.isdisjoint(words(leaf)):
            return self.foreign or self.columns.text != "comment"
        return leaf.startswith("labels.") and not is_path(self.rows[0][1][self.columns.image])


def read_lists(
    names: Iterable[str], members: Sequence[Member], load: Load, context: Context
) -> set[str]:
    """Fills the members from the usual lists, and mentions the others. Gives those it has used.

    The first list to give an image a label or a text stands: `metadata.*`, then the shortest name.
    """
    matcher, done, lists = Matcher(members), _Done(), list(filter(is_list, names))
    used = []
    for name in sorted(filter(is_metadata, lists), key=lambda name: extension(name) == ".json"):
        try:
            found = _describe(name, load, rows.MAX_BYTES, matcher, context)
        except NoImages as error:
            context.findings.notes.append(f"Not used: {error}")
        else:
            if not context.plain and found.rows and found.is_doubtful():
                _mention(found, context)
                continue
            _apply(found, done, context)
        used.append(name)

    def likelihood(name: str) -> tuple[bool, int, bool, int]:
        return not is_usual_list(name), name.count("/"), extension(name) == ".txt", len(stem(name))

    misses = 0
    for name in sorted((name for name in lists if not is_metadata(name)), key=likelihood):
        if _try_list(name, load, matcher, done, context):
            used.append(name)
        elif (misses := misses + 1) == _MOST_MISSES:
            break
    return set(used)


def _try_list(name: str, load: Load, matcher: Matcher, done: _Done, context: Context) -> bool:
    """Uses a file that may be a list, or tells of it if it describes the images."""
    usual, notes = is_usual_list(name), context.findings.notes
    limit = rows.MAX_BYTES if usual and not context.plain else _PEEKED_BYTES
    try:
        found = _describe(name, load, limit, matcher, context.changed(layout="auto"))
    except UsageError as error:
        if posixpath.basename(name).lower().startswith("caption"):
            notes.append(f"Not used: {error}")
        return False
    if found.example() and usual and not found.is_doubtful():
        if context.may(f"read {name}"):
            _apply(found, done, context)
        return not context.plain
    _mention(found, context)
    return False


def _mention(found: _Described, context: Context) -> None:
    """Says how to use a list that describes the images, if it could give them anything."""
    if context.settings.annotations is not None:
        return
    name, note = found.name, context.findings.note
    has_values = found.columns.text or found.columns.label
    if example := found.example():
        note(f"{name} looks like {example}. To use it, give its path to --annotations.")
    elif has_values and is_usual_list(name) and found.findings.skipped[_SEVERAL_IMAGES]:
        note(f"Not used: each name in {name} fits several images. Give that file as the source.")
    elif found.rows and not has_values and len(row := found.rows[0][1]) > 1:
        others = [column[:40] for column in row if column != found.columns.image]
        note(
            f"{name} has {', '.join(others[:8])} for the images. To use it, give its path to "
            "--annotations, with --text-column or --label-column."
        )


def tables_beside(
    tree: Tree, entries: list[Entry], context: Context
) -> tuple[list[str], list[Entry]]:
    """For a source of containers: the files that may describe their images, and the others."""
    if not any(ARCHIVE.search(f"{entry.name}/") for entry in entries):
        return [], entries
    near = entries
    if tree.local and not tree.is_folder:  # *.tar still means the metadata beside them
        folders = sorted({posixpath.join(posixpath.dirname(entry.name), "") for entry in entries})
        near = [entry for folder in folders for entry in tree.children(folder)]
        if any(is_image(entry.name) for entry in near):
            near = []  # it is theirs
    lists = [entry.name for entry in near if entry.size and is_usual_list(entry.name)]
    if context.plain:
        for name in filter(is_metadata, lists):
            context.may(f"read {name}")
        return [], entries
    if tree.local and tree.is_folder:  # others too, which may be worth a mention
        lists = [e.name for e in entries if e.size and (is_list(e.name) or _is_text(e.name))]
    taken = set(lists)
    return lists, [entry for entry in entries if entry.name not in taken]


def _is_text(name: str) -> bool:
    return extension(name) in TEXT_EXTENSIONS


def needs_all_images(lists: Iterable[str], context: Context) -> bool:
    """Whether `attach` may give values to any image, and so must match against all at once."""
    return bool(context.settings.annotations) or any(map(is_usual_list, lists))


def attach(
    members: Iterable[Member],
    tree: Tree,
    lists: list[str],
    context: Context,
    *,
    partial: bool = False,
) -> Iterator[Member]:
    """The members of any source, filled from `lists` in the tree and from its `annotations`.

    If they are only a `partial` listing, it is no fault that rows match none of them.
    """
    url, rest = context.settings.annotations, iter(members)
    if not (lists or url):
        yield from rest
        return
    # To mention a file, the first images are enough, and the other containers can wait.
    whole = needs_all_images(lists, context)
    found = list(itertools.islice(rest, None if whole else rows.SAMPLE_ROWS))
    for member in found:
        member.label_from = member.text_from = ""
    readable = [member for member in found if member.key and not member.error]
    named = mention_sidecars(readable, list(filter(_is_text, lists)), tree.read, context)
    used = read_lists([name for name in lists if name not in named], readable, tree.read, context)
    context.findings.skipped.update(skip_reason(name) for name in lists if name not in used)
    if url and readable and not _read_annotations(url, tree, readable, context) and not partial:
        raise UsageError(
            f"{url} describes none of the images, such as {printable(readable[0].key)}. Give "
            '--annotations a list of their names or a folder of files named as they are, or "".'
        )
    for reason in (_NO_IMAGE, _NO_OWNER) if partial else ():
        context.findings.skipped.pop(reason, None)
    examples = context.findings.examples
    if not any(member.label and not member.label_from for member in found):
        examples.pop("label", None)  # all are replaced
    if not any(member.source_text and not member.text_from for member in found):
        examples.pop("text", None)
    for member in found:
        context.findings.sample(member)
    yield from found
    yield from rest


def _read_annotations(url: str, source: Tree, members: list[Member], context: Context) -> int:
    """Counts the images described. A file with an image's name is its sidecar; others are lists."""
    tree, matcher, context = source.other(url), Matcher(members), context.changed(layout="auto")
    names = [entry.name for entry in tree.entries(Counter()) if entry.size]
    own = {name for name in names if extension(name) in (*TEXT_EXTENSIONS, *KINDS)}
    inside = posixpath.relpath(tree.root, source.root)
    inside = "" if inside.startswith(".") else f"{inside}/"  # its place in the source, if any

    def load(name: str, limit: int) -> bytes | None:
        return tree.read(name.removeprefix(inside), limit)

    owners = matcher.match(inside, map(stem, own), anywhere=True)
    has_sidecars = any(owners.values())
    count, done = 0, _Done()
    for name in names:
        if name in own and len(found := owners[stem(name)]) == 1:
            apply_sidecar(found[0], name, extension(name), tree.read, context)
            count += 1
        elif (is_list(name) and not has_sidecars) or names == [name]:
            described = _describe(inside + name, load, rows.MAX_BYTES, matcher, context)
            _apply(described, done, context)
            count += len(described.rows)
        else:
            context.findings.skipped[_NO_OWNER] += 1
    return count


def _describe(name: str, load: Load, limit: int, matcher: Matcher, context: Context) -> _Described:
    """Raises `NoImages` for a file that is no list."""
    context = dataclasses.replace(context, findings=(findings := Findings()))
    if (data := load(name, limit)) is None:
        raise NoImages(f"{name} is over {limit >> 20:,} MiB.")
    try:
        table = read_list(name, data, context)
    except UsageError as error:
        raise NoImages(str(error)) from None
    columns = list_columns(name, table, context, lambda ids: any(matcher.match(name, ids).values()))
    findings.columns["rows"] = printable(name)
    if table.damaged:
        number, reason = table.damaged[0]
        findings.skipped[f"damaged lines of {name}"] += len(table.damaged)
        findings.notes.append(f"Line {number} of {name} is {reason}.")
    listed: dict[str, Row] = {}
    for _, row in table.rows:
        for path in paths_of([row], columns.image):
            listed.setdefault(path, row)
    coco = table.kind == "COCO"
    if context.plain:
        matches = matcher.match_plainly(name, listed, anywhere=coco)
        if any(len(members) > 1 for members in matches.values()):
            context.may("give each of COCO's captions to one image")
    else:
        matches = matcher.match(name, listed, anywhere=coco)
    described = []
    for path, members in matches.items():
        if len(members) == 1 or (members and context.plain):
            described += [(member, listed[path]) for member in members]
        else:
            findings.skipped[_SEVERAL_IMAGES if members else _NO_IMAGE] += 1
    foreign = matcher.is_foreign(name) and not any(path.startswith("../") for path in listed)
    columns = dataclasses.replace(columns, of=printable(name))
    return _Described(name, columns, described, findings, foreign)


def _apply(found: _Described, done: _Done, context: Context) -> None:
    """Gives each member what an earlier list has not, and adds that to `done`."""
    context.findings.add(found.findings)
    roles = {"label": found.columns.label, "text": found.columns.text}
    for member, row in found.rows:
        columns = found.columns
        if (id(member), "row") in done:
            if context.plain:
                continue
            label, text = (None if (id(member), role) in done else roles[role] for role in roles)
            if not (label or text):
                context.findings.skipped[f"rows of {found.name} that another list overrides"] += 1
                continue
            columns = dataclasses.replace(columns, label=label, text=text)
        assign(member, row, columns, context)
        given = [role for role, column in roles.items() if column and as_text(row.get(column))]
        done.update((id(member), role) for role in ("row", *given))
