"""`run` and `prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from caption_assets.cli import options
from caption_assets.cli.output import err
from caption_assets.errors import RunFailed

if TYPE_CHECKING:
    from caption_assets.config.edit import Overrides
    from caption_assets.project import Project


def run(
    sources: options.Sources = None,
    project: options.ProjectFolder = None,
    models: options.Models = None,
    prompt: options.Prompt = None,
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    min_side: options.MinSide = None,
    max_aspect: options.MaxAspect = None,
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
) -> None:
    """Scan, resize, caption, merge and build the tables: whatever is missing.

    Flags are saved in the project's captions.toml, so later runs need none.
    """
    from caption_assets.config.edit import Overrides

    _execute(project, Overrides.pick(locals()), allow_removals, captions=True)


def prepare(
    sources: options.Sources = None,
    project: options.ProjectFolder = None,
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    min_side: options.MinSide = None,
    max_aspect: options.MaxAspect = None,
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
    launcher: options.Launcher = None,
    nodes: options.Nodes = None,
    shard_size: options.ShardSize = None,
    allow_removals: options.AllowRemovals = False,
) -> None:
    """Scan, resize and build the tables. Loads no model."""
    from caption_assets.config.edit import Overrides

    _execute(project, Overrides.pick(locals()), allow_removals, captions=False)


def _execute(folder: Path | None, flags: "Overrides", allow_removals: bool, captions: bool) -> None:
    from caption_assets.api.configure import configure
    from caption_assets.project import project_folder

    project = configure(project_folder(folder), flags, err, pin_models=captions)
    run_project(project, allow_removals, captions)


def run_project(
    project: "Project", allow_removals: bool, captions: bool, about: str | None = None
) -> None:
    """With `about`, only that captioner runs."""
    from caption_assets.cli.progress import TerminalProgress
    from caption_assets.cli.summary import summarize
    from caption_assets.defs.execute import execute

    try:
        with TerminalProgress() as progress:
            execute(
                project, progress, captions=captions, allow_removals=allow_removals, captioner=about
            )
    except KeyboardInterrupt:
        err("Stopped. What was finished is kept; run again to go on.")
        raise typer.Exit(1) from None
    except RunFailed as error:
        err(f"Error: {error}\nWhat was finished is kept; run again to go on.", style="red")
        raise typer.Exit(1) from None
    raise typer.Exit(summarize(project, progress, captions, about))
