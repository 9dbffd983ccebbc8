"""The `caption-assets` command. Commands import their work late, so that `--help` is instant."""

import contextlib
import copy
import os
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from caption_assets import __version__
from caption_assets.cli import data, evaluate, judge, machine, review, run
from caption_assets.cli.options import HELP_GROUPS
from caption_assets.cli.output import (
    Reply,
    Stopped,
    choose,
    err,
    is_interactive,
    print_json,
    stdout_to_stderr,
)
from caption_assets.errors import (
    DiskFull,
    RunFailed,
    Unavailable,
    UsageError,
    WhichCaptioner,
    describe,
    is_disk_full,
    is_interrupted_query,
)
from caption_assets.system.platforms import require_unix

_KEPT = "What was finished is kept; run again to go on."
_GROUPED = ("run", "prepare", "ui")
_EACH_SOURCE = "For several, give each its own [[sources]] block in captions.toml."
# What someone who repeats a flag is likely to want.
_INSTEAD = {
    "--prompt": "To compare prompts, repeat it in `try`. To keep the captions of several, give "
    "each its own [[captioners]] block in captions.toml.",
    "--endpoint": "For several, give each its own [[captioners]] block in captions.toml.",
    "--captioner": "Export each to its own folder, or leave the flag out for the best of all.",
    "--filter": "Join the conditions with `and` or `or`.",
    "--banned-words": "Put commas between the words.",
    "--where": "Join the conditions with `and` or `or`.",
    "--split": _EACH_SOURCE,
    "--subset": _EACH_SOURCE,
}


class Command(TyperCommand):
    """What all commands share: `--json`, grouped help, and one value for each plain flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _errors_as_json("--json" in args):
            rest = super().parse_args(ctx, list(args))
            self._refuse_repeats(ctx, args)
        return rest

    def invoke(self, ctx: Any) -> None:
        reply: Reply
        if ctx.params["as_json"]:
            with _errors_as_json(True), stdout_to_stderr():
                reply = super().invoke(ctx)
            print_json(reply.result)
        else:
            reply = self._invoke_asking(ctx)
            reply.show()
        raise typer.Exit(reply.code)

    def _invoke_asking(self, ctx: Any) -> Reply:
        """On a terminal, asks which captioner is meant. Nothing has been changed by then."""
        try:
            return super().invoke(ctx)
        except WhichCaptioner as error:
            if not is_interactive():
                raise
            name = choose(error.question, error.choices)
        [flag] = (each for each in self.params if each.name == "captioner")
        ctx.params["captioner"] = (name,) if flag.multiple else name
        return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if self.name not in _GROUPED:
            super().format_options(ctx, formatter)
            return
        rows = {p.name: p.get_help_record(ctx) for p in self.get_params(ctx)}
        sections = {"Arguments": [rows.pop("sources")]}
        for title, names in HELP_GROUPS.items():
            sections[title] = [rows.pop(name) for name in names.split() if name in rows]
        sections[next(iter(HELP_GROUPS))] += rows.values()
        for title, listed in sections.items():
            if listed:
                with formatter.section(title):
                    formatter.write_dl(listed)

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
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


@contextlib.contextmanager
def _errors_as_json(wanted: bool) -> Iterator[None]:
    """Prints an error as a JSON object, and lets it go on to be reported on stderr as usual."""
    try:
        yield
    except typer.Exit:  # after --help
        raise
    except (Exception, KeyboardInterrupt) as error:
        if wanted:
            kind, message, code = _explain(error) or (type(error).__name__, describe(error), 1)
            print_json({"error": {"type": kind, "message": message, "exit_code": code}})
        raise


def _explain(error: BaseException) -> tuple[str, str, int] | None:
    """An error's type, message and exit code. None for a bug, which gets a traceback."""
    if isinstance(error, UsageError):
        return "UsageError", str(error), 2
    if isinstance(error, typer.TyperException):
        return "UsageError", error.format_message(), error.exit_code
    if isinstance(error, Stopped):
        return "Stopped", f"Stopped. {_KEPT}", 1
    if isinstance(error, KeyboardInterrupt) or is_interrupted_query(error):
        return "Stopped", "Stopped.", 130
    if isinstance(error, RunFailed):
        return "RunFailed", f"{error}\n{_KEPT}", 1
    if is_disk_full(error):  # Dagster and DuckDB have their own ways to say so
        full = error if isinstance(error, DiskFull) else DiskFull.at("the project or its store")
        return "DiskFull", f"{full}\n{_KEPT}", 1
    if isinstance(error, OSError | Unavailable):
        return "OSError" if isinstance(error, OSError) else "Unavailable", describe(error), 1
    return None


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
    *(run.run, run.prepare, run.status, data.sql, run.ui, judge.try_, judge.estimate),
    *(evaluate.evaluate, judge.report, review.review, judge.search, judge.redo, judge.edit),
    *(data.export, data.gc, machine.bench, machine.doctor),
):
    summary = (command.__doc__ or "").partition("\n")[0]  # whole, where Typer would cut it
    app.command(command.__name__.rstrip("_"), cls=Command, short_help=summary)(command)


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
    except Exception as error:
        if (explained := _explain(error)) is None:
            raise
        kind, message, code = explained
        if kind == "Stopped":
            err(message)
        else:
            err(f"Error: {message}", style="red")
        sys.exit(code)
