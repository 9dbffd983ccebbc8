"""Writes a page that needs nothing beside it. Users' text in it stays text."""

import base64
import io
from pathlib import Path

import jinja2

from caption_assets import images
from caption_assets.errors import UsageError, describe
from caption_assets.system.atomic import replacing

_MARK = b'<meta name="generator" content="caption-assets">'
_SIDE = 320
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _figure(value: float | None, pattern: str = ",") -> str:
    return "\N{EN DASH}" if value is None else format(value, pattern)


def thumbnail(jpeg: bytes) -> str:
    picture, out = images.decode(jpeg), io.BytesIO()
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(out, "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"


_PAGES.filters["figure"] = _figure


def require_writable(file: Path) -> None:
    """Only an earlier page of ours is replaced."""
    if file.exists():
        if file.is_file():
            with file.open("rb") as stream:
                if _MARK in stream.read(1000):
                    return
        raise UsageError(f"{file} exists and is no page of ours. Choose another name with --out.")


def write_page(file: Path, template: str, **values: object) -> None:
    require_writable(file)
    text = _PAGES.get_template(template).render(values)
    try:
        with replacing(file) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {describe(error)}. Choose another --out.") from None
