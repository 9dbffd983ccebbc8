"""What tar and zip share: from the files in an archive to its members."""

import contextlib
import json
import posixpath
from collections.abc import Callable
from typing import Any

from caption_assets.sources import masks
from caption_assets.sources.base import CLUTTER, Context, Member, is_clutter, is_image, printable
from caption_assets.sources.companions import annotate, byte_limit, is_always_read, is_companion


def decode_name(name: bytes, context: Context, otherwise: str = "utf-8") -> str:
    """In the source's `encoding`, else as UTF-8, else as its format's standard has it.

    Nothing is guessed: names are too short for that, and an image's id is a hash of its key.
    """
    if name.isascii():
        return name.decode()
    chosen, utf8 = _decoded(name, context.settings.encoding), _decoded(name, "utf-8")
    if chosen and utf8 and chosen != utf8:
        context.findings.note(
            f"Names in an archive were read as {context.settings.encoding}, but some may be UTF-8. "
            "If keys or labels look wrong, make that archive a source without `encoding`.",
        )
    if text := chosen or utf8:
        return text
    context.findings.note(
        "Names in an archive are not UTF-8, so keys and labels may be garbled. Give their encoding "
        "with --encoding or the source's `encoding` key, such as gbk, cp932 (Shift-JIS) or cp866.",
    )
    return name.decode(otherwise, errors="surrogateescape")


def _decoded(name: bytes, encoding: str | None) -> str | None:
    with contextlib.suppress(UnicodeError):
        if encoding and "/".encode(encoding) == b"/":  # UTF-16 is meant for text files only
            return name.decode(encoding)
    return None


class Archive:
    def __init__(self, context: Context, label: str | None = None) -> None:
        self._label = label  # for members that get no other
        self._finished: list[Member] = []
        self._images: dict[str, Member] = {}
        self._context = context
        self._others: dict[str, bytes | None] = {}
        self._samples: dict[str, bytes] = {}  # of what may be masks, by group

    def add(self, name: str, size: int, place: Any, load: Callable[[], bytes]) -> Member | None:
        """`place` is what the reader needs to find it again. A name is never used as a path."""
        if printable(name) != name:  # a tar's, with bytes that are not UTF-8
            name = decode_name(name.encode(errors="surrogateescape"), self._context)
        name = posixpath.normpath(f"/{name}").lstrip("/")
        if name in self._images or (name in self._others and is_always_read(name)):
            self.finish()  # archives were joined, and each has its own sidecars
        if any(map(is_clutter, name.split("/"))):
            self._context.findings.skipped[CLUTTER] += 1
        elif is_image(name):
            self._images[name] = Member(name, json.dumps(place).encode(), label=self._label)
            group = None if self._context.plain else masks.sample_group(name)
            if group and group not in self._samples:
                self._samples[group] = load() if size <= masks.MAX_BYTES else b""
            return self._images[name]
        else:
            wanted = is_companion(name) and size <= byte_limit(name, self._context)
            self._others[name] = load() if wanted else None
        return None

    def finish(self) -> list[Member]:
        members, others = list(self._images.values()), self._others

        def load(name: str, limit: int) -> bytes | None:
            data = others[name] if name in others else self._samples[masks.sample_group(name) or ""]
            return None if data is None or len(data) > limit else data

        annotate(members, others, load, self._context)
        self._finished += members
        self._images, self._others, self._samples = {}, {}, {}
        return self._finished


def rest(reason: str) -> Member:
    """Stands for whatever a damaged container has lost."""
    return Member("", error=f"the container is damaged, and images may be lost: {reason}")
