"""The dataset card: what made the captions, how they are laid out, and what was left out."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from caption_assets.config.schema import MAIN, CaptionerSettings, Config
from caption_assets.export.base import Options
from caption_assets.export.choice import Choice
from caption_assets.export.extras import Extras
from caption_assets.export.formats import FORMATS, Format
from caption_assets.export.left_out import Counts
from caption_assets.models.catalog import preset_of
from caption_assets.steps.workspace import Workspace

_ORIGINS = {"edit": "corrections", "source_text": "the sources' own text"}
_IF_SET = {"image", "where", "start_with", "banned_words", "verify"}  # of a captioner's keys


def dataset_card(
    workspace: Workspace,
    format: str,
    choice: Choice,
    options: Options,
    counts: Counts,
    notes: list[str],
) -> str:
    config, extras = workspace.config, options.extras
    pixels = (
        "resized as the captioners saw them" if choice.resized else "at their original resolution"
    )
    captions = sum(counts.others.values(), counts.exported)  # by `chosen_from`
    lines = [
        *_front_matter(FORMATS[format], choice.images, options, list(counts.splits)),
        f"# Captions of {', '.join(workspace.sources)}",
        "",
        f"{captions.total():,} captions in the `{format}` format, made with caption-assets. "
        + (
            f"The images are {pixels}, and keep their owners' rights."
            if choice.images
            else "The images are not included."
        ),
        *notes,
        *_splits(options, counts.splits),
        *_variants(config, format, choice, extras, counts),
        "",
        "## Captions",
        "",
        "Models wrote these, and can be wrong.",
        *(f"{captions[k]:,} are {what}." for k, what in _ORIGINS.items() if captions[k]),
    ]
    for captioner in config.captioners:
        if count := captions[captioner.name]:
            lines += _captioner(workspace, captioner, f"{count:,} of them")
        elif not captioner.output and captioner.schema is None:
            lines += _captioner(workspace, captioner, "only read by other captioners")
    lines += _answers(workspace, format, extras, counts.answers)
    reasons = [f"- {count:,} {reason}" for reason, count in counts.left_out.most_common() if count]
    lines += ["", "## Images left out", "", *(reasons or ["None."])]
    if choice.keep_flagged:
        lines += ["", "Flagged captions are kept where an image has no other."]
    if config.filter.where:
        phrases = (f"-- similarity_{k}: {json.dumps(v)}" for k, v in config.similarity.items())
        text = "\n".join([config.filter.where, *phrases])
        lines += [
            "",
            "The filter, which an image passed before it was captioned:",
            "",
            _block(text),
        ]
    if choice.where:
        lines += ["", "The condition:", "", _block(choice.where)]
    return "\n".join(lines) + "\n"


def _captioner(workspace: Workspace, captioner: CaptionerSettings, share: str) -> list[str]:
    model = workspace.model(captioner)
    preset = preset_of(model.name)
    licence = preset.licence if preset else "unknown; see its own card"
    name = model.name.rpartition("/")[2] if model.kind == "folder" else model.name
    system = f"system_prompt: {captioner.system_prompt}\n" if captioner.system_prompt else ""
    more = _keys(captioner.model_dump(include=_IF_SET, exclude_defaults=True))
    return [
        "",
        f"### {captioner.name}: {share}",
        "",
        f"Licence of the model: {licence}.",
        "",
        _block(
            f"model: {name}\nversion: {workspace.version(captioner)}\n"
            f"max_new_tokens: {captioner.max_new_tokens}\n"
            f"temperature: {captioner.temperature}\n{more}{system}prompt: {captioner.prompt}"
        ),
    ]


def _splits(options: Options, sizes: Counter[str]) -> Iterator[str]:
    if not sizes:
        return
    yield from ["", "## Splits", "", *(f"- `{k}/`: {n:,} images" for k, n in sizes.items()), ""]
    if options.splits.from_sources:
        yield "An image is in the split that its source has it in."
    if shares := ", ".join(f"{k}={share:g}" for k, share in options.splits.shares.items()):
        yield f"The shares {shares} were drawn with the seed {options.seed}."
    yield "An image's exact and near duplicates are in its own split."


def _variants(
    config: Config, format: str, choice: Choice, extras: Extras, counts: Counts
) -> Iterator[str]:
    leading, *others = extras.variants
    if extras.variants == (MAIN,) and MAIN not in config.variants:
        return
    yield from ["", "## Variants", "", f"Each image's caption is of the variant `{leading}`."]
    if others and format == "sidecar":
        yield "That of another variant is in the `.NAME.txt` beside it, if the image has one."
    elif others:
        yield (
            "Each variant is also in `caption_NAME`, with `chosen_from_NAME`, `score_NAME` and "
            "`flags_NAME`. They are null where an image lacks it."
        )
    as_they_are = any(c.name == choice.captioner and not c.competes_in for c in config.captioners)
    for name, origins in {
        leading: counts.exported,
        **{n: counts.others[n] for n in others},
    }.items():
        by = f", from {', '.join(sorted(origins))}" if origins else ""
        yield from ["", f"### {name}: {origins.total():,} captions{by}"]
        rules = None if name == MAIN and as_they_are else config.variants.get(name)
        if rules and (keys := rules.model_dump(exclude_defaults=True)):
            if rules.max_tokens:  # a local path says nothing to a reader
                keys["tokenizer"] = re.sub(r"^[/~.].*/", "", rules.tokenizer.rstrip("/"))
            yield from ["", _block(_keys(keys).rstrip())]


def _answers(
    workspace: Workspace, format: str, extras: Extras, sizes: Counter[str]
) -> Iterator[str]:
    if not extras.answers:
        return
    yield from ["", "## Answers", ""]
    if FORMATS[format].answers:
        yield "A model's replies under a JSON Schema, which can be wrong. Null where there is none."
    else:
        yield f"These models' replies are not included, as `{format}` has no place for them."
    for captioner in workspace.config.captioners:
        if captioner.name in extras.answers:
            yield from _captioner(workspace, captioner, f"{sizes[captioner.name]:,} images")
            if FORMATS[format].answers:
                kinds = extras.features[column := f"answers_{captioner.name}"]
                fields = _keys({f"{column}.{name}": kind for name, kind in kinds.items()})
                yield from ["", _block(fields.rstrip())]


def _keys(values: dict[str, Any]) -> str:
    return "".join(f"{k}: {json.dumps(value, ensure_ascii=False)}\n" for k, value in values.items())


def _front_matter(format: Format, images: bool, options: Options, splits: list[str]) -> list[str]:
    """What `datasets` reads of the card. It is YAML, in which any JSON value may stand."""
    if options.is_plain and not format.config:
        return []
    # Without patterns, it would take an original name such as test/1.jpg for a split.
    config = {"config_name": "default", "data_files": format.patterns, **(format.config or {})}
    if splits:
        patterns = format.patterns or [config["data_files"]]
        config["data_files"] = [
            {"split": s, "path": [f"{s}/{p}" for p in patterns]} for s in splits
        ]
    header: dict[str, Any] = {"configs": [config]}
    if format.features:
        columns = {k: kind for k, kind in format.features.items() if images or k != "file_name"}
        if "json" in columns:
            columns["json"] = columns["json"] | options.extras.features
        else:
            columns |= options.extras.cell_features if format.untyped else options.extras.features
        features = {"features": _feature(columns)["struct"]}
        header["dataset_info"] = features
        if format.untyped:
            config |= features
    return ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---", ""]


def _feature(kind: str | list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(kind, dict):
        return {"struct": [{"name": name, **_feature(each)} for name, each in kind.items()]}
    if not isinstance(kind, list):
        return {"dtype": kind}
    item = _feature(kind[0])
    return {"list": item.get("dtype") or item.get("struct") or item}


def _block(text: str) -> str:
    """Fenced by more backticks than the text has in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
