"""From what a user calls a model to its exact version and its files. Imports no torch."""

import contextlib
import difflib
import functools
import hashlib
import io
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from caption_assets import plugins
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import Unavailable, UsageError, describe
from caption_assets.models import adapters
from caption_assets.models.catalog import (
    ENDPOINT,
    MOONDREAM,
    PRESETS,
    model_type,
    preset_of,
    read_config,
)
from caption_assets.models.moondream import release as moondream_release
from caption_assets.models.quantized import quant_method
from caption_assets.store.store import Pin
from caption_assets.system.hub_retries import announcing_waits, gave_up, retry_hub_requests

PLUGIN_PREFIX = "python:"
# Later presets give way to a folder or plug-in of their name, which an older project may mean.
RESERVED_NAMES = ("smolvlm2-256m", "smolvlm2-500m", "smolvlm2-2.2b", "qwen2.5-vl-3b", "moondream2")
_SMALL = (".json", ".txt", ".jinja", ".model")
_WEIGHTS = (".safetensors", ".bin")
FOLDER_VERSION_PREFIX = "sha256@"
_ON_BASE = "+"  # between an adapter's version and its base model's


class PinnedFolder(NamedTuple):
    path: str
    modified: int  # of its newest file, in ns


def folder_of_pin(pin_key: str) -> PinnedFolder | None:
    """Reads a folder's `ModelName.pin_key`. None for any other key."""
    if not (parts := re.fullmatch(r"folder:(.*):(\[\(.*)", pin_key, re.DOTALL)):
        return None
    return PinnedFolder(parts[1], max(map(int, re.findall(r", (-?\d+)\)", parts[2]))))


