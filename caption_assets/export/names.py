"""`--names original`: each image's path in an export, made of its key."""

import re
from collections.abc import Iterator, Sequence

import duckdb
import pyarrow as pa

from caption_assets.errors import UsageError
from caption_assets.export.clashes import folded, refuse_clashes
from caption_assets.export.formats import Format
from caption_assets.export.samples import bare, file_name, pictures, sidecar_endings
from caption_assets.sources.containers import container_name
from caption_assets.sql import read_sql
from caption_assets.steps.workspace import Workspace
from caption_assets.store.parquet import tuples
from caption_assets.store.store import shard_file

_CONTAINER_ENDING = re.compile(r"(\.tar)?\.[a-z]\w*$", re.I)
_NAME_BYTES = 255  # of one part of a path, on most disks
_FIX = "Rename one of each pair, leave it out with --where or --dedupe, or drop --names original."


def original_name(key: str, container: str = "") -> str:
    """A relative path that stays within its folder. A container counts as a folder of its name."""
    key = _CONTAINER_ENDING.sub("", container) + key.removeprefix(container)
    key = re.sub(r"\\(?=x[89a-f][0-9a-f])|\0", "_", key)  # a byte that is not UTF-8
    key = re.sub(r"^\w+:(?=[/\\])", "", key)  # a drive or a URL's scheme
    parts = [part for part in re.split(r"[/\\]", key) if part not in ("", ".", "..")]
    return "/".join(re.sub(r"^\.", "_", part) for part in parts) or "_"  # loaders skip hidden files


def assign_names(
    workspace: Workspace,
    database: duckdb.DuckDBPyConnection,
    format: Format,
    variants: Sequence[str],
    resized: bool,
) -> None:
    """Adds the column `original_name` to `chosen`, or raises `UsageError` if one cannot be kept."""
    database.execute("create temp table names (image_id text, original_name text, stem text)")
    for shard in workspace.shards():
        prefix = f"{shard.source}/" if len(workspace.sources) > 1 else ""
        members = workspace.files.read_table(shard_file(shard.key), ["image_id", "key", "locator"])
        names = {
            id: prefix + original_name(key, container_name(locator))
            for id, key, locator in tuples(members)
            if id not in shard.retired
        }
        stems = [folded(bare(name)) for name in names.values()]
        table = pa.table({"id": list(names), "name": list(names.values()), "stem": stems})
        database.register("more_names", table)
        database.execute("insert into names from more_names")
    database.execute(read_sql("export/names"))
    if format.files:
        files = _files(workspace, database, format, variants, resized)
        refuse_clashes(database, map(_fitting, files), _FIX)


def _files(
    workspace: Workspace,
    database: duckdb.DuckDBPyConnection,
    format: Format,
    variants: Sequence[str],
    resized: bool,
) -> Iterator[tuple[str, str]]:
    """The paths that each image needs, with its key."""
    for shard in workspace.shards():
        rows = database.sql(
            "from named where shard = ? order by key", params=[shard.key]
        ).fetchall()
        extensions = {}
        if format.files == "images":  # a.png beside a.jpg clashes only if it becomes a JPEG
            hashes = {id: content_hash for id, _, _, _, content_hash, shares in rows if shares}
            found = pictures(workspace, shard, hashes, resized) if hashes else ()
            extensions = {id: picture.extension for id, picture in found}
        for id, _, key, name, _, shares_stem in rows:
            if format.files == "members":
                _require_webdataset_key(bare(name), key)
                yield f"{bare(name)}.json", key
            elif format.files == "sidecars":
                yield from ((bare(name) + ending, key) for ending in sidecar_endings(variants))
            elif id in extensions or not shares_stem:
                yield file_name(name, extensions.get(id, "jpg")), key


def _require_webdataset_key(name: str, key: str) -> None:
    why = None
    if "." in name.rpartition("/")[2]:
        why = "ends a sample's name at its first dot"
    elif re.match(r"__[^/]*__/", name):
        why = "skips a folder named __like_this__"
    if why:
        raise UsageError(
            f"WebDataset {why}, so {key} cannot keep its name, and nothing was written. Rename "
            "such files, or drop --names original: each sample's .json has its `key` either way."
        )


def _fitting(file: tuple[str, str]) -> tuple[str, str]:
    path, key = file
    if max(map(len, path.encode().split(b"/"))) > _NAME_BYTES:
        raise UsageError(
            f"{key} would need a name of over {_NAME_BYTES} bytes, so nothing was written. Rename "
            "it, leave it out with --where, or drop --names original."
        )
    return file
