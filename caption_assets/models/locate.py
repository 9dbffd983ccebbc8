"""From what a user calls a model to its exact version and its files. Imports no torch."""

import difflib
import hashlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from caption_assets.errors import UsageError, describe
from caption_assets.models.catalog import PRESETS, model_type

PLUGIN_PREFIX = "python:"
_SUFFIXES = (".json", ".safetensors", ".txt", ".jinja", ".model")


@dataclass(frozen=True)
class ModelName:
    kind: Literal["hub", "folder", "plugin"]
    name: str  # a Hub id, an absolute path, or module:attribute
    revision: str = "main"

    @classmethod
    def parse(cls, model: str, base: Path, revision: str = "main") -> Self:
        """A relative folder starts at `base`."""
        if model.lower() in PRESETS:
            return cls("hub", PRESETS[model.lower()], revision)
        if model.startswith(PLUGIN_PREFIX):
            return cls("plugin", model.removeprefix(PLUGIN_PREFIX), revision)
        path = base / os.path.expanduser(model)
        if model.startswith(("/", ".", "~")) or path.is_dir():
            return cls("folder", str(path.resolve()))
        return cls("hub", model, revision)

    def pin_key(self) -> str:
        """Equal for as long as `version()` need not be asked again."""
        if self.kind != "folder":
            return f"{self.kind}:{self.name}@{self.revision}"
        stats = [(file.name, file.stat()) for file in self._files()]
        return f"folder:{self.name}:{[(n, s.st_size, s.st_mtime_ns) for n, s in stats]}"

    def version(self) -> str:
        """Names the weights exactly, wherever they lie. Asks the Hub or hashes the folder."""
        if self.kind == "plugin":
            return f"{PLUGIN_PREFIX}{self.name}@{self.revision}"
        if self.kind == "hub":
            return f"{self.name}@{self._commit()}"
        digest = hashlib.sha256()
        for file in self._files():
            with file.open("rb") as stream:
                digest.update(os.fsencode(file.name))
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return f"sha256@{digest.hexdigest()}"

    def fetch(self, version: str, report: Callable[[str], None] = lambda _: None) -> str:
        """What a captioner is loaded from: a local folder, downloaded if need be, or a plug-in."""
        if self.kind == "plugin":
            return PLUGIN_PREFIX + self.name
        if self.kind == "folder":
            return self.name
        from huggingface_hub import snapshot_download
        from tqdm import tqdm

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

            def display(self, *_: Any, **__: Any) -> None:
                if self.unit == "B" and self.total:
                    report(f"{self.n / 1e6:,.0f}/{self.total / 1e6:,.0f} MB")

        try:
            return str(
                snapshot_download(
                    self.name,
                    revision=version.rpartition("@")[2],
                    allow_patterns=[f"*{suffix}" for suffix in _SUFFIXES],
                    ignore_patterns=["*/*"],  # exports for other runtimes
                    tqdm_class=Bar,
                )
            )
        except Exception as error:  # the Hub client raises its own, httpx's and the system's
            raise UsageError(
                f"Cannot download {self.name}: {describe(error)}. "
                "Check the connection and the free disk space, then run again."
            ) from None

    def _files(self) -> list[Path]:
        folder = Path(self.name)
        if not folder.is_dir():
            raise UsageError(f"The model folder {folder} does not exist. Correct the model's path.")
        model_type(folder)
        return sorted(path for path in folder.iterdir() if path.suffix in (*_SUFFIXES, ".bin"))

    def _commit(self) -> str:
        choices = f"Give a preset ({', '.join(PRESETS)}), a Hub id such as owner/name, or a folder."
        if "/" not in self.name:
            close = difflib.get_close_matches(self.name.lower(), PRESETS, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise UsageError(f"Unknown model {self.name!r}.{hint} {choices}")
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import HFValidationError

        try:
            # Files lie in a folder named for the commit. Offline, the last answer is given again.
            config = hf_hub_download(self.name, "config.json", revision=self.revision)
            return Path(config).parent.name
        except HFValidationError:
            raise UsageError(f"{self.name!r} is no folder and no Hub id. {choices}") from None
        except Exception as error:
            raise UsageError(
                f"Cannot get {self.name} ({self.revision}) from the Hugging Face Hub: "
                f"{describe(error)}\n{choices} For a private or gated model, run `hf auth login`."
            ) from None
