"""Sets up a benchmark from a project and flags. It needs neither Dagster nor DuckDB."""

import tempfile
from pathlib import Path

from caption_assets.api.configure import unsaved_project
from caption_assets.bench.race import UNNAMED, Plan, Race, race, write_noise
from caption_assets.config.edit import Overrides, Values
from caption_assets.config.parse import lone_captioner
from caption_assets.project import read_config_text
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace

_RANDOM_TOKENS = 25  # random weights never stop by themselves, and this is a typical caption


def benchmark(
    folder: Path, arguments: Values, sweeps: dict[str, list[int]], progress: Progress
) -> list[Race]:
    """Times the native engine against transformers. `arguments` are those of `bench`, by name."""
    given = dict(arguments)
    # These describe a further contender, and not the project's captioners.
    server = {key: given.pop(key) for key in ("endpoint", "api_key_env", "concurrency")}
    name = given["endpoint_model"] or UNNAMED
    served = lone_captioner(name, server) if server["endpoint"] else None
    plan = Plan(given["images"], given["slow_images"], given["random_weights"], served, sweeps)
    with tempfile.TemporaryDirectory() as noise:
        if plan.random_weights:
            given["max_new_tokens"] = given["max_new_tokens"] or _RANDOM_TOKENS
            if given["source"] is None and read_config_text(folder) is None:
                write_noise(Path(noise))
                given["source"] = noise
        return race(Workspace(unsaved_project(folder, Overrides.pick(given))), plan, progress)
