"""Finds what the configuration no longer reaches, and deletes it when told."""

import contextlib
import posixpath
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.errors import UsageError
from caption_assets.models.locate import FOLDER_VERSION_PREFIX
from caption_assets.pipeline.graph import Graph
from caption_assets.steps.scan.index import listings_in_use
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.filtered import FOLDER as FILTER_FOLDER
from caption_assets.store.store import Shard, shard_of
from caption_assets.system.locks import hold

Kind = Literal["resized", "leftovers", "captions", "steps", "removed"]


@dataclass
class Garbage:
    kind: Kind
    name: str
    description: str
    bytes: int = 0
    files: list[str] = field(default_factory=list)  # for `removed`, those that are rewritten


@contextlib.contextmanager
def undisturbed(workspace: Workspace, note: Callable[[str], None]) -> Iterator[None]:
    """While no run or scan writes, so that a draft is nobody's."""
    with (
        hold(workspace.project.run_lock, "a run of this project", note),
        hold(workspace.project.scan_lock, "a scan", note),
    ):
        workspace.files.forget()
        yield


def find_garbage(workspace: Workspace) -> list[Garbage]:
    shards = {shard.key: shard for shard in workspace.store.shards()}
    configured = [shard for shard in shards.values() if shard.source in workspace.sources]
    in_use = {folder for step in Graph(workspace) for folder in step.folders(configured)}
    # A model without a pin may be a folder that is gone from a path that we do not know.
    models = [*workspace.config.captioners, *workspace.verifiers.values()]
    unpinned = not all(map(workspace.pinned, models))
    listings = listings_in_use(workspace)
    found: dict[tuple[Kind, str], Garbage] = {}

    def add(kind: Kind, name: str, describe: Callable[[], str], file: str, size: int) -> None:
        if (kind, name) not in found:
            found[kind, name] = Garbage(kind, name, describe())
        found[kind, name].bytes += size
        found[kind, name].files.append(file)

    for file, size in sorted(workspace.files.walk().items()):
        place, leaf = posixpath.split(file.removeprefix("chunks/"))
        area, folder = place.partition("/")[0], posixpath.basename(place)
        shard, table = shards.get(shard_of(file)), leaf.endswith(".parquet")
        draft = leaf.startswith(".") and leaf.endswith(".tmp")
        orphan = area == "resized" and table and not (shard and shard.size)
        # A container outside the sample has no shard, and its listing is still in use.
        unlisted = area == "listings" and file not in listings and not workspace.config.select.limit
        unfiltered = place == FILTER_FOLDER and place not in in_use
        if draft or orphan or unlisted or unfiltered or area == "damaged":
            add(
                "leftovers", "leftovers", lambda: "unfinished, damaged and unused files", file, size
            )
        elif area == "resized" and place not in in_use:
            add("resized", folder, partial(_settings, workspace, "resized", folder), file, size)
        elif area == "resized" and shard and shard.source not in workspace.sources:
            add("resized", shard.source, lambda: "of a source that is not configured", file, size)
        elif area == "resized" and shard and (share := _removed_share(workspace, shard)):
            add(
                "removed",
                "removed",
                lambda: "of removed and changed images",
                file,
                int(size * share),
            )
        elif area == "steps" and place not in in_use:
            settings = partial(_settings, workspace, posixpath.dirname(place), folder)
            add("steps", folder, settings, file, size)
        elif area in ("captions", "claims", "scores") and place not in in_use:
            spec = workspace.store.spec(area, folder) if unpinned else None
            if not (spec or {}).get("model", "").startswith(FOLDER_VERSION_PREFIX):
                add("captions", folder, partial(_settings, workspace, area, folder), file, size)
    return sorted(found.values(), key=lambda item: (item.kind, item.name))


def choose(found: list[Garbage], captions: list[str], removed: bool) -> list[Garbage]:
    """What can be made again cheaply, and the rest only if it is asked for."""
    old = [item.name for item in found if item.kind in ("captions", "steps")]
    if unknown := [name for name in captions if name not in old]:
        choices = f"Those are {', '.join(old)}." if old else "There are none."
        raise UsageError(f"{unknown[0]} is not among the captions that are out of use. {choices}")
    wanted = {"resized": True, "leftovers": True, "removed": removed}
    return [item for item in found if wanted.get(item.kind, item.name in captions)]


def delete(workspace: Workspace, chosen: list[Garbage]) -> None:
    shards = {shard.key: shard for shard in workspace.store.shards()}
    for item in chosen:
        # A spec goes last, so that what an interruption leaves can still be told apart.
        for file in sorted(item.files, key=lambda file: file.endswith(".json")):
            if item.kind == "removed" and shards[shard_of(file)].live:
                _purge(workspace, shards[shard_of(file)])
            else:
                workspace.files.remove(file)
    if any(item.kind == "captions" for item in chosen):  # the next run indexes what is left
        shutil.rmtree(workspace.project.reuse_indexes, ignore_errors=True)


def _settings(workspace: Workspace, area: str, folder: str) -> str:
    spec = workspace.store.spec(area, folder) or {}
    shown = {key: value for key, value in spec.items() if key not in ("resize", "fallback_prompt")}
    return ", ".join(f"{key} {value}" for key, value in shown.items()) or "of unknown settings"


def _removed_share(workspace: Workspace, shard: Shard) -> float:
    """Of the file's rows, those that are retired and not yet purged."""
    if not shard.live:
        return 1.0
    footer = workspace.files.footer(workspace.resized_file(shard)) if shard.retired else None
    return (len(shard.retired) - footer.get("purged", 0)) / shard.size if footer else 0.0


def _purge(workspace: Workspace, shard: Shard) -> None:
    """Keeps the rows and the write_id, so nothing that was made from the file goes stale."""
    name, retired = workspace.resized_file(shard), pa.array(shard.retired, pa.string())
    with workspace.files.parquet(name) as old:
        footer = {**old.footer(), "purged": len(shard.retired)}
        stored = old.read(group=0).column_names  # an older file has fewer
        schema = pa.schema(map(schemas.RESIZED.field, stored), schemas.RESIZED.metadata)
        with workspace.files.table_writer(name, schema, footer) as writer:
            for group in range(old.groups):
                rows = old.read(group=group)
                pixels = pc.if_else(pc.is_in(rows["image_id"], retired), None, rows["image"])
                place = rows.column_names.index("image")
                writer.write_table(rows.set_column(place, "image", pixels))
