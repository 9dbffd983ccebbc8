"""Hashes of the settings that change a result. Everything else is provenance."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from caption_assets import claims
from caption_assets.config.schema import CaptionerSettings, Resize
from caption_assets.prompts import placeholders

Spec = dict[str, Any]
_PIXELS = {"size", "crop", "quality"}
_INPUTS = ("resize", "prompt", "fallback_prompt", "labels", "only", "where", "quoted", "of")
_OPTIONS = (
    *("first_sentence", "repetition_penalty", "dtype", "quantize"),
    *("tiling", "pixel_budget", "mode", "max_crops", "only", "system_prompt", "extra_body"),
    *("image", "stop_loops", "start_with", "where"),
)


def fingerprint(value: Any) -> str:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def image_id(source: str, key: str) -> str:
    """Of the source's name and the key, so that moving the source changes no id."""
    return hashlib.sha256(f"{source}\0{key}".encode(errors="surrogatepass")).hexdigest()[:32]


def resize_spec(resize: Resize) -> Spec:
    """What changes pixels, and the filters and limits that are not at their defaults."""
    return resize.model_dump(include=_PIXELS) | resize.model_dump(exclude_defaults=True)


def score_spec(model_version: str, resize: Resize) -> Spec:
    return {"scorer": model_version, "pixels": resize.model_dump(include=_PIXELS)}


def claims_spec(verifier: CaptionerSettings, model_version: str, resize: Resize, of: str) -> Spec:
    """`of` is the fingerprint of the captions that are verified, or "source_text"."""
    spec = caption_spec(verifier, model_version, resize, {})
    del spec["prompt"]
    return spec | {"claims": claims.VERSION, "of": of}


def model_work(spec: Spec) -> Spec:
    """The part of a caption's spec that matters once the picture and the prompt are given."""
    return {key: value for key, value in spec.items() if key not in _INPUTS}


def caption_spec(
    captioner: CaptionerSettings,
    model_version: str,
    resize: Resize,
    labels: Mapping[str, str],
    quoted: Sequence[str] = (),
) -> Spec:
    """An option that is off is left out, so adding one never changes an old fingerprint.

    `quoted` has the fingerprints of the captioners whose answers the prompts hold.
    """
    spec: Spec = {
        "resize": fingerprint(resize_spec(resize)),
        "pixels": resize.model_dump(include=_PIXELS),
        "model": model_version,
        "prompt": captioner.prompt,
        "max_new_tokens": captioner.max_new_tokens,
    }
    needs = placeholders(captioner.prompt)
    if needs:
        spec["fallback_prompt"] = captioner.fallback_prompt
    if quoted:
        spec["quoted"] = list(quoted)
    if "label" in needs and labels:
        spec["labels"] = fingerprint(labels)
    if captioner.temperature > 0:
        spec["sampling"] = captioner.model_dump(include={"temperature", "top_p", "seed"})
    if captioner.schema is not None:  # as text, since its properties are written in their order
        spec["schema"] = json.dumps(captioner.schema)
    if captioner.banned_words:
        spec["banned_words"] = sorted(set(captioner.banned_words))
    for key in _OPTIONS:
        if (value := getattr(captioner, key)) != CaptionerSettings.model_fields[key].default:
            spec[key] = value
    return spec
