"""`doctor`."""

import json

import typer

from caption_assets.cli import options
from caption_assets.cli.output import out, table

_ON_REQUEST = {"quantize": "with --quantize int8", "images": "with --decode-on-device"}


def doctor(project: options.ProjectFolder = None, as_json: options.Json = False) -> None:
    """Show the devices, the kernels that pass their checks on each, and what is missing."""
    from caption_assets.execution.doctor import examine

    found = examine()
    if as_json:
        print(json.dumps(found, indent=2))
        raise typer.Exit(1 if found["problems"] else 0)
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    out(f"Python {found['python']}, {versions}; {found['cores']} cores")
    for device in found["devices"]:
        why = "" if device["dtype"] == "bfloat16" else ", as it has no fast bfloat16"
        out(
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
        out("\nNo GPU is usable, so models run on the CPU.")
    out()
    for name, use in found["missing"].items():
        out(f"Missing, and optional: {name}, for {use}")
    for problem in found["problems"]:
        out(f"Problem: {problem.removesuffix('.')}.", style="red")
    raise typer.Exit(1 if found["problems"] else 0)
