"""The commands that measure and check this machine: `bench` and `doctor`."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import caption_assets
from caption_assets.cli import options
from caption_assets.cli.output import Reply, progress_display, say, table
from caption_assets.errors import UsageError

if TYPE_CHECKING:
    from caption_assets.bench.race import Race

_ON_REQUEST = {"quantize": "with --quantize int8", "images": "with --decode-on-device"}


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
) -> Reply:
    """Time the native engine against transformers, on the same images.

    A is what scripts usually do, B batched `generate` on the native engine's input, C the native
    engine, D that with --quantize, and E the --endpoint. On a CPU they take short turns, so that
    the host's drift cancels. What no flag sets comes from the project, if there is one. Nothing is
    saved.
    """
    arguments = options.keywords(locals())
    with progress_display() as progress:
        from caption_assets.api.bench import benchmark

        sweeps = dict(map(_parse_sweep, sweep or []))
        races = benchmark(
            caption_assets.CaptionProject(project).folder, arguments, sweeps, progress
        )

    def show() -> None:
        for race in races:
            _print_race(race)

    return Reply([race.model_dump() for race in races], show)


def _parse_sweep(text: str) -> tuple[str, list[int]]:
    from caption_assets.bench.race import SWEEPS

    name, _, values = text.replace(" ", "").replace("_", "-").partition("=")
    if name not in SWEEPS or not re.fullmatch(r"[1-9][0-9]*(,[1-9][0-9]*)*", values):
        raise UsageError(
            f"Cannot sweep {text!r}. Name one of {', '.join(SWEEPS)} and its values, "
            "as in --sweep batch-size=16,64."
        )
    return name, [int(value) for value in values.split(",")]


def _print_race(race: "Race") -> None:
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
    say(
        f"\n{race.model}{weights} on {ours.provenance['device']} in {ours.provenance['dtype']}; "
        f"matmul rate {race.matmul_flops / 1e9:,.0f} GFLOP/s\n"
    )
    titles = [f"{letter}: {m.name}" for letter, m in race.contenders.items()]
    table(["", *titles], (cells for cells in rows if any(cells[1:])))
    if race.sweep:
        say()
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
    say("\n" + ", ".join(f"{name} = {ratio:.2f}x" for name, ratio in race.ratios.items()))


def doctor(project: options.ProjectFolder = None, as_json: options.Json = False) -> Reply:
    """Show the devices, the kernels that pass their checks on each, and what is missing."""
    from caption_assets.execution.doctor import examine

    with progress_display():
        found = examine()
    return Reply(found, lambda: _print_findings(found), 1 if found["problems"] else 0)


def _print_findings(found: dict[str, Any]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    say(f"Python {found['python']}, {versions}; {found['cores']} cores")
    for device in found["devices"]:
        why = "" if device["dtype"] == "bfloat16" else ", as it has no fast bfloat16"
        say(
            f"\n{device['device']} ({device['name']}): {device['free_bytes'] / 1e9:.1f} GB free; "
            f"runs {device['dtype']}{why}"
        )
        rows = [
            [
                k["kernel"],
                k["path"],
                _ON_REQUEST.get(k["kernel"], "yes") if k["used"] else "no",
                k["reason"],
            ]
            for k in device["kernels"]
        ]
        if device["device"].startswith("cuda"):
            rows.append(["decode", "graphs", "if it passes", "it is checked with each model"])
        table(["kernel", "fast path", "used", "why"], rows)
    if [device["device"] for device in found["devices"]] == ["cpu"]:
        say("\nNo GPU is usable, so models run on the CPU.")
    say()
    for name, use in found["missing"].items():
        say(f"Missing, and optional: {name}, for {use}")
    for problem in found["problems"]:
        say(f"Problem: {problem.removesuffix('.')}.", style="red")
