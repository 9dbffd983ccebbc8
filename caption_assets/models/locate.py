"""From what a user calls a model to its exact version and its files. Imports no torch."""

import contextlib
import difflib
import hashlib
import io
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from caption_assets import plugins
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import Unavailable, UsageError, describe
from caption_assets.models.catalog import (
    ENDPOINT,
    MOONDREAM,
    PRESETS,
    model_type,
    preset_of,
)
from caption_assets.models.moondream import release as moondream_release
from caption_assets.store.store import Pin
from caption_assets.system.hub_retries import announcing_waits, gave_up, retry_hub_requests

PLUGIN_PREFIX = "python:"
_SUFFIXES = (".json", ".safetensors", ".txt", ".jinja", ".model")
_WEIGHTS = (".safetensors", ".bin")
FOLDER_VERSION_PREFIX = "sha256@"


class PinnedFolder(NamedTuple):
    path: str
    modified: int  # of its newest file, in ns


def folder_of_pin(pin_key: str) -> PinnedFolder | None:
    """Reads a folder's `ModelName.pin_key`. None for any other key."""
    if not (parts := re.fullmatch(r"folder:(.*):(\[\(.*)", pin_key, re.DOTALL)):
        return None
    return PinnedFolder(parts[1], max(map(int, re.findall(r", (-?\d+)\)", parts[2]))))


