"""Runs the contenders one after another on one sample, and compares them."""

import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from caption_assets import prompts
from caption_assets.bench.trial import Measurement, Trial
from caption_assets.config.schema import Captioner
from caption_assets.errors import UsageError
from caption_assets.launch.devices import lay_out, reserve
from caption_assets.sources.detect import open_source
from caption_assets.stages.progress import Progress
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.resize import resize_member

CONTENDERS = {
    "A": ("generate, processor defaults", {"engine": "transformers", "tiling": True}),
    "B": ("generate, tiling off", {"engine": "transformers", "tiling": False}),
    "C": ("native engine", {"engine": "native", "tiling": False}),
}
BASELINE_BATCH = 16


class Race(BaseModel):
    model: str
    contenders: dict[str, Measurement]
    ratios: dict[str, float]  # such as "C/B"
    matmul_flops: float
    matmul_share: dict[str, float]


def race(recipe: Recipe, images: int, slow_images: int, progress: Progress) -> list[Race]:
    """One race for each captioner. A gets only `slow_images` of the sample. Stores nothing."""
    with tempfile.TemporaryDirectory(prefix="caption-assets-bench-") as name:
        progress.begin("Preparing the sample")
        sample = _sample(recipe, images, Path(name))
        return [
            _race(recipe, captioner, sample, slow_images, Path(name), progress)
            for captioner in recipe.config.captioners
        ]


def _race(
    recipe: Recipe,
    captioner: Captioner,
    sample: list[tuple[str, dict[str, str | None]]],
    slow_images: int,
    folder: Path,
    progress: Progress,
) -> Race:
    model = recipe.model(captioner)
    if model.kind == "plugin":
        raise UsageError(f"bench compares engines, and {captioner.model} has its own.")
    progress.begin(f"Fetching {captioner.model}")
    path = model.fetch(recipe.store.pinned(model.pin_key()) or model.version(), progress.detail)
    layout = lay_out(recipe.config.compute.model_copy(update={"workers": 1}), 1)
    images = [
        (file, prompts.render(captioner.prompt, captioner.fallback_prompt, values))
        for file, values in sample
    ]
    results = {}
    with reserve(layout, progress.note):
        for letter, (name, settings) in CONTENDERS.items():
            batch = captioner.batch_size if letter == "C" else BASELINE_BATCH
            trial = Trial(
                name=name,
                model=path,
                settings=captioner.model_copy(update={**settings, "batch_size": batch}),
                images=images[:slow_images] if letter == "A" else images,
                device=layout.device,
                threads=layout.threads,
            )
            if trial.images:
                progress.begin(f"{captioner.name} {letter}: {name}, {len(trial.images)} images")
                results[letter] = _run(trial, folder, layout.environment())

    ours = results["C"]
    limit = max(result.matmul_flops for result in results.values())
    # B does the same useful arithmetic as C. A's is not counted: its input is another.
    flops = ours.flops_per_image or 0.0
    return Race(
        model=captioner.model,
        contenders=results,
        ratios={
            f"C/{letter}": ours.images_per_second / results[letter].images_per_second
            for letter in results
            if letter != "C"
        },
        matmul_flops=limit,
        matmul_share={letter: flops * results[letter].images_per_second / limit for letter in "BC"},
    )


def _sample(recipe: Recipe, count: int, folder: Path) -> list[tuple[str, dict[str, str | None]]]:
    """A seeded sample across the sources, resized as a run would."""
    members = [
        (source, recipe.labels[name], member)
        for name, settings in recipe.sources.items()
        for source in [open_source(recipe.project, settings)]
        for member in source.scan(Counter())
    ]
    random.Random(0).shuffle(members)
    sample: list[tuple[str, dict[str, str | None]]] = []
    for source, names, member in members:
        row = resize_member(source, recipe.config.resize, member.locator)
        if row["status"] == "ok":
            file = folder / f"{len(sample)}.jpg"
            file.write_bytes(row["image"]["bytes"])
            label = member.label and names.get(member.label, member.label)
            values = {"source_text": member.source_text, "metadata": member.metadata}
            sample.append((str(file), {"label": label, **values}))
        if len(sample) == count:
            break
    if not sample:
        raise UsageError("There is no readable image to time. Give a folder of photos.")
    return sample


def _run(trial: Trial, folder: Path, environment: dict[str, str]) -> Measurement:
    trial_file, result_file = folder / "trial.json", folder / "result.json"
    trial_file.write_text(trial.model_dump_json(), encoding="utf-8")
    result_file.unlink(missing_ok=True)
    process = subprocess.run(
        [sys.executable, "-P", "-m", "caption_assets.bench.contender", trial_file, result_file],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode == 2 and result_file.exists():
        raise UsageError(result_file.read_text(encoding="utf-8"))
    if process.returncode:
        last = process.stderr.strip().rpartition("\n")[2]
        raise ChildProcessError(
            f"'{trial.name}' ended with code {process.returncode}: {last}. "
            "If memory ran out, lower --slow-images or --images."
        )
    return Measurement.model_validate_json(result_file.read_bytes())
