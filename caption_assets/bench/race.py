"""Chooses the contenders, has them timed on one sample, and compares them."""

import json
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from caption_assets import prompts
from caption_assets.backends.chat_client import ChatClient
from caption_assets.bench.heat import Asked, Measurement, Question, Trial, run_trials
from caption_assets.bench.sample import Sample, draw_sample
from caption_assets.bench.whole_run import PipelineTiming, time_pipeline
from caption_assets.bench.workloads import TYPICAL_TOKENS, Workload
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.execution.devices import Layout, lay_out
from caption_assets.execution.preflight import require_runnable
from caption_assets.models.catalog import MOONDREAM, PRESETS, model_type, preset_of
from caption_assets.models.options import effective
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.system.processes import run_module

BASELINE_BATCH = 16
_CPU_IMAGES, _GPU_IMAGES = 64, 4096
_GPU_PIPELINE_IMAGES = 32_768  # a minute's work, or the noise in the fixed cost would drown it
UNNAMED = "?"  # a served model whose name is to be asked of the server
# For a workload's own task, and for random weights, whose replies must have the lengths asked for.
_UNCONSTRAINED = {"schema": None, "start_with": None, "banned_words": ()}
# Each with its contenders and the setting that it changes.
SWEEPS = {
    "batch-size": ("BCS", "batch_size"),
    "generate-batch-size": ("B", "batch_size"),
    "loader-workers": ("C", "loader_workers"),
    "gpus": ("C", "ranks"),
}


@dataclass(frozen=True)
class Plan:
    images: int | None = None  # None: by device
    slow_images: int = 3  # how many of them A gets
    random_weights: bool = False
    served: CaptionerSettings | None = None  # E's endpoint and model
    sweeps: Mapping[str, list[int]] = field(default_factory=dict)
    workload: Workload | None = None
    pipeline: bool = False  # a whole `run` against the engine, in place of the baselines


class Point(BaseModel):
    contender: str
    setting: str
    value: int
    images_per_second: float
    data_share: float  # of the time, spent waiting for images


class Race(BaseModel):
    """What `bench` measured of one model."""

    model: str
    random_weights: bool
    workload: str | None
    contenders: dict[str, Measurement]
    sweep: list[Point]
    ratios: dict[str, float]  # such as "C/B"
    matmul_flops: float
    matmul_share: dict[str, float]
    recipe_cost: float | None  # the time of all an image's prompts, over that of the first alone
    pipeline: PipelineTiming | None


def race(workspace: Workspace, plan: Plan, progress: Progress) -> list[Race]:
    """One race for each local captioner. Stores nothing."""
    local = [c for c in workspace.config.captioners if workspace.model(c).kind in ("hub", "folder")]
    if plan.workload:  # it has given them one task, which redos and text-only steps do not take
        tasks = [c.model_copy(update=_UNCONSTRAINED) for c in local if c.image and not c.only]
        local = [task.model_copy(update={"name": "bench"}) for task in tasks]
    for captioner in local:
        if captioner.quoted:
            progress.note(f"{captioner.name} reads other captioners' answers, so it is not timed.")
    local = list(dict.fromkeys(_alone(workspace, c, plan) for c in local if not c.quoted))
    if not local:
        raise UsageError(
            "bench compares engines on a local model that reads pictures. Name one with --model."
        )
    here = workspace.config.compute.model_copy(update={"launcher": "local"})
    for captioner in local:  # or D would be refused only after the others had run
        if plan.random_weights:
            _preset_name(workspace.model(captioner).name)
        native = captioner.model_copy(update={"engine": "native"})
        require_runnable(native, workspace.model(captioner), here)
    count = _GPU_PIPELINE_IMAGES if plan.pipeline else _GPU_IMAGES
    count = plan.images or (count if _layout(workspace, 1).gpus else _CPU_IMAGES)
    with tempfile.TemporaryDirectory(prefix="caption-assets-bench-") as name:
        progress.begin("Preparing the sample")
        sample = draw_sample(workspace, count, Path(name))
        return [_race(workspace, captioner, plan, sample, progress) for captioner in local]


def _alone(workspace: Workspace, captioner: CaptionerSettings, plan: Plan) -> CaptionerSettings:
    """For every image of the sample, and with nothing that lies in the project."""
    schema = workspace.answer_schema(captioner)
    keys: dict[str, object] = {"where": None, "variant": None, "output": True, "schema": schema}
    keys |= {"verify": "off", "verify_with": None}  # no other contender could
    return captioner.model_copy(update=keys | _UNCONSTRAINED if plan.random_weights else keys)


