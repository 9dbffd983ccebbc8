"""The dataset card: what made the captions, and what was left out."""

import json
import re
from typing import Any

from caption_assets.export.formats import FORMATS, Format
from caption_assets.export.samples import Choice, Counts
from caption_assets.models.catalog import preset_of
from caption_assets.steps.workspace import Workspace

_ORIGINS = {"edit": "corrections", "source_text": "the sources' own text"}


def dataset_card(
    workspace: Workspace, format: str, choice: Choice, counts: Counts, notes: list[str]
) -> str:
    pixels = (
        "resized as the captioners saw them" if choice.resized else "at their original resolution"
    )
    lines = [
        *_front_matter(FORMATS[format], choice.images),
        f"# Captions of {', '.join(workspace.sources)}",
        "",
        f"{counts.exported.total():,} captions in the `{format}` format, made with caption-assets. "
        + (
            f"The images are {pixels}, and keep their owners' rights."
            if choice.images
            else "The images are not included."
        ),
        *notes,
        "",
        "## Captions",
        "",
        "Models wrote these, and can be wrong.",
        *(
            f"{counts.exported[k]:,} are {what}."
            for k, what in _ORIGINS.items()
            if counts.exported[k]
        ),
    ]
    for captioner in workspace.config.captioners:
        if count := counts.exported[captioner.name]:
            model = workspace.model(captioner)
            preset = preset_of(model.name)
            licence = preset.licence if preset else "unknown; see its own card"
            name = model.name.rpartition("/")[2] if model.kind == "folder" else model.name
            system = (
                f"system_prompt: {captioner.system_prompt}\n" if captioner.system_prompt else ""
            )
            lines += [
                "",
                f"### {captioner.name}: {count:,} of them",
                "",
                f"Licence of the model: {licence}.",
                "",
                _block(
                    f"model: {name}\nversion: {workspace.version(captioner)}\n"
                    f"max_new_tokens: {captioner.max_new_tokens}\n"
                    f"temperature: {captioner.temperature}\n{system}prompt: {captioner.prompt}"
                ),
            ]
    reasons = [f"- {count:,} {reason}" for reason, count in counts.left_out.most_common() if count]
    lines += ["", "## Images left out", "", *(reasons or ["None."])]
    if choice.keep_flagged:
        lines += ["", "Flagged captions are kept where an image has no other."]
    if choice.where:
        lines += ["", "The condition:", "", _block(choice.where)]
    return "\n".join(lines) + "\n"


def _front_matter(format: Format, images: bool) -> list[str]:
    """What `datasets` reads of the card. It is YAML, in which any JSON value may stand."""
    if not format.config:
        return []
    config = {"config_name": "default", **format.config}
    header: dict[str, Any] = {"configs": [config]}
    if format.features:
        columns = {k: kind for k, kind in format.features.items() if images or k != "file_name"}
        features = {"features": _feature(columns)["struct"]}
        header["dataset_info"] = features
        if format.untyped:
            config |= features
    return ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---", ""]


def _feature(kind: str | list[str] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(kind, dict):
        return {"struct": [{"name": name, **_feature(each)} for name, each in kind.items()]}
    return {"list": kind[0]} if isinstance(kind, list) else {"dtype": kind}


def _block(text: str) -> str:
    """Fenced by more backticks than the text has in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