@functools.lru_cache(16)
def _hash_files(pin_key: str, files: tuple[Path, ...]) -> str:
    """`pin_key` differs once the files do."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(os.fsencode(file.name))
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return FOLDER_VERSION_PREFIX + digest.hexdigest()


@dataclass(frozen=True)
class ModelName:
    kind: Literal["hub", "folder", "plugin", "endpoint"]
    name: str  # a Hub id, an absolute path, a plug-in, or a server's name for it
    revision: str = "main"
    pinned: str = field(default="", compare=False)  # its version, if a store has one from the Hub

    @classmethod
    def of(cls, captioner: CaptionerSettings, base: Path) -> Self:
        if captioner.endpoint:
            return cls("endpoint", captioner.model, captioner.revision)
        return cls.parse(captioner.model, base, captioner.revision)

    @classmethod
    def parse(cls, model: str, base: Path, revision: str = "main") -> Self:
        """A relative folder starts at `base`."""
        if model.startswith(PLUGIN_PREFIX):
            return cls("plugin", model.removeprefix(PLUGIN_PREFIX), revision)
        path = base / os.path.expanduser(model)
        if model.lower() not in RESERVED_NAMES:
            if "/" not in model and model in plugins.installed(plugins.CAPTIONERS):
                return cls("plugin", model, revision)
            is_preset = model.lower() in PRESETS and not (path / "config.json").exists()
            if model.startswith(("/", ".", "~")) or (path.is_dir() and not is_preset):
                return cls("folder", str(path.resolve()))
        preset = PRESETS.get(model.lower())
        return cls("hub", preset.hub_id if preset else model, revision)

    def known_type(self) -> str | None:
        """The `model_type`, where that takes no network."""
        if self.kind == "folder":
            with contextlib.suppress(UsageError):
                base = self._local_base()
                return base.known_type() if base else model_type(Path(self.name))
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

    def has_hub_base(self) -> bool:
        """Whether this is an adapter's folder whose version takes the Hub to tell."""
        if self.kind != "folder" or not adapters.is_adapter(Path(self.name)) or self.is_missing():
            return False
        return self._base(Path(self.name)).kind == "hub"

    def pin_key(self) -> str:
        """Equal for as long as `resolve()` need not be asked again."""
        if self.kind != "folder":
            return f"{self.kind}:{self.name}@{self.revision}"
        stats = [(file.name, file.stat()) for file in self._files()]
        if (base := self._local_base()) and base.kind == "folder":
            stats += [(str(file), file.stat()) for file in base._files()]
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
                folder = self._snapshot()
                is_adapter = self._is_hub_adapter(folder)
            version = f"{self.name}@{folder.name}"
        else:
            folder, version = Path(self.name), self._hash()
            is_adapter = adapters.is_adapter(folder)
        if not is_adapter:
            return Pin(version, model_type(folder))
        base = self._base(folder)
        if base.kind == "hub" and base._is_hub_adapter(base._snapshot()):
            raise self._stacked(base)
        pin = base.resolve(note)
        return Pin(f"{version}{_ON_BASE}{pin.version}", pin.model_type)

    def is_version(self, version: str) -> bool:
        """For an adapter's folder: whether that is a version of these files, on whichever base."""
        return version.startswith(self._hash() + _ON_BASE)

    def _hash(self) -> str:
        return _hash_files(self.pin_key(), tuple(self._files()))

    def fetch(self, version: str, report: Callable[[str], None] = lambda _: None) -> str:
        """What a captioner is loaded from: a local folder, downloaded if need be, or a plug-in."""
        if self.kind == "plugin":
            return PLUGIN_PREFIX + self.name
        if self.kind == "endpoint":
            return self.name
        folder = self._gather(version, report, weights=True)
        if model_type(folder) == MOONDREAM:
            moondream_release.tokenizer_file(folder)  # now, so that workers need no network
        return str(folder)

    def fetch_small_files(self) -> Path:
        """As `fetch`, for a folder or a Hub id, but it downloads no weights."""
        return self._gather(self.pinned, lambda _: None, weights=False)

    def _gather(self, version: str, report: Callable[[str], None], *, weights: bool) -> Path:
        """An adapter comes joined with its base. With no `version`, the Hub's newest is taken."""
        if self.kind == "hub":
            version = version or self.resolve().version
        own, is_adapter, of_base = version.partition(_ON_BASE)
        if self.kind == "hub":
            folder = self._download(own, report, weights)
        else:
            self._files()  # says what is missing
            folder = Path(self.name)
        if is_adapter or (self.kind == "folder" and adapters.is_adapter(folder)):
            base = self._base(folder)
            if base.kind == "hub" and of_base.startswith(FOLDER_VERSION_PREFIX):
                raise UsageError(
                    f"The folder {base.name}, on which the adapter {self.name} builds, does not "
                    "exist. Restore it, or mount its disk."
                )
            if method := quant_method(read_config(base._gather(of_base, report, weights=False))):
                raise UsageError(
                    f"The adapter {self.name} cannot be merged into {base.name}, which is "
                    f"quantised with {method}. Set base_model_name_or_path in its "
                    f"{adapters.CONFIG} to the unquantised model."
                )
            return adapters.join(base._gather(of_base, report, weights=weights), folder)
        if model_type(folder) == MOONDREAM:
            moondream_release.require_release(folder)
        return adapters.join(folder, None) if (folder / adapters.CONFIG).exists() else folder

    def _base(self, adapter: Path) -> "ModelName":
        """The model that this adapter was trained on. `adapter` holds its config."""
        config = adapters.read_adapter(adapter, self.name)
        name = config["base_model_name_or_path"]
        if self.kind == "folder":  # a relative path starts where training ran, often just above
            for start in (adapter, adapter.parent):
                if (path := start / os.path.expanduser(name)).is_dir():
                    base = ModelName("folder", str(path.resolve()))
                    if adapters.is_adapter(path):
                        raise self._stacked(base)
                    return base
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise UsageError(
                f"The adapter {self.name} was trained on {name}, which is no Hub id and no folder "
                f"of its own machine. Correct base_model_name_or_path in its {adapters.CONFIG}."
            )
        return ModelName("hub", name, config.get("revision") or "main")

    def _local_base(self) -> "ModelName | None":
        folder = Path(self.name)
        return self._base(folder) if adapters.is_adapter(folder) else None

    def _stacked(self, base: "ModelName") -> UsageError:
        return UsageError(
            f"The adapter {self.name} builds on another, {base.name}. {adapters.MERGE_IT}"
        )

    def _download(self, version: str, report: Callable[[str], None], weights: bool) -> Path:
        small = [moondream_release.SOURCE_FILE, *(f"*{suffix}" for suffix in _SMALL)]
        if not weights:
            return self._download_files(version, report, small)
        # Pickled weights only where there are no others. They are read as tensors, never as code.
        for patterns in (["*.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"]):
            folder = self._download_files(version, report, [*small, *patterns])
            if any(file for pattern in patterns for file in folder.glob(pattern)):
                return folder
        raise UsageError(
            f"{self.name} has no .safetensors or PyTorch weights. Choose the model's repository "
            "for transformers, or serve this one and use --endpoint."
        )

    def _download_files(
        self, version: str, report: Callable[[str], None], patterns: list[str]
    ) -> Path:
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
            return Path(
                snapshot_download(
                    self.name,
                    revision=version.rpartition("@")[2],
                    allow_patterns=patterns,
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
            named = [path for path in folder.iterdir() if path.suffix in (*_SMALL, *_WEIGHTS)]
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
        if not (base := self._local_base()):
            model_type(folder)
        elif base.kind == "folder":
            base._files()
        return files

    def _is_hub_adapter(self, snapshot: Path) -> bool:
        """Trainers may upload a config.json with an adapter, or an adapter with a whole model."""
        from huggingface_hub import file_exists, hf_hub_download

        if not (snapshot / "config.json").exists():
            return True
        if preset_of(self.name):
            return False
        with contextlib.suppress(Exception):  # there is none, or the cache is all that we have
            hf_hub_download(self.name, adapters.CONFIG, revision=snapshot.name)
        if not adapters.is_adapter(snapshot):
            return False
        with contextlib.suppress(OSError, Unavailable):
            names = adapters.MODEL_WEIGHTS
            return not any(file_exists(self.name, n, revision=snapshot.name) for n in names)
        return True

    def _snapshot(self) -> Path:
        """The folder in the Hub's cache, which is named for the commit. Holds the config."""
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
        from huggingface_hub.errors import EntryNotFoundError, HFValidationError

        retry_hub_requests()
        try:
            try:
                return self._hub_file("config.json", revision).parent
            except EntryNotFoundError:
                with contextlib.suppress(EntryNotFoundError):
                    return self._hub_file(adapters.CONFIG, revision).parent
                raise
        except Unavailable:
            raise
        except HFValidationError:
            raise UsageError(f"{self.name!r} is no folder and no Hub id. {choices}") from None
        except Exception as error:
            raise UsageError(
                f"Cannot get {self.name} ({revision}) from the Hugging Face Hub: "
                f"{describe(error)}\n{choices} For a private or gated model, run `hf auth login`."
            ) from None

    def _hub_file(self, name: str, revision: str) -> Path:
        """Offline, or while the Hub is down, this gives the last answer again."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self.name, name, revision=revision))
        except Unavailable:
            cached = try_to_load_from_cache(self.name, name, revision=revision)
            if not isinstance(cached, str):
                raise
            return Path(cached)
