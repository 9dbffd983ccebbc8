"""A project: a folder with a configuration, frozen when it is opened."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from caption_assets.config.parse import parse_document, validate
from caption_assets.config.schema import Config
from caption_assets.errors import UsageError
from caption_assets.text_files import decode

PROJECT_VARIABLE = "CAPTION_ASSETS_PROJECT"
CONFIG_NAME = "captions.toml"


def project_folder(given: Path | None = None) -> Path:
    """The given folder, else the one in the environment, else `./captions`."""
    return Path(given or os.environ.get(PROJECT_VARIABLE) or "captions").expanduser().resolve()


def locate(path: str, base: Path) -> str:
    """A URL as it is, or a path made absolute from `base`."""
    if "://" in path:
        scheme, _, rest = path.partition("://")
        return f"{scheme}://{rest.rstrip('/')}"
    return str((base / os.path.expanduser(path)).resolve())


def read_config_text(folder: Path) -> str | None:
    """None if the folder holds no project yet."""
    try:
        return decode((folder / CONFIG_NAME).read_bytes()).text
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(
            f"Cannot read {folder / CONFIG_NAME}: {error.strerror}. "
            "--project must name a folder that you can read and write."
        ) from None


@dataclass(frozen=True)
class Project:
    folder: Path
    config: Config

    @classmethod
    def open(cls, folder: Path) -> Self:
        text = read_config_text(folder)
        if text is None:
            raise UsageError(
                f"There is no project in {folder}. Start one with `caption-assets run FOLDER`, "
                "or name another with --project."
            )
        origin = str(folder / CONFIG_NAME)
        return cls(folder, validate(parse_document(text, origin), origin))

    def locate(self, path: str) -> str:
        return locate(path, self.folder)

    def only(self, source: str | None) -> Self:
        """With just the source at this path, which starts at the current folder; None keeps all."""
        if source is None:
            return self
        wanted = locate(source, Path.cwd())
        sources = [s for s in self.config.sources if self.locate(s.path) == wanted]
        return type(self)(self.folder, self.config.model_copy(update={"sources": sources}))

    @property
    def config_file(self) -> Path:
        return self.folder / CONFIG_NAME

    @property
    def database(self) -> Path:
        return self.folder / "captions.duckdb"

    @property
    def store_url(self) -> str:
        return self.locate(self.config.store)

    @property
    def dagster_home(self) -> Path:
        return self.folder / ".dagster"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def run_lock(self) -> Path:
        """Its holder alone writes results."""
        return self.scratch / "run.lock"

    @property
    def unbuilt(self) -> Path:
        """Exists from the start of a run's work until the tables have all of it."""
        return self.scratch / "unbuilt"

    @property
    def reuse_indexes(self) -> Path:
        return self.scratch / "reuse"

    @property
    def scan_lock(self) -> Path:
        return self.scratch / "scan.lock"

    @property
    def scratch(self) -> Path:
        """Locks, caches and the files of running jobs. Safe to delete when nothing runs."""
        return self.folder / ".scratch"
