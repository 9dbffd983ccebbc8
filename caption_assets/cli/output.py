"""Printing. Users' text is never read as markup or as terminal control codes."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@functools.cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not stream.is_terminal:
        stream.width = 100_000  # a pipe gets whole lines
    return stream


def plain(value: object) -> str:
    text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def out(text: str = "", style: str | None = None) -> None:
    console().print(plain(text), style=style, soft_wrap=True)


def err(text: str, style: str | None = None) -> None:
    console(stderr=True).print(plain(text), style=style, soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(columns):
        numeric = any(isinstance(row[index], int | float) for row in rows)
        grid.add_column(Text(plain(name)), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(plain(value)) for value in row))
    with console().capture() as captured:
        console().print(grid)
    print("\n".join(line.rstrip() for line in captured.get().split("\n")[:-1]))
