"""What a scan finds."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from caption_assets.config import schema
from caption_assets.text_files import decode

JOIN_ZIP = "join it with `zip -s 0 NAME.zip --out joined.zip`"

_PART = r"\.(zip|tar(\.(gz|bz2|xz|zst))?|tgz)[._-]?(part[._-]?\w+|\d+|a[a-z]{1,2})$"
_ADVICE = {
    r"\.(7z|rar|cb[7r])(\.\d+)?$|\.r\d\d$": "7z or RAR files (unpack them, and give the folder)",
    r"\.z\d{2,}$": f"parts of a split zip ({JOIN_ZIP})",
    _PART: "parts of a split archive (join them in order with `cat`)",
}


def advice(name: str) -> str | None:
    """What such files are, in the plural, with the fix."""
    return next((text for names, text in _ADVICE.items() if re.search(names, name, re.I)), None)


EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp", ".tif"}
    | {".tiff", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm"}
)
EXAMPLE_CHARS = 60
CLUTTER = "hidden or system files"
MISSING, LOCKED, SPECIAL = "missing", "locked", "special"  # signatures of what cannot be read
_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})


@dataclass(slots=True)
class Member:
    key: str  # what the user knows it by; may hold surrogates, as file names do
    locator: bytes = b""  # where it is, relative to the source
    signature: str = ""  # its file's size, then what else shows a change
    label: str | None = None
    source_text: str | None = None
    metadata: str = "{}"
    error: str | None = None  # why it is rejected without being read
    container: str = ""  # the name of the tar, zip or table that holds it, if any
    block: int | None = None  # neighbours with the same one can only be read together
    label_from: str = field(default="", compare=False)  # for the scan to say; never stored
    text_from: str = field(default="", compare=False)


@dataclass
class Findings:
    """What is said about a source before any work starts."""

    format: str = ""  # as the `format` key has it
    kinds: list[str] = field(default_factory=list)  # of the containers that hold images
    columns: dict[str, str] = field(default_factory=dict)  # by role: image, label, text
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    notes: list[str] = field(default_factory=list)
    layout: str = ""  # as the `layout` key has it
    # By role (label, text) and then by where it came from: one image's key and its value.
    examples: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    encodings: dict[str, list[str]] = field(default_factory=dict)  # one file, and a piece of it
    declined: list[str] = field(default_factory=list)  # what the `auto` layout would have done
    # Of a folder source, those that depend on other folders. The next scan starts with them.
    folder_labels: dict[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.skipped = Counter(self.skipped)  # JSON gives it back as a dict

    def add(self, other: "Findings") -> None:
        self.kinds += [kind for kind in other.kinds if kind not in self.kinds]
        self.columns |= other.columns
        self.skipped.update(other.skipped)
        self.notes += [note for note in other.notes if note not in self.notes]
        for role, origins in other.examples.items():
            self.examples[role] = origins | self.examples.get(role, {})
        self.encodings = other.encodings | self.encodings
        self.declined += [change for change in other.declined if change not in self.declined]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def sample(self, member: Member) -> None:
        """Keeps it as an example if it is the first with a label or text of that origin."""
        for role, origin, value in (
            ("label", member.label_from, member.label),
            ("text", member.text_from, member.source_text),
        ):
            if origin and value and origin not in self.examples.setdefault(role, {}):
                self.examples[role][origin] = [member.key, value[:EXAMPLE_CHARS]]

    def origins(self) -> list[str]:
        """Lines that say where labels and text came from, and how they were read."""
        lines = [
            f"{role} from {origin}, such as {value!r} for {key}"
            for role in ("label", "text")
            for origin, (key, value) in list(self.examples.get(role, {}).items())[:4]
        ]
        lines += self.encoding_notes()
        if self.declined:
            lines.append(
                f"The layout is plain. --layout auto would {'; '.join(self.declined[:6])}. "
                "An image whose prompt changes is captioned again."
            )
        return list(map(printable, lines))

    def encoding_notes(self) -> list[str]:
        return [
            f"Text such as {piece!r} in {printable(name)} is read as {encoding}. If that is wrong, "
            "give --encoding NAME."
            for encoding, (name, piece) in self.encodings.items()
        ]


@dataclass(frozen=True)
class Context:
    """What every reader gets."""

    settings: schema.SourceSettings
    max_bytes: int  # of one image
    findings: Findings
    features: Mapping[str, Any] = field(default_factory=dict)  # for tables that note none

    @property
    def plain(self) -> bool:
        """Files are taken as they are. Stored labels and text rely on those rules: keep them."""
        return self.settings.layout == "plain"

    def may(self, change: str) -> bool:
        """Whether to follow a convention. If not, the scan tells of the `change` that it makes."""
        if self.plain and change not in self.findings.declined:
            self.findings.declined.append(change)
        return not self.plain

    def changed(self, **settings: str) -> "Context":
        return replace(self, settings=self.settings.model_copy(update=settings))

    def text(self, name: str, data: bytes) -> str:
        return read_text(name, data, self.settings.encoding, self.findings)


class Changed(Exception):
    """The file is not the one that was scanned. The image waits for the next scan."""


def read_text(name: str, data: bytes, encoding: str | None, findings: Findings) -> str:
    text, taken = decode(data, encoding)
    note_encoding(name, text, taken, encoding, findings)
    return text


def note_encoding(name: str, text: str, taken: str, given: str | None, findings: Findings) -> None:
    """Notes a file that is not UTF-8, with the piece of it that would show a wrong guess."""
    if taken not in findings.encodings and (taken != "utf-8" or (given and "\ufffd" in text)):
        unusual = re.search("\ufffd", text) or re.search(r"[^\0-\x7f]", text)
        start = max(0, unusual.start() - EXAMPLE_CHARS // 4) if unusual else 0
        findings.encodings[taken] = [name, text[start : start + EXAMPLE_CHARS // 2]]


def extension(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def is_image(name: str) -> bool:
    return extension(name) in EXTENSIONS


def is_clutter(name: str) -> bool:
    """For one part of a path."""
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in _CLUTTER


def skip_reason(name: str) -> str:
    return advice(name) or f"{extension(name) or 'extensionless'} files"


def too_large(size: int, max_bytes: int) -> str:
    return f"{size:,} bytes is over the limit; raise resize.max_bytes ({max_bytes}) to include it"


def printable(name: str) -> str:
    """As valid UTF-8. A file name's other bytes are spelt as `\\xe9`."""
    if name.isascii():
        return name
    try:
        return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:  # half of a pair, which JSON can spell
        return name.encode(errors="backslashreplace").decode()
