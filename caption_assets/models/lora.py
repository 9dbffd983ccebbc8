"""Merges a PEFT LoRA adapter into a model's tensors, for both engines."""

import math
import pickle
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from caption_assets.errors import UsageError
from caption_assets.models.adapters import MERGE_IT, TO_MERGE, WEIGHTS, read_adapter

# What follows a module's name in an adapter's tensor, and the module's tensor that it changes.
_PARTS = {
    **dict.fromkeys(("lora_A.weight", "lora_B.weight", "lora_magnitude_vector"), "weight"),
    **dict.fromkeys(("lora_embedding_A", "lora_embedding_B", "base_layer.weight"), "weight"),
    **dict.fromkeys(("lora_B.bias", "base_layer.bias"), "bias"),
}
_PART = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _PARTS))})")
_WHOLE = "whole"  # a tensor that was trained in full, and replaces the base's
_FACTORS = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))
# Checkpoints and releases of transformers differ in these levels of a tensor's name.
_WRAPPERS = frozenset({"model", "language_model", "vision_model"})


def open_lora(folder: Path, names: Collection[str], tied: Collection[str]) -> "Lora | None":
    """The adapter of a folder from `adapters.join`. `names` are the model's tensors."""
    return Lora(folder / TO_MERGE, names, tied) if any((folder / TO_MERGE).glob("*")) else None


class Lora:
    def __init__(self, folder: Path, names: Collection[str], tied: Collection[str]) -> None:
        """Refuses an adapter with any tensor that would not take effect."""
        self._config = read_adapter(folder, str(folder))
        by_core = defaultdict(list)
        for name in names:
            by_core[_core(name)].append(name)
        self.targets: dict[str, dict[str, Tensor]] = {}
        self._modules: dict[str, str] = {}  # as the adapter's config names them
        for key, tensor in _read_tensors(folder).items():
            name, part = key.removeprefix("base_model.model."), _WHOLE
            if match := _PART.fullmatch(name):
                name, part = f"{match[1]}.{_PARTS[match[2]]}", match[2]
            found = [name] if name in names else by_core[_core(name)]
            if any(_core(each) == _core(name) for each in tied):
                raise _refusal(f"it changes {name}, which the model ties to another tensor")
            if len(found) != 1:
                raise _refusal(f"its base model has no tensor for {key}")
            part = _WHOLE if part.startswith("base_layer") else part
            self.targets.setdefault(found[0], {})[part] = tensor
            self._modules[found[0]] = name.rpartition(".")[0]
        if not self.targets:
            raise _refusal("it has no tensors")

    def merge(self, name: str, stored: Tensor) -> Tensor:
        """A target's new value, in float32. For a weight that is W + scale * B @ A."""
        parts = {
            part: tensor.to(stored.device).float() for part, tensor in self.targets[name].items()
        }
        merged = parts.pop(_WHOLE, stored).float()
        self._require_shape(name, merged.shape, stored.shape)
        for down_name, up_name in _FACTORS:
            if {down_name, up_name} <= parts.keys():
                down, up = parts.pop(down_name), parts.pop(up_name)
                if len(down) != up.shape[1]:
                    raise _refusal(f"its two factors for {name} differ in rank")
                change = up.flatten(1) @ down.flatten(1) * self._scale(name, len(down))
                if "embedding" in down_name:
                    change = change.T
                self._require_shape(name, change.shape, merged.flatten(1).shape)
                merged = merged + change.view(merged.shape)
                if "lora_magnitude_vector" in parts and "embedding" not in down_name:  # DoRA
                    norms = merged.flatten(1).norm(dim=1)
                    ratios = parts.pop("lora_magnitude_vector").flatten() / norms
                    merged = (merged.flatten(1) * ratios[:, None]).view(merged.shape)
        weight = self.targets.get(name.removesuffix("bias") + "weight", {})
        if "lora_B.bias" in parts and "lora_A.weight" in weight:
            scale = self._scale(name, len(weight["lora_A.weight"]))
            merged = merged + parts.pop("lora_B.bias") * scale
        if parts:
            raise _refusal(f"its {min(parts)} for {name} fits nothing else in it")
        return merged

    def _scale(self, name: str, rank: int) -> float:
        config, module = self._config, self._modules[name]
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def _require_shape(self, name: str, found: torch.Size, wanted: torch.Size) -> None:
        if found != wanted:
            raise _refusal(f"its {name} is {list(found)}, and the base model's {list(wanted)}")


def _core(name: str) -> str:
    return ".".join(level for level in name.split(".") if level not in _WRAPPERS)


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    safe, pickled = (folder / name for name in WEIGHTS)
    try:
        if pickled.exists() and not safe.exists():
            return torch.load(pickled, "cpu", weights_only=True)
        return load_file(safe)
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"Cannot read the adapter's weights ({str(error)[:200]}). Download or save it again."
        ) from None


def _refusal(reason: str) -> UsageError:
    return UsageError(
        f"The adapter cannot be merged: {reason}. Check its base_model_name_or_path. {MERGE_IT}"
    )
