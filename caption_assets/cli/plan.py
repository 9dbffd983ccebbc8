"""`try` and `estimate`. Neither saves anything in the project."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from caption_assets.cli import options
from caption_assets.cli.output import out as say
from caption_assets.cli.output import table

if TYPE_CHECKING:
    from caption_assets.steps.workspace import Workspace


def try_(
    source: options.Source = None,
    project: options.ProjectFolder = None,
    models: options.Models = None,
    prompts: Annotated[
        list[str] | None, Option("--prompt", metavar="TEXT", help="Repeat it to compare several.")
    ] = None,
    images: Annotated[int, Option(metavar="N", min=1, max=1000)] = 50,
    draw_seed: Annotated[int, Option("--sample-seed", metavar="N", help="Draws other images.")] = 0,
    out: Annotated[Path, Option(metavar="FILE")] = Path("try.html"),
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    system_prompt: options.SystemPrompt = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    temperature: options.Temperature = None,
    score: options.Score = None,
    check: options.Check = None,
    endpoint: options.Endpoint = None,
    extra_body: options.ExtraBody = None,
    api_key_env: options.ApiKeyEnv = None,
    device: options.Device = None,
) -> None:
    """Run several prompts and models on one sample, and write a page of them side by side."""
    workspace = _drafted(locals())
    from caption_assets.api.trial import try_out
    from caption_assets.cli.progress import TerminalProgress

    with TerminalProgress() as progress:
        columns = try_out(workspace, prompts or [], images, draw_seed, out, progress)
    table(
        ["captioner", "prompt", "score", "words", "flagged"],
        (
            [
                c.captioner,
                c.prompt,
                c.score and round(c.score, 3),
                round(c.words, 1),
                f"{c.flagged:.0%}",
            ]
            for c in columns
        ),
    )
    say(f"\nThe captions are in {out}")


def estimate(
    source: options.Source = None,
    project: options.ProjectFolder = None,
    models: options.Models = None,
    price: Annotated[
        float | None,
        Option(
            "--price-per-hour",
            metavar="X",
            min=0,
            help="Of one GPU, or of a machine that has none.",
        ),
    ] = None,
    gpus: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Like this machine's. Default: as many as it has."),
    ] = None,
    images: Annotated[
        int | None,
        Option(metavar="N", min=1, help="To measure on. Default: 32, or 2048 for each GPU."),
    ] = None,
    prompt: options.Prompt = None,
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    limit: options.Limit = None,
    system_prompt: options.SystemPrompt = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    quantize: options.Quantize = None,
    score: options.Score = None,
    check: options.Check = None,
    endpoint: options.Endpoint = None,
    extra_body: options.ExtraBody = None,
    api_key_env: options.ApiKeyEnv = None,
    concurrency: options.Concurrency = None,
    workers: options.Workers = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure a sample on this machine, and give the hours, cost and disk of what is left."""
    workspace = _drafted(locals())
    from rich.filesize import decimal

    from caption_assets.api import estimate as estimating
    from caption_assets.cli.progress import TerminalProgress

    with TerminalProgress() as progress:
        found = estimating.estimate(workspace, images, gpus, price, progress)
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
        return
    if not found.steps:
        say("Nothing is left to do.")
        return
    table(
        ["step", "images left", "images/s", "time, with loading"],
        (
            [s.name, s.images, round(s.images_per_second, 2), _time(s.seconds / 3600)]
            for s in found.steps
        ),
    )
    if found.extrapolated:
        say("The counts are extrapolated from a few remote containers.")
    unit = "machine" if found.measured_on == "the CPU" else "GPU"
    units = unit if found.gpus == 1 else f"{unit}s"
    say(f"\nFrom {found.sample:,} images on {found.measured_on}, with {found.gpus} {units}:")
    for name, span, show in (
        ("time", found.hours, _time),
        ("cost", found.cost, "{:,.2f}".format),
        ("disk", found.disk_bytes, lambda size: decimal(int(size))),
    ):
        if span:
            low, likely, high = map(show, span)
            say(f"  {name}  {likely} ({low} to {high})")


def _time(hours: float) -> str:
    if hours < 1 / 60:
        return f"{hours * 3600:.0f} s"
    return f"{hours:,.1f} hours" if hours >= 1 else f"{hours * 60:.1f} min"


def _drafted(arguments: dict[str, Any]) -> "Workspace":
    """The project as the flags would leave it, or just the SOURCE if one is given."""
    from caption_assets.api.configure import draft, source_url
    from caption_assets.config.edit import Overrides
    from caption_assets.project import project_folder
    from caption_assets.steps.workspace import Workspace

    project = draft(project_folder(arguments["project"]), Overrides.pick(arguments)).project
    source = arguments["source"]
    return Workspace(project.only(source and source_url(source, Path.cwd())), read_only=True)
