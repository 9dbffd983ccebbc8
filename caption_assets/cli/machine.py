"""The commands that measure and check this machine: `bench` and `doctor`."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import caption_assets
from caption_assets.cli import options
from caption_assets.cli.output import Reply, progress_display, say, table

if TYPE_CHECKING:
    from caption_assets.bench.race import Race
    from caption_assets.bench.whole_run import PipelineTiming

_ON_REQUEST = dict.fromkeys(("quantize", "int8_tower", "fp8_rounding"), "with --quantize")
_ON_REQUEST["images"] = "with --decode-on-device"


def bench(
    source: options.Source = None,
    project: options.ProjectFolder = None,
    models: options.Models = None,
    workload: Annotated[
        Literal["short", "long", "recipe"] | None,
        typer.Option(
            help="256 px and one sentence; 512 px and 200 tokens; or three prompts for each image."
        ),
    ] = None,
    pipeline: Annotated[
        bool, typer.Option(help="Time a whole run, with scoring, against the engine alone.")
    ] = False,
    images: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Default: 64. On a GPU 4096, or 32768 with --pipeline."
        ),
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
    engine, D that with --quantize, E the --endpoint, and O is C with one of a recipe's prompts. On
    a CPU they take short turns, so that the host's drift cancels. What no flag sets comes from the
    --workload, and then from the project, if there is one. Nothing is saved.
    """
    arguments = options.keywords(locals())
    arguments["sweep"] = dict(map(_parse_sweep, sweep or []))
    races = caption_assets.CaptionProject(project).bench(**arguments)

    def show() -> None:
        for race in races:
            _print_race(race)

    return Reply([race.model_dump() for race in races], show)


def _parse_sweep(text: str) -> tuple[str, list[int]]:
    """Text that is no list of numbers gives no values, which `bench` refuses."""
    name, _, values = text.replace(" ", "").partition("=")
    listed = re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", values)
    return name, [int(value) for value in values.split(",")] if listed else []


def _print_race(race: "Race") -> None:
    def row(title: str, field: str, show: Callable[[Any], str]) -> list[str]:
        values = (getattr(contender, field) for contender in race.contenders.values())
        return [title, *("" if value is None else show(value) for value in values)]

    def phase(name: str) -> list[str]:
        return row(f"  {name}, ms/image", "phase_seconds", lambda s: f"{s[name] * 1000:,.1f}")

    ours, shares = race.contenders.get("C") or race.contenders["D"], race.matmul_share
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
    title = f"{race.workload}: {race.model}" if race.workload else race.model
    say(
        f"\n{title}{weights} on {ours.provenance['device']} in {ours.provenance['dtype']}; "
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
    say()
    if race.ratios:
        say(", ".join(f"{name} = {ratio:.2f}x" for name, ratio in race.ratios.items()))
    if race.recipe_cost:
        say(f"All of an image's prompts cost {race.recipe_cost:.2f}x the first alone (O/C).")
    if race.pipeline:
        _print_pipeline(race.pipeline)


def _print_pipeline(run: "PipelineTiming") -> None:
    say(
        f"A whole run of {run.images:,} images, with scoring, took {run.seconds:,.1f} s. "
        f"Its fixed cost is {run.fixed_seconds:,.1f} s."
    )
    if run.images_per_second is None:
        say("The rest is too short to give its rate. Raise --images.")
    else:
        say(
            f"Beyond that it does {run.images_per_second:,.3f} images/s, which is "
            f"{run.engine_share:.0%} of the engine's rate."
        )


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
