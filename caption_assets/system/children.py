"""Runs one of our modules in a process of its own, which keeps torch out of this one."""

import os
import subprocess
import sys
from collections.abc import Mapping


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
