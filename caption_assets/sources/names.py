"""The names of the files in an archive, which are bytes until an encoding is chosen."""

import contextlib

from caption_assets.sources.base import Context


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
