"""Rows as a Markdown table in which users' text stays text."""

import re
from collections.abc import Mapping, Sequence

_PUNCTUATION = re.compile(r"([!-/:-@\[-`{-~])")
_CELL_LIMIT = 300


def markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    if not rows:
        return "No rows."
    lines = [map(_cell, rows[0]), ["---"] * len(rows[0]), *(map(_cell, r.values()) for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)
    return _PUNCTUATION.sub(r"\\\1", " ".join(text.split())[:_CELL_LIMIT])
