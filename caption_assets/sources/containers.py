"""Files that hold many images. A new format is a reader and a line in `FORMATS`."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from caption_assets.sources.archive import list_tar, list_zip, read_zip
from caption_assets.sources.base import Changed, Context, Member, advice, printable
from caption_assets.sources.streams import DAMAGE, Guarded, Payload, Stream, read_spans
from caption_assets.sources.tables import list_table, read_table
from caption_assets.sources.tfrecord import checksum, list_tfrecord
from caption_assets.sources.tree import Entry, Tree


@dataclass(frozen=True)
class Format:
    names: str  # a pattern for its files' names
    starts: Callable[[bytes], bool]  # tests the first 512 bytes, decompressed
    list: Callable[[Guarded, str, Context], Iterable[Member]]  # with a place as JSON for a locator
    read: Callable[[Guarded, Sequence[Any], int], Iterator[Payload]]  # one for each place


FORMATS = {  # frozen names: stored locators hold them
    "tar": Format(
        r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$",
        lambda head: head[257:262] == b"ustar",
        list_tar,
        read_spans,
    ),
    "zip": Format(r"\.(zip|cbz)$", lambda head: head.startswith(b"PK\3\4"), list_zip, read_zip),
    "Parquet": Format(r"\.(parquet|pq)$", lambda h: h.startswith(b"PAR1"), list_table, read_table),
    "Arrow": Format(
        r"\.(arrow|feather)$", lambda h: h.startswith(b"ARROW1"), list_table, read_table
    ),
    "TFRecord": Format(
        r"\.(tf)?rec(ords?)?(-\d+-of-\d+)?(\.gz)?$|-\d{5}-of-\d{5}(\.gz)?$",
        lambda head: checksum(head[:8]) == head[8:12],
        list_tfrecord,
        read_spans,
    ),
}


def kind_by_name(name: str) -> str | None:
    return next((kind for kind, f in FORMATS.items() if re.search(f.names, name, re.I)), None)


def kind_by_bytes(file: Guarded) -> str | None:
    try:
        head = Stream(file, 512).read(512)
    except DAMAGE:
        return None
    return next((kind for kind, format in FORMATS.items() if format.starts(head)), None)


@contextmanager
def opened(tree: Tree, entry: Entry) -> Iterator[Guarded]:
    with tree.open_container(entry) as file:
        yield Guarded(file, entry.size, tree.path(entry.name) if tree.local else None)


def adopt(members: Iterable[Member], kind: str, entry: Entry) -> list[Member]:
    """Makes a reader's keys and places, which are within one container, the source's."""
    prefix = b"\0" + json.dumps([kind, entry.name]).encode() + b"\0"  # no file's name has a NUL
    adopted: dict[str, Member] = {}
    repeats: dict[str, int] = {}
    for member in members:
        if not member.key and (what := advice(entry.name)):  # it is cut short, but not damaged
            member.error = f"it is one of the {what}"
        key = first = f"{entry.name}/{member.key}".rstrip("/")
        while key in adopted:  # an archive can hold one name twice
            repeats[first] = repeats.get(first, 1) + 1
            key = f"{first} ({repeats[first]})"
        member.key, member.locator = key, prefix + member.locator
        member.signature, member.container = entry.signature, entry.name
        member.error = member.error and printable(member.error)
        adopted[key] = member
    return list(adopted.values())


def container_of(locator: bytes) -> bytes:
    """Empty for a file of its own."""
    return locator.rpartition(b"\0")[0]


def container_name(locator: bytes) -> str:
    """Empty for a file of its own."""
    return _name_in(container_of(locator))


@functools.lru_cache(16)
def _name_in(prefix: bytes) -> str:
    return json.loads(prefix[1:])[1] if prefix.startswith(b'\0["') else ""


def read_container(
    tree: Tree, locators: Sequence[bytes], signature: str, max_bytes: int
) -> Iterator[tuple[str, Payload | Changed]]:
    """The container's name and a payload for each locator, in one pass."""
    kind, name = json.loads(container_of(locators[0])[1:])
    places = [json.loads(locator.rpartition(b"\0")[2]) for locator in locators]
    done = 0
    if tree.signature(name) == signature:
        with opened(tree, Entry(name, signature)) as file:
            for payload in FORMATS[kind].read(file, places, max_bytes):
                # S3 refuses to go on with a file that was replaced. In other object stores, the
                # next scan retires what was read from it.
                if tree.local and tree.signature(name) != signature:
                    break
                done += 1
                yield name, payload
    elif not tree.fs.exists(tree.root):
        raise FileNotFoundError(f"{tree.root} is gone")
    yield from [(name, Changed())] * (len(locators) - done)
