"""Rows as a Markdown table in which users' text stays text."""

import re
from collections.abc import Mapping, Sequence

import dagster as dg

_PUNCTUATION = re.compile(r"([!-/:-@\[-`{-~])")
_CELL_LIMIT = 300
_INLINE_LIMIT = 1000  # the UI hides longer Markdown behind a link


def preview(rows: Sequence[Mapping[str, object]]) -> dg.MetadataValue:
    """As many of the first rows as the UI shows without a click."""
    count = len(rows)
    while count > 1 and len(markdown_table(rows[:count])) >= _INLINE_LIMIT:
        count -= 1
    return dg.MetadataValue.md(markdown_table(rows[:count]))


def markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    if not rows:
        return "No rows."
    lines = [map(_cell, rows[0]), ["---"] * len(rows[0]), *(map(_cell, r.values()) for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)
    return _PUNCTUATION.sub(r"\\\1", " ".join(text.split())[:_CELL_LIMIT])
