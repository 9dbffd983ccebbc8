"""The commands that do a project's work or show what is left: `run`, `prepare`, `ui`, `status`."""

import contextlib
import inspect
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import caption_assets
from caption_assets.cli import options
from caption_assets.cli.output import Reply, Stopped, err, progress_display, say, table

if TYPE_CHECKING:
    from caption_assets.api.results import RunSummary
    from caption_assets.api.status import Status

_REJECTED = "select key, error from images where status = 'rejected'"
_MOST_FAILURES = 10  # that are printed
_LOOK = ["sql", "select key, caption from captions limit 20"]
_NEXT: dict[str | None, list[str]] = {  # by recipe
    "lora": ["export", "--in-place"],
    "text-to-image": ["export", "--format", "webdataset", "--variant", "all", "--out", "train"],
    "alt-text": ["export", "--format", "csv", "--no-images", "--variant", "all", "--out", "alt"],
}


def run(
    sources: options.Sources = None,
    project: options.ProjectFolder = None,
    recipe: options.Recipe = None,
    trigger: options.Trigger = None,
    models: options.Models = None,
    captioner: options.Captioners = None,
    prompt: options.Prompt = None,
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    min_side: options.MinSide = None,
    max_aspect: options.MaxAspect = None,
    filter: options.Filter = None,
    similarity: options.Similarity = None,
    limit: options.Limit = None,
    stratify: options.Stratify = None,
    by_container: options.ByContainer = None,
    sample_seed: options.SampleSeed = None,
    format: options.Format = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    text_column: options.TextColumn = None,
    image_root: options.ImageRoot = None,
    annotations: options.Annotations = None,
    layout: options.Layout = None,
    encoding: options.Encoding = None,
    subset: options.Subset = None,
    split: options.Split = None,
    revision: options.Revision = None,
    system_prompt: options.SystemPrompt = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    stop_loops: options.StopLoops = None,
    start_with: options.StartWith = None,
    banned_words: options.BannedWords = None,
    verify: options.Verify = None,
    verify_with: options.VerifyWith = None,
    schema: options.Schema = None,
    where: options.Where = None,
    variant: options.Variant = None,
    image: options.ShowImage = None,
    tiling: options.Tiling = None,
    pixel_budget: options.PixelBudget = None,
    mode: options.Mode = None,
    max_crops: options.MaxCrops = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    repetition_penalty: options.RepetitionPenalty = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    engine: options.Engine = None,
    batch_size: options.BatchSize = None,
    loader_workers: options.LoaderWorkers = None,
    decode_on_device: options.DecodeOnDevice = None,
    check: options.Check = None,
    score: options.Score = None,
    endpoint: options.Endpoint = None,
    extra_body: options.ExtraBody = None,
    api_key_env: options.ApiKeyEnv = None,
    concurrency: options.Concurrency = None,
    timeout: options.Timeout = None,
    workers: options.Workers = None,
    device: options.Device = None,
    launcher: options.Launcher = None,
    nodes: options.Nodes = None,
    shard_size: options.ShardSize = None,
    allow_removals: options.AllowRemovals = False,
    as_json: options.Json = False,
) -> Reply:
    """Scan, resize, caption, merge and build the tables: whatever is missing.
    Flags are saved in the project's captions.toml, so later runs need none.
    """
    return _run(locals(), captions=True)


def prepare(
    sources: options.Sources = None,
    project: options.ProjectFolder = None,
    recipe: options.Recipe = None,
    trigger: options.Trigger = None,
    models: options.Models = None,
    captioner: options.Captioners = None,
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    min_side: options.MinSide = None,
    max_aspect: options.MaxAspect = None,
    filter: options.Filter = None,
    similarity: options.Similarity = None,
    limit: options.Limit = None,
    stratify: options.Stratify = None,
    by_container: options.ByContainer = None,
    sample_seed: options.SampleSeed = None,
    format: options.Format = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    text_column: options.TextColumn = None,
    image_root: options.ImageRoot = None,
    annotations: options.Annotations = None,
    layout: options.Layout = None,
    encoding: options.Encoding = None,
    subset: options.Subset = None,
    split: options.Split = None,
    revision: options.Revision = None,
    score: Annotated[
        bool | None,
        typer.Option("--score", help="Also embed the images, for search and similarities."),
    ] = None,
    launcher: options.Launcher = None,
    nodes: options.Nodes = None,
    shard_size: options.ShardSize = None,
    allow_removals: options.AllowRemovals = False,
    as_json: options.Json = False,
) -> Reply:
    """Scan, resize, filter and build the tables. Loads no captioner."""
    return _run(locals(), captions=False)


