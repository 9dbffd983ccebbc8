"""Prints a command's result, for people or as JSON. Imports rich late, to keep `--help` quick."""

import contextlib
import dataclasses
import decimal
import io
import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caption_assets.api.progress import TerminalProgress


@dataclasses.dataclass(frozen=True)
class Reply:
    """What a command returns: its result for `--json`, how to show it otherwise, its exit code."""

    result: object
    show: Callable[[], None] = lambda: None
    code: int = 0


class Stopped(Exception):
    """Ctrl-C or SIGTERM has ended a run."""


def progress_display() -> "TerminalProgress":
    from caption_assets.api.progress import TerminalProgress

    return TerminalProgress()


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    from caption_assets.api.progress import console, plain

    console(stderr=stderr).print(plain(text), style=style, soft_wrap=True)


def err(text: str, style: str | None = None) -> None:
    say(text, style, stderr=True)


def is_interactive() -> bool:
    return os.isatty(0) and os.isatty(2)


def choose(question: str, choices: Mapping[str, str]) -> str:
    """Asks on the terminal for one of the names, or its number."""
    import typer

    names, width = list(choices), max(map(len, choices))
    err(question)
    for number, (name, text) in enumerate(choices.items(), 1):
        err(f"  {number}. {name:{width}}  {text}")
    answers = {str(number): name for number, name in enumerate(names, 1)} | {n: n for n in names}
    while (answer := typer.prompt("Its name or number", err=True).strip()) not in answers:
        err(f"There is no {answer!r}.")
    return answers[answer]


def table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()
) -> None:
    """Numbers stand at the right of their column, as does the text of those named in `right`."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    from caption_assets.api.progress import console, plain

    rows = list(rows)
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(columns):
        numeric = name in right or any(isinstance(row[index], int | float) for row in rows)
        grid.add_column(Text(plain(name)), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(plain(value)) for value in row))
    with console().capture() as captured:
        console().print(grid)
    print("\n".join(line.rstrip() for line in captured.get().split("\n")[:-1]))


def print_json(result: object) -> None:
    """Prints a result, or a temporary file that holds it as JSON already."""
    if isinstance(result, io.TextIOWrapper):
        with result:
            result.seek(0)
            shutil.copyfileobj(result, sys.stdout)
    else:
        print(json.dumps(json_value(result), indent=2))


def json_value(value: object) -> object:
    """A value in JSON's own types. JSON has no NaN, so that becomes null."""
    match value:
        case None | bool() | int() | str():
            return value
        case float() | decimal.Decimal():
            return float(value) if math.isfinite(value) else None
        case list() | tuple():
            return [json_value(item) for item in value]
        case dict():
            return {str(key): json_value(item) for key, item in value.items()}
        case bytes():
            return value.hex()
    if dataclasses.is_dataclass(value):
        return {f.name: json_value(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return str(value)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what a plug-in, a library or a child process prints out of the JSON document."""
    sys.stdout.flush()
    original = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
