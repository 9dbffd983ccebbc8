"""`bench`."""

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from caption_assets.cli import options
from caption_assets.cli.output import out, table
from caption_assets.errors import UsageError

if TYPE_CHECKING:
    from caption_assets.bench.race import Race

_RANDOM_TOKENS = 25  # random weights never stop by themselves, and this is a typical caption


def bench(
    source: options.Source = None,
    project: options.ProjectFolder = None,
    models: options.Models = None,
    images: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Default: 64, or 4096 on a GPU.")
    ] = None,
    slow_images: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many of them A gets; 0 leaves A out.")
    ] = 3,
    random_weights: Annotated[
        bool, typer.Option(help="A preset at full size with no download. SOURCE is optional.")
    ] = False,
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=N,N",
            help="Also try these of batch-size, generate-batch-size (for B alone), "
            "loader-workers or gpus.",
        ),
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Adds this server as a contender.")
    ] = None,
    endpoint_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its name for the model.")
    ] = None,
    api_key_env: options.ApiKeyEnv = None,
    concurrency: options.Concurrency = None,
    prompt: options.Prompt = None,
    labels: options.Labels = None,
    size: options.Size = None,
    crop: options.Crop = None,
    max_new_tokens: options.MaxNewTokens = None,
    first_sentence: options.FirstSentence = None,
    pixel_budget: options.PixelBudget = None,
    mode: options.Mode = None,
    max_crops: options.MaxCrops = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    batch_size: options.BatchSize = None,
    loader_workers: options.LoaderWorkers = None,
    decode_on_device: options.DecodeOnDevice = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Time the native engine against transformers, on the same images.

    A is what scripts usually do, B batched `generate` on the native engine's input, C the native
    engine, D that with --quantize, and E the --endpoint. On a CPU they take short turns, so that
    the host's drift cancels. What no flag sets comes from the project, if there is one. Nothing is
    saved.
    """
    given = dict(locals())
    from caption_assets.api.configure import draft, source_url
    from caption_assets.bench.race import UNNAMED, Plan, race, write_noise
    from caption_assets.cli.progress import TerminalProgress
    from caption_assets.config.edit import Overrides
    from caption_assets.config.parse import lone_captioner
    from caption_assets.project import project_folder, read_config_text
    from caption_assets.steps.workspace import Workspace

    server = {key: given.pop(key) for key in ("endpoint", "api_key_env", "concurrency")}
    served = lone_captioner(endpoint_model or UNNAMED, server) if endpoint else None
    plan = Plan(images, slow_images, random_weights, served, dict(map(_parse_sweep, sweep or [])))
    folder = project_folder(project)
    with tempfile.TemporaryDirectory() as noise, TerminalProgress() as progress:
        if random_weights:
            given["max_new_tokens"] = max_new_tokens or _RANDOM_TOKENS
            if source is None and read_config_text(folder) is None:
                write_noise(Path(noise))
                given["source"] = noise
        settings = draft(folder, Overrides.pick(given)).project
        settings = settings.only(given["source"] and source_url(given["source"], Path.cwd()))
        races = race(Workspace(settings), plan, progress)
    if as_json:
        print(json.dumps([result.model_dump() for result in races], indent=2))
    else:
        for result in races:
            _print(result)


def _parse_sweep(text: str) -> tuple[str, list[int]]:
    from caption_assets.bench.race import SWEEPS

    name, _, values = text.replace(" ", "").replace("_", "-").partition("=")
    if name not in SWEEPS or not re.fullmatch(r"[1-9][0-9]*(,[1-9][0-9]*)*", values):
        raise UsageError(
            f"Cannot sweep {text!r}. Name one of {', '.join(SWEEPS)} and its values, "
            "as in --sweep batch-size=16,64."
        )
    return name, [int(value) for value in values.split(",")]


def _print(race: "Race") -> None:
    def row(title: str, field: str, show: Callable[[Any], str]) -> list[str]:
        values = (getattr(contender, field) for contender in race.contenders.values())
        return [title, *("" if value is None else show(value) for value in values)]

    def phase(name: str) -> list[str]:
        return row(f"  {name}, ms/image", "phase_seconds", lambda s: f"{s[name] * 1000:,.1f}")

    ours, shares = race.contenders["C"], race.matmul_share
    rows = [
        row("images", "images", str),
        row("images/s", "images_per_second", "{:,.3f}".format),
        *map(phase, ours.phase_seconds or ()),
        row("attention", "provenance", lambda p: p.get("attention", p.get("packed_attention", ""))),
        row("tokens in", "prompt_tokens", "{:,.0f}".format),
        row("tokens out", "output_tokens", "{:.1f}".format),
        row("prefill spent on padding", "padding_share", "{:.1%}".format),
        row("decode slots wasted", "idle_share", "{:.1%}".format),
        [
            "share of the matmul rate",
            *(f"{shares[c]:.0%}" if c in shares else "" for c in race.contenders),
        ],
        row("peak memory, GB", "peak_memory_bytes", lambda n: f"{n / 1e9:.2f}"),
        row("peak GPU memory, GB", "peak_device_bytes", lambda n: f"{n / 1e9:.2f}"),
        row("load, s (not counted)", "load_seconds", "{:.1f}".format),
        row("warm-up, s (not counted)", "warm_up_seconds", "{:.1f}".format),
    ]
    weights = " with random weights" if race.random_weights else ""
    out(
        f"\n{race.model}{weights} on {ours.provenance['device']} in {ours.provenance['dtype']}; "
        f"matmul rate {race.matmul_flops / 1e9:,.0f} GFLOP/s\n"
    )
    titles = [f"{letter}: {m.name}" for letter, m in race.contenders.items()]
    table(["", *titles], (cells for cells in rows if any(cells[1:])))
    if race.sweep:
        out()
        table(
            ["contender", "setting", "value", "images/s", "waiting for data"],
            (
                [
                    p.contender,
                    p.setting,
                    p.value,
                    round(p.images_per_second, 3),
                    f"{p.data_share:.1%}",
                ]
                for p in race.sweep
            ),
        )
    out("\n" + ", ".join(f"{name} = {ratio:.2f}x" for name, ratio in race.ratios.items()))
