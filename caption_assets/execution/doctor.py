"""What this machine can run, and what it lacks."""

import json
import platform
from importlib import metadata
from typing import Any

from caption_assets.config.schema import Compute
from caption_assets.execution.preflight import gpu_problem
from caption_assets.system.packages import OPTIONAL, install_command
from caption_assets.system.processes import compute_cores, run_module

_NEEDED = ("torch", "torchvision", "transformers", "dagster", "duckdb")


def examine() -> dict[str, Any]:
    """`problems` keep something that is here from being used; `missing` is only optional."""
    versions = {name: _version(name) for name in (*_NEEDED, *OPTIONAL)}
    found = _ask_torch()
    problems = found["problems"]
    problems += [
        f"{n} is not installed: reinstall caption-assets" for n in _NEEDED if not versions[n]
    ]
    on_cuda = any("cuda" in device["device"] for device in found["devices"])
    if not problems and not on_cuda and (problem := gpu_problem(Compute())):
        problems.append(problem)
    return {
        "python": platform.python_version(),
        "cores": compute_cores(),
        "versions": {name: version for name, version in versions.items() if version},
        "devices": found["devices"],
        "missing": {
            name: f"{use}: {install_command(name)}"
            for name, (use, _) in OPTIONAL.items()
            if not versions[name]
        },
        "problems": problems,
    }


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _ask_torch() -> dict[str, Any]:
    """In a process of its own, which a bad driver may crash."""
    try:
        return json.loads(run_module("caption_assets.execution.worker.diagnose").splitlines()[-1])
    except ChildProcessError as error:
        return {"devices": [], "problems": [f"torch does not start: {error}. Reinstall it"]}
