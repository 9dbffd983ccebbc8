"""Reads a PEFT adapter's config, and joins its files with its base model's. Imports no torch."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from caption_assets.errors import UsageError
from caption_assets.store.fingerprints import fingerprint

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
TO_MERGE = ".lora"  # the adapter's place in a joined folder
_LEFT_OUT = ".adapter-left-out"  # marks a joined folder whose model had an adapter beside it
MERGE_IT = "Merge it with peft's merge_and_unload(), save the result, and give that folder."
# Other initialisations, such as PiSSA's, also change the base weights, which are not saved.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_MERGED = ("use_rslora", "use_dora", "eva_config", "runtime_config")
_UNMERGED = re.compile(
    "use_.*|.*_config|fan_in_fan_out|layer_replication|target_parameters|trainable_token_indices"
    "|alora_invocation_tokens"
)
_TUNED_WITH_IT = re.compile(
    r"(chat_template|tokenizer|(pre)?processor_config|special_tokens_map|added_tokens|vocab|merges"
    r"|generation_config).*"
)


def holds_unused_adapter(joined: Path) -> bool:
    """Whether this is a whole model, out of whose files `join` has left an adapter."""
    return (joined / _LEFT_OUT).exists()


def is_adapter(folder: Path) -> bool:
    """A folder that also has a whole model is that model, which may hold the adapter already."""
    return (folder / CONFIG).is_file() and not any((folder / n).exists() for n in MODEL_WEIGHTS)


def read_adapter(folder: Path, name: str) -> dict[str, Any]:
    """Its config. Refuses one whose effect is more than a change to the base's weights."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        kind, base = config["peft_type"], config.get("base_model_name_or_path")
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(f"{name} has a damaged {CONFIG}. Download or save it again.") from None
    features = [k for k, on in config.items() if on and _UNMERGED.fullmatch(k) and k not in _MERGED]
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        features.insert(0, f"init_lora_weights = {start}")
    if kind != "LORA":
        features.insert(0, f"peft_type = {kind}")
    if features:
        raise UsageError(
            f"The adapter {name} cannot be merged, as it has {features[0]}. {MERGE_IT}"
        )
    if not isinstance(base, str) or not base:
        raise UsageError(
            f"The adapter {name} names no model. Set base_model_name_or_path in {CONFIG}."
        )
    return config


def join(base: Path, adapter: Path | None) -> Path:
    """A folder of links that reads as the base model, with the adapter in `TO_MERGE`.

    A tokenizer, processor or template that was saved with the adapter replaces the base's. An
    adapter that lies among the base's own files is left out, or transformers might apply it.
    """
    files = {
        file.name: file
        for file in base.iterdir()
        if file.is_file() and file.name not in (CONFIG, *WEIGHTS)
    }
    if (base / CONFIG).is_file():
        files[_LEFT_OUT] = base / CONFIG
    if adapter:
        own = {f.name: f for f in adapter.iterdir() if _TUNED_WITH_IT.fullmatch(f.name)}
        tokenizer = own.get("tokenizer_config.json")
        # A processor's template is not the tokenizer's, which may know nothing of pictures.
        only_text = not any("processor_config" in name for name in files)
        inside = only_text and tokenizer and b'"chat_template"' in tokenizer.read_bytes()
        if inside or any(name.startswith("chat_template") for name in own):
            files = {name: f for name, f in files.items() if not name.startswith("chat_template")}
        saved = [adapter / name for name in (CONFIG, *WEIGHTS)]
        files |= own | {f"{TO_MERGE}/{file.name}": file for file in saved if file.is_file()}
    return _linked(files)


def _linked(files: Mapping[str, Path]) -> Path:
    from huggingface_hub import constants

    state = [(name, str(file), file.stat().st_mtime_ns) for name, file in sorted(files.items())]
    try:
        folder = Path(constants.HF_ASSETS_CACHE, "caption-assets", fingerprint(state))
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (draft := Path(scratch, "model", TO_MERGE)).mkdir(parents=True)
                for name, file in files.items():
                    _link(file, draft.parent / name)
                try:
                    draft.parent.rename(folder)
                except OSError:
                    if not folder.exists():  # else another process was first
                        raise
    except OSError as error:
        raise UsageError(
            f"Cannot link the adapter with its model: {error}. Set HF_HOME to a writable folder."
        ) from None
    return folder


def _link(file: Path, link: Path) -> None:
    try:
        os.symlink(file, link)
    except OSError:  # Windows allows them only in developer mode
        shutil.copyfile(file, link)
