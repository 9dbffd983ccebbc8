"""The commands that judge and repair captions, before a run and after it."""

import dataclasses
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import caption_assets
from caption_assets.cli import options
from caption_assets.cli.evaluate import Boxes, References, Synonyms, print_evaluation
from caption_assets.cli.output import Reply, progress_display, say, table
from caption_assets.cli.run import exit_code, print_summary, stoppable

if TYPE_CHECKING:
    from caption_assets.api.estimate import Estimate
    from caption_assets.api.results import TrialResult

_SHOWN_IMAGES = 3  # of a trial, on the terminal


def try_(
    source: options.Source = None,
    project: options.ProjectFolder = None,
    recipe: options.Recipe = None,
    trigger: options.Trigger = None,
    models: options.Models = None,
    captioner: options.Captioners = None,
    prompts: Annotated[
        list[str] | None, Option("--prompt", metavar="TEXT", help="Repeat it to compare several.")
    ] = None,
    images: Annotated[int, Option(metavar="N", min=1, max=1000)] = 50,
    sample_seed: Annotated[int, Option(metavar="N", help="Draws other images.")] = 0,
    out: Annotated[Path, Option(metavar="FILE")] = Path("try.html"),
    references: References = None,
    boxes: Boxes = None,
    synonyms: Synonyms = None,
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    filter: options.Filter = None,
    similarity: options.Similarity = None,
    system_prompt: options.SystemPrompt = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    stop_loops: options.StopLoops = None,
    start_with: options.StartWith = None,
    banned_words: options.BannedWords = None,
    schema: options.Schema = None,
    verify: options.Verify = None,
    verify_with: options.VerifyWith = None,
    image: options.ShowImage = None,
    temperature: options.Temperature = None,
    score: options.Score = None,
    check: options.Check = None,
    endpoint: options.Endpoint = None,
    extra_body: options.ExtraBody = None,
    api_key_env: options.ApiKeyEnv = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> Reply:
    """Run a recipe, or several prompts and models, on one sample, and write a page of them."""
    arguments = options.keywords(locals())
    result = caption_assets.CaptionProject(project).trial(**arguments)
    return Reply(result, lambda: _print_trial(result))


def _print_trial(result: "TrialResult") -> None:
    table(
        ["captioner", "variant", "prompt", "images", "score", "words", "flagged"],
        (
            [
                *(c.captioner, c.variant, textwrap.shorten(c.prompt, 200, placeholder="…")),
                *(c.asked, c.score and round(c.score, 3), round(c.words, 1), f"{c.flagged:.0%}"),
            ]
            for c in result.columns
        ),
    )
    if dropped := [image for image in result.sample if image.dropped_by]:
        say(f"\nThe filter drops {len(dropped):,} of the {result.images:,} images:")
        fails = Counter(condition for image in dropped for condition in image.dropped_by)
        for condition, count in fails.most_common():
            example = next(image.key for image in dropped if condition in image.dropped_by)
            say(f"  {count:,} fail {condition}, such as {example}")
    kept = [index for index, image in enumerate(result.sample) if not image.dropped_by]
    for index in kept[:_SHOWN_IMAGES]:
        say(f"\n{result.sample[index].key}")
        for variant, caption in result.sample[index].final.items():
            say(f"  {variant}: {caption or '(no final caption)'}")
        for column in result.columns:
            if column.variant is None and (reply := column.captions[index].caption):
                say(f"  {column.captioner}: {reply}")
    if result.evaluation:
        say()
        print_evaluation(result.evaluation)
    say(f"\nThe captions are in {result.page}")


def estimate(
    source: options.Source = None,
    project: options.ProjectFolder = None,
    recipe: options.Recipe = None,
    trigger: options.Trigger = None,
    models: options.Models = None,
    captioner: options.Captioners = None,
    price_per_hour: Annotated[
        float | None,
        Option(metavar="X", min=0, help="Of one GPU, or of a machine that has none."),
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
    filter: options.Filter = None,
    similarity: options.Similarity = None,
    limit: options.Limit = None,
    system_prompt: options.SystemPrompt = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    stop_loops: options.StopLoops = None,
    start_with: options.StartWith = None,
    banned_words: options.BannedWords = None,
    schema: options.Schema = None,
    verify: options.Verify = None,
    verify_with: options.VerifyWith = None,
    image: options.ShowImage = None,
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
) -> Reply:
    """Measure a sample on this machine, and give the hours, cost and disk of what is left."""
    arguments = options.keywords(locals())
    result = caption_assets.CaptionProject(project).estimate(**arguments)
    return Reply(result, lambda: _print_estimate(result))


def _print_estimate(found: "Estimate") -> None:
    from rich.filesize import decimal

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
    for step in found.steps:
        if step.share is not None:
            say(f"{step.name} was asked about {step.share:.0%} of the sample, and is counted so.")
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


def report(
    project: options.ProjectFolder = None,
    out: Annotated[Path, Option(metavar="FILE")] = Path("report.html"),
    references: References = None,
    boxes: Boxes = None,
    synonyms: Synonyms = None,
    as_json: options.Json = False,
) -> Reply:
    """Write one offline page: charts, the worst captions, and a form for corrections."""
    arguments = options.keywords(locals())
    result = caption_assets.CaptionProject(project).report(**arguments)
    return Reply(result, lambda: say(f"The report is in {out}"))


def search(
    text: Annotated[str, Argument(help="Such as: a red bus")],
    project: options.ProjectFolder = None,
    limit: Annotated[int, Option(metavar="N", min=1)] = 10,
    as_json: options.Json = False,
) -> Reply:
    """Find the images that look most like a text."""
    hits = caption_assets.CaptionProject(project).search(text, limit=limit)
    rows = ([round(hit.score, 3), hit.key, hit.caption] for hit in hits)
    return Reply(hits, lambda: table(["score", "key", "caption"], rows))


def edit(
    file: Annotated[Path, Argument(help="A CSV: key or image_id, caption or exclude, variant.")],
    project: options.ProjectFolder = None,
    as_json: options.Json = False,
) -> Reply:
    """Import corrections and exclusions. A blank cell takes an earlier one back."""
    result = caption_assets.CaptionProject(project).edit(file)
    counts = dataclasses.asdict(result).items()
    text = ", ".join(f"{count:,} {effect.replace('_', ' ')}" for effect, count in counts if count)
    return Reply(result, lambda: say(text or "It has no rows."))


def redo(
    where: Annotated[
        str,
        Option(
            metavar="SQL",
            help='On the columns of captions and images, such as "len(flags) > 0". '
            '"chosen_from is null" picks the images with no final caption.',
        ),
    ],
    project: options.ProjectFolder = None,
    captioner: Annotated[
        str | None, Option(metavar="NAME", help="Whose job it takes over, in a recipe.")
    ] = None,
    variant: Annotated[
        str | None, Option(metavar="NAME", help="Or the variant whose captions it redoes.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="A preset, Hub id or folder.")] = None,
    name: Annotated[str | None, Option(help="Of the new captioner.")] = None,
    prompt: options.Prompt = None,
    system_prompt: options.SystemPrompt = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    stop_loops: options.StopLoops = None,
    start_with: options.StartWith = None,
    banned_words: options.BannedWords = None,
    schema: options.Schema = None,
    verify: options.Verify = None,
    verify_with: options.VerifyWith = None,
    image: options.ShowImage = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    repetition_penalty: options.RepetitionPenalty = None,
    tiling: options.Tiling = None,
    check: options.Check = None,
    endpoint: options.Endpoint = None,
    extra_body: options.ExtraBody = None,
    api_key_env: options.ApiKeyEnv = None,
    as_json: options.Json = False,
) -> Reply:
    """Add a captioner for just the images that meet a condition now, and run it alone.

    What no flag sets is as in --captioner, or else in the first.
    """
    settings, folder = options.keywords(locals()), caption_assets.CaptionProject(project).folder
    with stoppable(), progress_display() as progress:
        from caption_assets.api import run as api

        result = api.redo(folder, settings.pop("where"), settings, progress)
    if (summary := result.run) is None:
        return Reply(result)
    return Reply(result, lambda: print_summary(summary, folder), exit_code(summary))