def _run(arguments: dict[str, Any], captions: bool) -> Reply:
    with stoppable(), progress_display() as progress:
        from caption_assets.api import run as api
        from caption_assets.config.overrides import Overrides

        folder, flags = (
            caption_assets.CaptionProject(arguments["project"]).folder,
            Overrides.pick(arguments),
        )
        summary = api.run(
            folder, flags, progress, captions=captions, allow_removals=arguments["allow_removals"]
        )
    return Reply(summary, lambda: print_summary(summary, folder), exit_code(summary))


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Around a run, for which Ctrl-C means that work is left."""
    try:
        yield
    except KeyboardInterrupt:
        raise Stopped from None


def exit_code(summary: "RunSummary") -> int:
    return 2 if summary.usage_error else 1 if summary.unfinished or summary.failures else 0


def print_summary(summary: "RunSummary", folder: Path) -> None:
    """Prints the counts, a few captions and a command to try."""
    from caption_assets.project import Project

    def command(*words: str) -> str:
        where = (
            [] if folder == caption_assets.CaptionProject().folder else ["--project", str(folder)]
        )
        quoted = [f'"{word}"' if " " in word else word for word in words]  # our own words
        return " ".join(["caption-assets", *quoted, *map(shlex.quote, where)])

    found, ok, rejected, pending = summary.images.values()
    waiting = f", {pending:,} pending" if pending else ""
    say(f"\n{found:,} images: {ok:,} ok, {rejected:,} rejected{waiting}")
    _print_skipped(summary)
    if captions := summary.final_captions is not None:
        _print_captions(summary)
    say()
    for line in summary.failures[:_MOST_FAILURES]:
        err(line, style="red")
    if more := len(summary.failures[_MOST_FAILURES:]):
        err(f"{more:,} more failures are in the run's log, in `caption-assets ui`.")
    if rejected:
        say(f"Why rejected: {command('sql', _REJECTED)}")
    if exit_code(summary) == 1:
        say(f"To retry only what is left: {command('run' if captions else 'prepare')}")
    elif exit_code(summary) == 0:
        if not summary.worked:
            say("Everything was already done.")
        if captions:
            say(f"Next: {command(*_NEXT.get(Project.open(folder).config.recipe, _LOOK))}")
            say(f"  or: {command('review')}")
            say(f"  or: {command('report')}")
        else:
            say(f"Next: {command('run')}")


def _print_skipped(found: "RunSummary | Status") -> None:
    if not found.skip_reasons:
        return
    skipped, ok = sum(found.skipped.values()), found.images["ok"]
    say(f"{skipped:,} of the {ok:,} are skipped" + (", so none is left:" if skipped == ok else ":"))
    for reason in found.skip_reasons:
        why = f"fail {reason.condition}" if reason.condition else "are excluded by an edit"
        nulls = f" (null for {reason.nulls:,})" if reason.nulls else ""
        more = ", ..." if reason.images > len(reason.examples) else ""
        examples = f": {', '.join(reason.examples)}{more}" if reason.examples else ""
        say(f"  {reason.images:,} {' '.join(why.split())}{nulls}{examples}")


def _print_captions(summary: "RunSummary") -> None:
    for c in summary.captioners:
        judged = f"; {c.flagged_rate:.0%} flagged" if c.ok else ""
        judged += "" if c.mean_score is None else f", mean score {c.mean_score:.3f}"
        say(f"{c.name}: {c.ok:,} captioned, {c.failed:,} failed, {c.pending:,} pending{judged}")
    say(f"{summary.final_captions:,} of the {summary.images['ok']:,} have a final caption")
    for reason, count in summary.left_out.items():
        say(f"  {count:,} {reason}")
    for line in summary.advice:
        say(line)
    if summary.examples:
        say()
        rows = ([e["key"], e["captioner"], e["final"] or e["caption"]] for e in summary.examples)
        table(["key", "captioner", "caption"], rows)


def ui(
    *,
    project: Path | None,
    allow_removals: bool,
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535)] = 3000,
    cron: Annotated[
        str | None, typer.Option(metavar="EXPRESSION", help="When to caption what is missing.")
    ] = None,
    watch: Annotated[
        bool | None, typer.Option("--watch/--no-watch", help="Caption files as they arrive.")
    ] = None,
    **settings: Any,
) -> Reply:
    """Scan, then serve the Dagster UI and daemon for the project, on 127.0.0.1.

    It takes the flags of `run`, and saves them in captions.toml. "Materialize all" does the work.
    """
    from caption_assets.api.run import serve
    from caption_assets.config.overrides import Overrides

    flags = Overrides.pick({**settings, "cron": cron, "watch": watch})
    url, code = serve(
        caption_assets.CaptionProject(project).folder, flags, port, say, allow_removals
    )
    return Reply({"url": url, "dagster_exit_code": code}, code=1 if code else 0)


def _add_flags_of_run() -> None:
    """Typer reads a command's flags from its signature."""
    shared = inspect.signature(run).parameters
    own = inspect.signature(ui).parameters.values()
    flags = [p for p in own if p.kind == p.KEYWORD_ONLY and p.name not in shared]
    flags += [p.replace(kind=p.KEYWORD_ONLY) for p in shared.values()]
    ui.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    ui.__annotations__ = {flag.name: flag.annotation for flag in flags}


_add_flags_of_run()


def status(
    project: options.ProjectFolder = None,
    as_json: options.Json = False,
    scan: Annotated[
        bool | None,
        typer.Option(
            "--scan/--no-scan",
            help="Look for changes in the sources. Default: in projects of up to 50,000 images.",
        ),
    ] = None,
) -> Reply:
    """Show what is done, and what the next run would do and why."""
    found = caption_assets.CaptionProject(project).status(scan=scan)
    return Reply(found, lambda: _print_status(found), 1 if found.next_run else 0)


def _print_status(found: "Status") -> None:
    counts = ", ".join(f"{count:,} {name}" for name, count in found.images.items())
    say(f"Images: {counts}. Shards: {found.shards:,}.")
    _print_skipped(found)
    say()
    columns = ["model", "ok", "failed", "pending"]
    rows = ([name, *map(row.get, columns)] for name, row in found.captioners.items())
    table(["captioner", *columns], rows)
    say()
    steps = ([name, shards["done"], shards["left"]] for name, shards in found.steps.items())
    table(["step", "shards done", "left"], steps)
    if found.sources:
        say()
        titles = list(next(iter(found.sources.values())))
        table(["source", *titles], ([name, *row.values()] for name, row in found.sources.items()))
    for note in found.notes:
        say(note)
    say("\nThe next run would:" if found.next_run else "\nNothing is left to do.")
    for step in found.next_run:
        say(f"  - {step}")
    if not found.sources and not found.next_run:
        say("The sources were not listed; --scan looks for changes in them.")
