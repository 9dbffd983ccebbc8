"""`bench`."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from caption_assets.cli import options
from caption_assets.cli.output import out, table

if TYPE_CHECKING:
    from caption_assets.bench.race import Race
    from caption_assets.bench.trial import Measurement


def bench(
    source: options.Source = None,
    project: options.ProjectFolder = None,
    models: options.Models = None,
    images: Annotated[int, typer.Option(metavar="N", min=1, help="The sample's size.")] = 64,
    slow_images: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many of them A gets; 0 leaves A out.")
    ] = 3,
    prompt: options.Prompt = None,
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    dtype: options.Dtype = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Time the native engine against transformers, on the same images.

    A is `generate` with the processor's defaults, B the same with tiling off, and C the native
    engine. What no flag sets comes from the project, if there is one. Nothing is saved.
    """
    from caption_assets.bench.race import race
    from caption_assets.cli.progress import TerminalProgress
    from caption_assets.config.edit import Flags
    from caption_assets.project import project_folder
    from caption_assets.stages.configure import draft
    from caption_assets.stages.recipe import Recipe

    settings = draft(project_folder(project), Flags.pick(locals())).project
    with TerminalProgress() as progress:
        races = race(Recipe(settings.only(source)), images, slow_images, progress)
    if as_json:
        print(json.dumps([result.model_dump() for result in races], indent=2))
    else:
        for result in races:
            _print(result)


def _print(race: "Race") -> None:
    def row(title: str, cell: Callable[["Measurement"], str]) -> list[str]:
        return [title, *map(cell, race.contenders.values())]

    def phase(name: str) -> list[str]:
        return row(f"  {name}, ms/image", lambda m: f"{m.phase_seconds[name] * 1000:,.1f}")

    ours = race.contenders["C"]
    shares = [
        f"{race.matmul_share[c]:.0%}" if c in race.matmul_share else "" for c in race.contenders
    ]
    rows = [
        row("images", lambda m: str(m.images)),
        row("images/s", lambda m: f"{m.images_per_second:,.3f}"),
        *map(phase, ours.phase_seconds),
        row("tokens in, out", lambda m: f"{m.prompt_tokens:,.0f}, {m.output_tokens:.1f}"),
        row("prefill spent on padding", lambda m: f"{m.padding_share:.1%}"),
        row("decode slots wasted", lambda m: f"{m.idle_share:.1%}"),
        ["share of the matmul rate", *shares],
        row("peak memory, GB", lambda m: f"{m.peak_memory_bytes / 1e9:.2f}"),
        row("load, s (not counted)", lambda m: f"{m.load_seconds:.1f}"),
        row("warm-up, s (not counted)", lambda m: f"{m.warm_up_seconds:.1f}"),
    ]
    if ours.peak_device_bytes:
        rows.append(row("peak GPU memory, GB", lambda m: f"{(m.peak_device_bytes or 0) / 1e9:.2f}"))
    out(
        f"\n{race.model} on {ours.provenance['device']} in {ours.provenance['dtype']}; "
        f"matmul rate {race.matmul_flops / 1e9:,.0f} GFLOP/s\n"
    )
    table(["", *(f"{letter}: {m.name}" for letter, m in race.contenders.items())], rows)
    out("\n" + ", ".join(f"{name} = {ratio:.2f}x" for name, ratio in race.ratios.items()))
