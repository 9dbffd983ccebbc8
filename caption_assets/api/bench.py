"""Sets up a benchmark from a project and flags. Only `pipeline` needs Dagster and DuckDB."""

import dataclasses
import numbers
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from caption_assets.api.configure import unsaved_project
from caption_assets.bench.race import SWEEPS, UNNAMED, Plan, Race, race
from caption_assets.bench.sample import write_noise
from caption_assets.bench.workloads import TYPICAL_TOKENS, WORKLOADS, Workload
from caption_assets.config.overrides import Overrides, Values
from caption_assets.config.parse import lone_captioner
from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.project import read_config_text
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace

_NOISE_SIDE = 256  # where no workload has a size


def benchmark(folder: Path, flags: Overrides, plan: Plan, progress: Progress) -> list[Race]:
    """The flags win over the plan's workload, and that over the project."""
    if plan.pipeline and (plan.served or plan.sweeps):
        raise UsageError(
            "--pipeline compares one run with the engine, so it takes no --endpoint or --sweep. "
            "Time those without it."
        )
    if plan.pipeline and plan.images == 1:
        raise UsageError("--pipeline compares a run with one of a single image. Raise --images.")
    defaults = _defaults(plan)
    sections = {name: {**defaults.get(name, {}), **flags.section(name)} for name in defaults}
    flags = dataclasses.replace(flags, sections={**flags.sections, **sections})
    has_source = flags.source is not None or flags.named_sources
    with tempfile.TemporaryDirectory() as noise:
        if makes_noise := plan.random_weights and not has_source and not read_config_text(folder):
            flags = dataclasses.replace(flags, source=noise)
        project = unsaved_project(folder, flags, to_all=True)
        if makes_noise:
            write_noise(Path(noise), project.config.resize.size if plan.workload else _NOISE_SIDE)
        return race(Workspace(project), plan, progress)


def _defaults(plan: Plan) -> dict[str, Values]:
    """By section. Random weights never stop by themselves, and write no sentences."""
    if (workload := plan.workload) is None:
        return {"captioners": {"max_new_tokens": TYPICAL_TOKENS}} if plan.random_weights else {}
    return {
        "resize": {"size": workload.size},
        "captioners": {
            "prompt": workload.prompt,
            "max_new_tokens": workload.max_new_tokens,
            "first_sentence": workload.first_sentence and not plan.random_weights,
            "mode": "auto",
            "fallback_prompt": DEFAULT_PROMPT,
        },
    }


def named_workload(name: object) -> Workload | None:
    if name is not None and not (isinstance(name, str) and name in WORKLOADS):
        raise UsageError(f"There is no workload {name!r}. They are {', '.join(WORKLOADS)}.")
    return WORKLOADS[name] if name else None


def served(endpoint: str | None, model: str | None, keys: Values) -> CaptionerSettings | None:
    return lone_captioner(model or UNNAMED, {"endpoint": endpoint, **keys}) if endpoint else None


def checked_sweeps(given: object) -> dict[str, list[int]]:
    """By the names in `SWEEPS`, in which `_` may stand for `-`."""
    if not isinstance(given, Mapping):
        raise UsageError(f'sweep takes a dict, such as {{"batch_size": [16, 64]}}, not {given!r}.')
    sweeps = {}
    for key, each in given.items():
        name, values = str(key).replace("_", "-"), list(each) if isinstance(each, Iterable) else []
        counts = [int(n) for n in values if isinstance(n, numbers.Integral) and int(n) > 0]
        if name not in SWEEPS or not counts or counts != values:
            raise UsageError(
                f"Cannot sweep {key!r}. Name one of {', '.join(SWEEPS)} and its values, from 1 "
                "up, as in --sweep batch-size=16,64."
            )
        sweeps[name] = counts
    return sweeps