@dataclass(frozen=True)
class ModelName:
    kind: Literal["hub", "folder", "plugin", "endpoint"]
    name: str  # a Hub id, an absolute path, a plug-in, or a server's name for it
    revision: str = "main"

    @classmethod
    def of(cls, captioner: CaptionerSettings, base: Path) -> Self:
        if captioner.endpoint:
            return cls("endpoint", captioner.model, captioner.revision)
        return cls.parse(captioner.model, base, captioner.revision)

    @classmethod
    def parse(cls, model: str, base: Path, revision: str = "main") -> Self:
        """A relative folder starts at `base`."""
        if model.lower() in PRESETS:
            return cls("hub", PRESETS[model.lower()].hub_id, revision)
        if model.startswith(PLUGIN_PREFIX):
            return cls("plugin", model.removeprefix(PLUGIN_PREFIX), revision)
        path = base / os.path.expanduser(model)
        if "/" not in model and model in plugins.installed(plugins.CAPTIONERS):
            return cls("plugin", model, revision)
        if model.startswith(("/", ".", "~")) or path.is_dir():
            return cls("folder", str(path.resolve()))
        return cls("hub", model, revision)

    def known_type(self) -> str | None:
        """The `model_type`, where that takes no network."""
        if self.kind == "folder":
            with contextlib.suppress(UsageError):
                return model_type(Path(self.name))
        if self.kind == "endpoint":
            return ENDPOINT
        return preset.model_type if (preset := preset_of(self.name)) else None

    def is_missing(self) -> bool:
        """Whether this is a folder that is gone, or holds no model."""
        if self.kind == "folder":
            try:
                self._files()
            except UsageError:
                return True
        return False

    def pin_key(self) -> str:
        """Equal for as long as `resolve()` need not be asked again."""
        if self.kind != "folder":
            return f"{self.kind}:{self.name}@{self.revision}"
        stats = [(file.name, file.stat()) for file in self._files()]
        return f"folder:{self.name}:{[(n, s.st_size, s.st_mtime_ns) for n, s in stats]}"

    def resolve(self, note: Callable[[str], None] = lambda _: None) -> Pin:
        """Names the weights exactly, wherever they lie. Asks the Hub or hashes the folder."""
        if self.kind == "plugin":
            return Pin(f"{PLUGIN_PREFIX}{self.name}@{self.revision}", None)
        if self.kind == "endpoint":  # not its URL: a server that moves serves the same model
            return Pin(f"endpoint:{self.name}@{self.revision}", ENDPOINT)
        if self.kind == "hub":
            if (preset := preset_of(self.name)) and preset.notice:
                note(preset.notice)
            with announcing_waits(note):
                snapshot = self._snapshot()
            return Pin(f"{self.name}@{snapshot.name}", model_type(snapshot))
        digest = hashlib.sha256()
        for file in self._files():
            with file.open("rb") as stream:
                digest.update(os.fsencode(file.name))
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return Pin(FOLDER_VERSION_PREFIX + digest.hexdigest(), model_type(Path(self.name)))

    def fetch(self, version: str, report: Callable[[str], None] = lambda _: None) -> str:
        """What a captioner is loaded from: a local folder, downloaded if need be, or a plug-in."""
        if self.kind == "plugin":
            return PLUGIN_PREFIX + self.name
        if self.kind == "endpoint":
            return self.name
        if self.kind == "folder":
            self._files()  # says what is missing
        folder = Path(self.name if self.kind == "folder" else self._download(version, report))
        if model_type(folder) == MOONDREAM:
            moondream_release.require_release(folder)
            moondream_release.tokenizer_file(folder)  # now, so that workers need no network
        return str(folder)

    def _download(self, version: str, report: Callable[[str], None]) -> str:
        from huggingface_hub import snapshot_download
        from tqdm import tqdm

        over = threading.Event()  # a bar that was left open shows itself again when it is freed

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

            def display(self, *_: Any, **__: Any) -> None:
                if self.unit == "B" and self.total and not over.is_set():
                    report(f"{self.n / 1e6:,.0f}/{self.total / 1e6:,.0f} MB")

        retry_hub_requests()
        try:
            return str(
                snapshot_download(
                    self.name,
                    revision=version.rpartition("@")[2],
                    allow_patterns=[moondream_release.SOURCE_FILE, *(f"*{s}" for s in _SUFFIXES)],
                    ignore_patterns=["*/*"],  # exports for other runtimes
                    tqdm_class=Bar,
                )
            )
        except Exception as error:  # the Hub client raises its own, httpx's and the system's
            raise gave_up(error) or UsageError(
                f"Cannot download {self.name}: {describe(error)}. "
                "Check the connection and the free disk space, then run again."
            ) from None
        finally:
            over.set()

    def _files(self) -> list[Path]:
        folder = Path(self.name)
        fix = "Restore it, mount its disk, or correct the model's path."
        try:
            named = [path for path in folder.iterdir() if path.suffix in (*_SUFFIXES, *_WEIGHTS)]
            files = sorted(path for path in named if path.is_file())
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"The model folder {folder} does not exist. {fix}") from None
        except OSError as error:
            raise UsageError(
                f"Cannot read the model folder {folder}: {error.strerror}. {fix}"
            ) from None
        if not any(file.suffix in _WEIGHTS for file in files):
            raise UsageError(
                f"The model folder {folder} has no weights: it needs .safetensors files and a "
                f"config.json. {fix}"
            )
        model_type(folder)
        return files

    def _snapshot(self) -> Path:
        """The folder in the Hub's cache, which is named for the commit. Holds config.json."""
        revision = self.revision
        if self.name.lower() == moondream_release.REPOSITORY:
            if revision not in ("main", moondream_release.RELEASE, moondream_release.COMMIT):
                raise moondream_release.wrong_release(f"Revision {revision}")
            revision = moondream_release.COMMIT
        known = [*PRESETS, *plugins.installed(plugins.CAPTIONERS)]
        choices = f"Give one of {', '.join(known)}; a Hub id such as owner/name; or a folder."
        if "/" not in self.name:
            close = difflib.get_close_matches(self.name.lower(), known, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise UsageError(f"Unknown model {self.name!r}.{hint} {choices}")
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import HFValidationError

        retry_hub_requests()
        try:
            # Offline, this gives the last answer again.
            return Path(hf_hub_download(self.name, "config.json", revision=revision)).parent
        except Unavailable:
            cached = try_to_load_from_cache(self.name, "config.json", revision=revision)
            if not isinstance(cached, str):
                raise
            return Path(cached).parent
        except HFValidationError:
            raise UsageError(f"{self.name!r} is no folder and no Hub id. {choices}") from None
        except Exception as error:
            raise UsageError(
                f"Cannot get {self.name} ({revision}) from the Hugging Face Hub: "
                f"{describe(error)}\n{choices} For a private or gated model, run `hf auth login`."
            ) from None
