"""Counts the cores, and runs one of our modules in a process of its own to keep torch out."""

import os
import subprocess
import sys
from collections.abc import Mapping

import loky


def usable_cores() -> int:
    return loky.cpu_count()


def compute_cores() -> int:
    """Physical cores only: a second thread on a core slows matrix products down."""
    return loky.cpu_count(only_physical_cores=True)


def run_module(
    module: str, *arguments: str, input: bytes = b"", environment: Mapping[str, str] | None = None
) -> bytes:
    """Its output. Raises `ChildProcessError` with the last line of its errors."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    variables = {**os.environ, **(environment or {})}
    process = subprocess.run(command, input=input, capture_output=True, env=variables)
    if process.returncode:
        last = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(last or f"it ended with code {process.returncode}")
    return process.stdout
