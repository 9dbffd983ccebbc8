"""Reads a model folder's JSON files and tensors."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from caption_assets.errors import UsageError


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

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise self.damaged(f"it has no tensor {name}")
        self._used.add(name)
        # Mapped anew for each tensor: pages of a mapping that stays open count as our memory.
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)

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
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and not required:
                return {}
            raise self.damaged(f"cannot read {name} ({error})") from None

    def image_settings(self) -> dict[str, Any]:
        processor = self.json("processor_config.json", required=False)
        return processor.get("image_processor") or self.json("preprocessor_config.json")

    def repetition_penalty(self) -> float:
        return self.json("generation_config.json", required=False).get("repetition_penalty") or 1.0

    def end_ids(self) -> frozenset[int]:
        """The tokens that end a reply."""
        config = self.json("config.json")
        generation = self.json("generation_config.json", required=False)
        for settings in (generation, config, config.get("text_config", {})):
            if (ids := settings.get("eos_token_id")) is not None:
                return frozenset(ids if isinstance(ids, list) else [ids])
        raise self.damaged("no eos_token_id is given")

    def damaged(self, reason: str) -> UsageError:
        return UsageError(
            f"The model in {self.folder} is incomplete: {reason}. Download or save it again."
        )

    def unsupported(self, feature: str) -> UsageError:
        return UsageError(
            f"The native engine does not support {feature}, which the model in {self.folder} "
            "uses. Run it with --engine transformers."
        )