def _questions(captioner: CaptionerSettings, plan: Plan, sample: Sample) -> Asked:
    """Random weights write until their limit, so a workload gives each request one of its own."""
    workload, limit = plan.workload, captioner.max_new_tokens
    columns = []
    for seed, template in enumerate(
        [captioner.prompt, *(workload.more_prompts if workload else ())]
    ):
        limits = [limit] * len(sample)
        if workload and plan.random_weights:
            limits = workload.lengths.draw(len(sample), limit, seed)
        if plan.pipeline:  # in a run, a captioner has one limit
            limits = [round(statistics.mean(limits))] * len(sample)
        texts = (prompts.render(template, captioner.fallback_prompt, each) for _, each in sample)
        columns.append([Question(template, *own) for own in zip(texts, limits, strict=True)])
    return [(file, questions) for (file, _), *questions in zip(sample, *columns, strict=True)]


def _race(
    workspace: Workspace,
    captioner: CaptionerSettings,
    plan: Plan,
    sample: Sample,
    progress: Progress,
) -> Race:
    asked = _questions(captioner, plan, sample)
    typical = plan.workload.lengths.median if plan.workload else TYPICAL_TOKENS
    with tempfile.TemporaryDirectory(prefix="caption-assets-bench-") as name:
        folder = Path(name)
        if plan.random_weights:
            progress.begin(f"Writing random weights for {captioner.model}")
            texts = [question.prompt for _, questions in asked for question in questions]
            path = _random_model(_preset_name(workspace.model(captioner).name), folder, texts)
            if captioner.system_prompt:
                progress.note("Random weights have no system turn, so system_prompt is left out.")
            # Their replies loop, and they cannot describe the test picture.
            changes = {"system_prompt": None, "stop_loops": False, "check": False}
            captioner = captioner.model_copy(update=changes)
        else:
            progress.begin(f"Fetching {captioner.model}")
            model = workspace.model(captioner)
            pin = workspace.store.pinned(model.pin_key()) or model.resolve(progress.note)
            path = model.fetch(pin.version, progress.detail)
        listed = _entries(captioner, path, plan, _layout(workspace, 1))
        entries = {letter: (title, settings) for letter, title, settings in listed}
        swept = {
            f"{letter} at {setting} {value}": (letter, setting, value)
            for setting, values in plan.sweeps.items()
            for letter in SWEEPS[setting][0]
            for value in values
        }

        def trial(letter: str, ranks: int = 1, **changes: Any) -> Trial:
            name, settings = entries[letter]
            images = asked[: plan.slow_images] if letter == "A" else asked
            if letter == "O":
                images = [(file, questions[:1]) for file, questions in asked]
            return Trial(
                name=name,
                model=settings.model if settings.endpoint else path,
                settings=settings.model_copy(update={"check": False, **changes}),
                images=images,
                reply_tokens=min(typical, captioner.max_new_tokens),
                layout=_layout(workspace, ranks),
            )

        def run(*letters: str) -> dict[str, Measurement]:
            """These contenders, and their points of the sweep."""
            trials = {letter: trial(letter) for letter in letters}
            for label, (letter, setting, value) in swept.items():
                if letter in letters:
                    trials[label] = trial(letter, **{SWEEPS[setting][1]: value})
            return run_trials(trials, progress)

        measured = run(*entries)
        if plan.random_weights:
            _note_early_ends(measured.get("C") or measured["D"], asked, progress)
        pipeline = None
        if plan.pipeline:
            [(letter, (_, settings))] = entries.items()
            settings = settings.model_copy(update={"model": path})
            engine, random = measured[letter], plan.random_weights
            pipeline = time_pipeline(workspace, settings, asked, engine, random, progress)
        elif differ_in_attention(measured["B"], measured["C"]):
            with_sdpa = entries["C"][1].model_copy(update={"attention": "sdpa"})
            entries["S"] = ("native engine, SDPA", with_sdpa)
            measured |= run("S")
    results = {letter: measured[letter] for letter in entries}
    sweep = [_point(*point, measured[label]) for label, point in swept.items() if label in measured]
    return _compare(captioner.model, plan, results, sweep, pipeline)


def _note_early_ends(engine: Measurement, asked: Asked, progress: Progress) -> None:
    wanted = statistics.mean(sum(each.tokens for each in questions) for _, questions in asked)
    if engine.output_tokens < 0.98 * wanted:
        progress.note(
            f"The random weights wrote only {engine.output_tokens:.1f} of {wanted:.1f} tokens for "
            "each image, as they chose their end token. The rates are for those shorter replies."
        )


def differ_in_attention(stock: Measurement, ours: Measurement) -> bool:
    """transformers has no use for torch's variable-length kernel, so then S is its equal, not C."""
    flash = "flash" in stock.provenance["attention"]
    return ours.provenance["packed_attention"] != "sdpa" and not flash


