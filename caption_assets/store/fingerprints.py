"""Hashes of the settings that change a result. Everything else is provenance."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from caption_assets.config.schema import Captioner, Resize
from caption_assets.prompts import placeholders

Spec = dict[str, Any]
_OPTIONS = (
    *("first_sentence", "repetition_penalty", "dtype", "quantize"),
    *("tiling", "pixel_budget", "mode", "max_crops"),
)


def fingerprint(value: Any) -> str:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def image_id(source: str, locator_key: bytes) -> str:
    """Of the source's name and the key, so that moving the source changes no id."""
    return hashlib.sha256(source.encode() + b"\0" + locator_key).hexdigest()[:32]


def content_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def resize_spec(resize: Resize) -> Spec:
    return {
        "size": resize.size,
        "crop": resize.crop,
        "quality": resize.quality,
        "max_pixels": resize.max_pixels,
    }


def caption_spec(
    captioner: Captioner, model_version: str, resize: Resize, labels: Mapping[str, str]
) -> Spec:
    """An option that is off is left out, so adding one never changes an old fingerprint."""
    spec: Spec = {
        "resize": fingerprint(resize_spec(resize)),
        "model": model_version,
        "prompt": captioner.prompt,
        "max_new_tokens": captioner.max_new_tokens,
    }
    needs = placeholders(captioner.prompt)
    if needs:
        spec["fallback_prompt"] = captioner.fallback_prompt
    if "label" in needs and labels:
        spec["labels"] = fingerprint(labels)
    if captioner.temperature > 0:
        spec["sampling"] = captioner.model_dump(include={"temperature", "top_p", "seed"})
    for key in _OPTIONS:
        if (value := getattr(captioner, key)) != Captioner.model_fields[key].default:
            spec[key] = value
    return spec
