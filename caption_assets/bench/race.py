"""Chooses the contenders, has them timed on one sample, and compares them."""

import json
import random
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel

from caption_assets import images, prompts
from caption_assets.backends.chat_client import ChatClient
from caption_assets.bench.heat import Measurement, Trial, run_trials
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.execution.devices import Layout, lay_out
from caption_assets.execution.preflight import require_runnable
from caption_assets.models.catalog import MOONDREAM, PRESETS, model_type, preset_of
from caption_assets.models.options import effective
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.sample import draw, prompt_values
from caption_assets.steps.workspace import Workspace
from caption_assets.system.processes import run_module

Sample = list[tuple[str, dict[str, str | None]]]  # a resized file, and the values for its prompt


def draw_sample(workspace: Workspace, count: int, folder: Path) -> Sample:
    """Seeded, across the sources, and resized as a run would. Fewer images are repeated."""
    sample: Sample = []
    for index, (_, member, row) in enumerate(draw(workspace, count)):
        (file := folder / f"{index}.jpg").write_bytes(row["image"]["bytes"])
        sample.append((str(file), prompt_values(member)))
    random.Random(0).shuffle(sample)
    distinct = len(sample)
    for index in range(len(sample), count):
        # Each repeat gets a mark of its own, or a server would answer it from its caches.
        original, values = sample[index % distinct]
        picture = images.decode(Path(original).read_bytes())
        picture.paste(Image.frombytes("L", (8, 8), random.Random(index).randbytes(64)))
        picture.save(folder / f"{index}.jpg", quality=workspace.config.resize.quality)
        sample.append((str(folder / f"{index}.jpg"), values))
    return sample


def write_noise(folder: Path, count: int = 32, side: int = 256) -> None:
    """Blurred noise, which costs about as much to decode as a photo."""
    for seed in range(count):
        blocks = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((side, side)).save(folder / f"{seed}.jpg")


BASELINE_BATCH = 16
UNNAMED = "?"  # a served model whose name is to be asked of the server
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


class Point(BaseModel):
    contender: str
    setting: str
    value: int
    images_per_second: float
    data_share: float  # of the time, spent waiting for images


class Race(BaseModel):
    model: str
    random_weights: bool
    contenders: dict[str, Measurement]
    sweep: list[Point]
    ratios: dict[str, float]  # such as "C/B"
    matmul_flops: float
    matmul_share: dict[str, float]


def race(workspace: Workspace, plan: Plan, progress: Progress) -> list[Race]:
    """One race for each local captioner. Stores nothing."""
    local = [c for c in workspace.config.captioners if workspace.model(c).kind in ("hub", "folder")]
    if not local:
        raise UsageError("bench compares engines on a local model. Name one with --model.")
    here = workspace.config.compute.model_copy(update={"launcher": "local"})
    for captioner in local:  # or D would be refused only after the others had run
        native = captioner.model_copy(update={"engine": "native"})
        require_runnable(native, workspace.model(captioner), here)
    on_gpu = bool(_layout(workspace, 1).gpus)
    with tempfile.TemporaryDirectory(prefix="caption-assets-bench-") as name:
        progress.begin("Preparing the sample")
        sample = draw_sample(workspace, plan.images or (4096 if on_gpu else 64), Path(name))
        return [_race(workspace, captioner, plan, sample, progress) for captioner in local]


def _race(
    workspace: Workspace,
    captioner: CaptionerSettings,
    plan: Plan,
    sample: Sample,
    progress: Progress,
) -> Race:
    images = [
        (file, prompts.render(captioner.prompt, captioner.fallback_prompt, values))
        for file, values in sample
    ]
    with tempfile.TemporaryDirectory(prefix="caption-assets-bench-") as name:
        folder = Path(name)
        if plan.random_weights:
            progress.begin(f"Writing random weights for {captioner.model}")
            path = _random_model(workspace.model(captioner).name, folder, [p for _, p in images])
            if captioner.system_prompt:
                progress.note("Random weights have no system turn, so system_prompt is left out.")
                captioner = captioner.model_copy(update={"system_prompt": None})
        else:
            progress.begin(f"Fetching {captioner.model}")
            model = workspace.model(captioner)
            pin = workspace.store.pinned(model.pin_key()) or model.resolve(progress.note)
            path = model.fetch(pin.version, progress.detail)
        entries = {letter: (title, s) for letter, title, s in _entries(captioner, path, plan)}
        swept = {
            f"{letter} at {setting} {value}": (letter, setting, value)
            for setting, values in plan.sweeps.items()
            for letter in SWEEPS[setting][0]
            for value in values
        }

        def trial(letter: str, ranks: int = 1, **changes: Any) -> Trial:
            name, settings = entries[letter]
            return Trial(
                name=name,
                model=settings.model if settings.endpoint else path,
                settings=settings.model_copy(update={"check": False, **changes}),
                images=images[: plan.slow_images] if letter == "A" else images,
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
        if differ_in_attention(measured["B"], measured["C"]):
            with_sdpa = entries["C"][1].model_copy(update={"attention": "sdpa"})
            entries["S"] = ("native engine, SDPA", with_sdpa)
            measured |= run("S")
    results = {letter: measured[letter] for letter in entries}
    sweep = [_point(*point, measured[label]) for label, point in swept.items() if label in measured]
    return _compare(captioner.model, plan, results, sweep)


def differ_in_attention(stock: Measurement, ours: Measurement) -> bool:
    """transformers has no use for torch's variable-length kernel, so then S is its equal, not C."""
    flash = "flash" in stock.provenance["attention"]
    return ours.provenance["packed_attention"] != "sdpa" and not flash


def _entries(
    captioner: CaptionerSettings, path: str, plan: Plan
) -> Iterator[tuple[str, str, CaptionerSettings]]:
    """Each contender's letter, name and settings."""
    kind = model_type(Path(path))
    ours = captioner.model_copy(update={"engine": "native", "tiling": False, "quantize": "none"})
    stock = ours.model_copy(update={"engine": "transformers", "batch_size": BASELINE_BATCH})
    tiled = stock.model_copy(update={"tiling": True})
    if plan.slow_images and kind == MOONDREAM:
        yield "A", "generate, one at a time", stock.model_copy(update={"batch_size": 1})
    elif plan.slow_images and effective(tiled, kind).tiling:
        yield "A", "generate, processor defaults", tiled
    yield "B", "batched generate, same input", stock
    yield "C", "native engine", ours
    if captioner.quantize != "none":
        yield "D", "native engine, int8", ours.model_copy(update={"quantize": captioner.quantize})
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


def _random_model(name: str, folder: Path, texts: list[str]) -> str:
    """In a process of its own, as it needs torch."""
    preset = next((key for key, each in PRESETS.items() if each is preset_of(name)), None)
    if preset is None:
        raise UsageError(f"--random-weights needs a preset: {', '.join(PRESETS)}.")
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


def _compare(model: str, plan: Plan, results: dict[str, Measurement], sweep: list[Point]) -> Race:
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
    flops = results["C"].flops_per_image or 0.0
    return Race(
        model=model,
        random_weights=plan.random_weights,
        contenders=results,
        sweep=sweep,
        ratios=ratios,
        matmul_flops=limit,
        matmul_share={letter: flops * rates[letter] / limit for letter in "BC"},
    )