def _entries(
    captioner: CaptionerSettings, path: str, plan: Plan, layout: Layout
) -> Iterator[tuple[str, str, CaptionerSettings]]:
    """Each contender's letter, name and settings."""
    kind = model_type(Path(path))
    ours = captioner.model_copy(update={"engine": "native", "tiling": False, "quantize": "none"})
    quantized = ours.model_copy(update={"quantize": captioner.quantize})
    engines = [("C", "native engine", ours)]
    if captioner.quantize != "none":
        engines.append(("D", f"native engine, {captioner.quantize}", quantized))
    if plan.pipeline:
        yield engines[-1]
        return
    script = {"engine": "transformers", "batch_size": BASELINE_BATCH, "loader_workers": None}
    stock = ours.model_copy(update=script)
    tiled = stock.model_copy(update={"tiling": True})
    if plan.slow_images and kind == MOONDREAM:
        yield "A", "generate, one at a time", stock.model_copy(update={"batch_size": 1})
    elif plan.slow_images and effective(tiled, kind).tiling:
        yield "A", "generate, processor defaults", tiled
    # As many processes as the native engine has threads for that.
    loaders = captioner.loader_workers or (min(8, layout.threads) if layout.gpus else 1)
    yield "B", "batched generate, same input", stock.model_copy(update={"loader_workers": loaders})
    yield from engines
    if plan.workload and plan.workload.more_prompts:
        yield "O", "native engine, one prompt", ours
    if plan.served:
        keys = plan.served.model_dump(include={"endpoint", "api_key_env", "concurrency", "timeout"})
        model = plan.served.model
        if model == UNNAMED:
            listed = ChatClient(plan.served).models()
            preset = PRESETS.get(ours.model.lower())
            model = listed[0] if len(listed) == 1 else preset.hub_id if preset else ours.model
        yield "E", "endpoint", ours.model_copy(update={**keys, "model": model})


def _layout(workspace: Workspace, ranks: int) -> Layout:
    layout = lay_out(workspace.config.compute.model_copy(update={"workers": ranks}), ranks)
    if 0 < len(layout.gpus) < ranks:
        raise UsageError(f"The sweep asks for {ranks} GPUs, and {len(layout.gpus)} are visible.")
    return layout


def _preset_name(hub_id: str) -> str:
    preset = next((key for key, each in PRESETS.items() if each is preset_of(hub_id)), None)
    if preset is None:
        raise UsageError(f"--random-weights needs a preset: {', '.join(PRESETS)}.")
    return preset


def _random_model(preset: str, folder: Path, texts: list[str]) -> str:
    """In a process of its own, as it needs torch."""
    try:
        module = "caption_assets.bench.random_model"
        run_module(module, preset, str(folder / "model"), input=json.dumps(texts).encode())
    except ChildProcessError as error:
        raise ChildProcessError(
            f"Cannot write random weights in {folder}: {error}. "
            "They need up to 8 GB; TMPDIR moves them."
        ) from None
    return str(folder / "model")


def _point(letter: str, setting: str, value: int, result: Measurement) -> Point:
    phases = result.phase_seconds
    assert phases is not None  # only local contenders are swept
    return Point(
        contender=letter,
        setting=setting,
        value=value,
        images_per_second=result.images_per_second,
        data_share=phases["data"] / sum(phases.values()),
    )


def _compare(
    model: str,
    plan: Plan,
    results: dict[str, Measurement],
    sweep: list[Point],
    pipeline: PipelineTiming | None,
) -> Race:
    rates = {letter: result.images_per_second for letter, result in results.items()}
    pairs = [pair for pair in ("CA", "CB", "CE", "DB", "DC", "SB") if set(pair) <= rates.keys()]
    ratios = {f"{over}/{under}": rates[over] / rates[under] for over, under in map(tuple, pairs)}
    if batches := [point for point in sweep if SWEEPS[point.setting][1] == "batch_size"]:
        best = {
            letter: max(
                [rates[letter], *(p.images_per_second for p in batches if p.contender == letter)]
            )
            for letter in rates.keys() & set("BCS")
        }
        ratios |= {f"best {c}/best B": best[c] / best["B"] for c in "CS" if c in best}
    limit = max(result.matmul_flops or 0.0 for result in results.values())
    # B does the same useful arithmetic as C. A's input and D's number format are others.
    flops = (results["C"].flops_per_image or 0.0) if "C" in results else 0.0
    return Race(
        model=model,
        random_weights=plan.random_weights,
        workload=plan.workload.name if plan.workload else None,
        contenders=results,
        sweep=sweep,
        ratios=ratios,
        matmul_flops=limit,
        matmul_share={letter: flops * rates[letter] / limit for letter in "BC" if letter in rates},
        recipe_cost=rates["O"] / rates["C"] if "O" in rates else None,
        pipeline=pipeline,
    )
