"""The `caption-assets` command. Commands import their work late, so that `--help` is instant."""

import os
import signal
import sys

import typer

from caption_assets.cli import bench, doctor, run, sql, status, ui
from caption_assets.cli.output import err
from caption_assets.errors import UsageError, describe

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
for command in (run.run, run.prepare, status.status, sql.sql, ui.ui, bench.bench, doctor.doctor):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Through SIGINT, because Dagster swaps that handler to stop a run at a safe point.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        app(prog_name="caption-assets")
    except (UsageError, OSError) as error:
        usage = isinstance(error, UsageError)
        err(f"Error: {error if usage else describe(error)}", style="red")
        sys.exit(2 if usage else 1)
