"""The `caption-assets` command. Commands import their work late, so that `--help` is instant."""

import copy
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from caption_assets import __version__
from caption_assets.cli import bench, doctor, export, gc, plan, review, run, sql, status, ui
from caption_assets.cli.output import err
from caption_assets.errors import DiskFull, Unavailable, UsageError, describe, is_disk_full
from caption_assets.system.platforms import require_unix

_EACH_SOURCE = "For several, give each its own [[sources]] block in captions.toml."
# What someone who repeats a flag is likely to want.
_INSTEAD = {
    "--prompt": "To compare prompts, repeat it in `try`. To keep the captions of several, give "
    "each its own [[captioners]] block in captions.toml.",
    "--endpoint": "For several, give each its own [[captioners]] block in captions.toml.",
    "--captioner": "Export each to its own folder, or leave the flag out for the best of all.",
    "--where": "Join the conditions with `and` or `or`.",
    "--split": _EACH_SOURCE,
    "--subset": _EACH_SOURCE,
}


class OneValueCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, list(args))
        single = [p for p in self.params if isinstance(p, TyperOption) and not p.multiple]
        # Parsed a second time as if all could be repeated, which keeps every value.
        parser = self.make_parser(ctx)
        for repeatable in map(copy.copy, single):
            repeatable.multiple = True
            repeatable.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(args)
        for option in single:
            values = given.get(option.name or "", [])
            if len(values) > 1 and len({option.process_value(ctx, each) for each in values}) > 1:
                raise _conflict(option, values)
        return rest


def _conflict(option: TyperOption, values: list[object]) -> UsageError:
    flag = option.opts[0]
    if option.secondary_opts:
        return UsageError(f"{flag} and {option.secondary_opts[0]} are opposites. Give one.")
    listed = " and ".join(map(repr, dict.fromkeys(values)))
    advice = f"Give it once. {_INSTEAD.get(flag, '')}".rstrip()
    return UsageError(f"{flag} takes one value, and was given {listed}. {advice}")


app = typer.Typer(
    help="Caption image datasets with small vision-language models.",
    epilog="Exit code 0: nothing is left to do. 1: work is failed or pending. "
    "2: wrong call, config or source.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    *(run.run, run.prepare, status.status, sql.sql, ui.ui, plan.try_, plan.estimate),
    *(review.report, review.search, review.redo, review.edit, export.export),
    *(gc.gc, bench.bench, doctor.doctor),
):
    summary = (command.__doc__ or "").partition("\n")[0]  # whole, where Typer would cut it
    app.command(command.__name__.rstrip("_"), cls=OneValueCommand, short_help=summary)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"caption-assets {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    require_unix()


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Through SIGINT, because Dagster swaps that handler to stop a run at a safe point.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        app(prog_name="caption-assets")
    except UsageError as error:
        err(f"Error: {error}", style="red")
        sys.exit(2)
    except Exception as error:
        if is_disk_full(error):  # Dagster and DuckDB have their own ways to say so
            full = error if isinstance(error, DiskFull) else DiskFull.at("the project or its store")
            err(f"Error: {full}\nWhat was finished is kept; run again to go on.", style="red")
        elif isinstance(error, OSError | Unavailable):
            err(f"Error: {describe(error)}", style="red")
        else:
            raise
        sys.exit(1)
