"""Reads a model folder's JSON files and tensors, with its LoRA adapter merged."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from caption_assets.errors import Unsupported, UsageError
from caption_assets.models.lora import open_lora


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Path] = {}
        self._used: set[str] = set()
        if self.json("config.json").get("quantization_config"):
            raise self.unsupported("quantised weights")
        index = self.json("model.safetensors.index.json", required=False).get("weight_map", {})
        for name in sorted(set(index.values())) or ["model.safetensors"]:
            try:
                with safe_open(folder / name, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), folder / name)
            except (OSError, SafetensorError) as error:
                raise self.damaged(f"cannot read {name} ({error})") from None
        self._lora = open_lora(folder, self._files, self._tied())

    def _tied(self) -> list[str]:
        """The embedding and the head, if they are one tensor."""
        config = self.json("config.json")
        ends = [name for name in self._files if re.search(r"(embed_tokens|lm_head)\.weight", name)]
        said = config.get(
            "tie_word_embeddings", config.get("text_config", {}).get("tie_word_embeddings")
        )
        has_head = any("lm_head" in name for name in ends)
        return [] if has_head and not said else [*ends, "lm_head.weight"]

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise self.damaged(f"it has no tensor {name}")
        self._used.add(name)
        # Mapped anew for each tensor: pages of a mapping that stays open count as our memory.
        with safe_open(self._files[name], "pt") as file:
            tensor = file.get_tensor(name)
        return (
            self._lora.merge(name, tensor) if self._lora and name in self._lora.targets else tensor
        )

    def require_all_used(self, unneeded: Iterable[str] = ()) -> None:
        """Refuses tensors that were never read: the model that was built is not the one saved.

        `unneeded` are patterns of names that are known to play no part.
        """
        left = sorted(self._files.keys() - self._used)
        left = [name for name in left if not any(re.search(each, name) for each in unneeded)]
        if left:
            more = f" and {len(left) - 1:,} more" if left[1:] else ""
            raise self.unsupported(f"the tensor {left[0]}{more}")

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        return _read_json(self.folder, name, required=required)

    def image_settings(self) -> dict[str, Any]:
        processor = self.json("processor_config.json", required=False)
        return processor.get("image_processor") or self.json("preprocessor_config.json")

    def repetition_penalty(self) -> float:
        return self.json("generation_config.json", required=False).get("repetition_penalty") or 1.0

    def end_ids(self) -> frozenset[int]:
        if ids := end_ids(self.folder):
            return ids
        raise self.damaged("no eos_token_id is given")

    def damaged(self, reason: str) -> UsageError:
        return _damaged(self.folder, reason)

    def unsupported(self, feature: str) -> Unsupported:
        return Unsupported(
            f"The native engine does not support {feature}, which the model in {self.folder} "
            "uses. Run it with --engine transformers."
        )


def end_ids(folder: Path) -> frozenset[int]:
    """The tokens that end a reply.

    A generation_config.json that its maker wrote has them all. Without one, config.json may give
    only the end of a document, and the tokenizer the end of a turn, as Qwen3.5's do.
    """
    config = _read_json(folder, "config.json", required=True)
    generation = _read_json(folder, "generation_config.json")
    ids: set[int] = set()
    for settings in (generation, config, config.get("text_config") or {}):
        if (given := settings.get("eos_token_id")) is not None:
            ids.update(given if isinstance(given, list) else [given])
        if ids and settings is generation and not generation.get("_from_model_config"):
            return frozenset(ids)
    tokenizer = _read_json(folder, "tokenizer_config.json")
    named = filter(None, (tokenizer.get("eos_token"), tokenizer.get("eot_token")))
    spellings = {token["content"] if isinstance(token, dict) else token for token in named}
    added = _read_json(folder, "tokenizer.json").get("added_tokens") or [
        {"id": int(id), **token} for id, token in tokenizer.get("added_tokens_decoder", {}).items()
    ]
    return frozenset(ids | {token["id"] for token in added if token["content"] in spellings})


def _read_json(folder: Path, name: str, *, required: bool = False) -> dict[str, Any]:
    try:
        return json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not required:
            return {}
        raise _damaged(folder, f"cannot read {name} ({error})") from None


def _damaged(folder: Path, reason: str) -> UsageError:
    return UsageError(f"The model in {folder} is incomplete: {reason}. Download or save it again.")
