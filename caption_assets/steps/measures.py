"""Reads a shard's measures, and takes them from the stored JPEGs if its resized file lacks them."""

import contextlib

import pyarrow as pa

from caption_assets import images
from caption_assets.images.measures import measure
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store import schemas
from caption_assets.store.fingerprints import fingerprint, resize_spec
from caption_assets.store.store import Shard
from caption_assets.system.prefetch import prefetch
from caption_assets.system.processes import usable_cores

_AREA = "steps/image_measures"


def measures_folder(workspace: Workspace) -> str:
    return f"{_AREA}/{fingerprint(resize_spec(workspace.config.resize))}"


def late_measures(workspace: Workspace, shard: Shard) -> str | None:
    """The name of the file that completes the shard's resized one, if there is one."""
    name = f"{measures_folder(workspace)}/{shard.key}.parquet"
    if footer := workspace.files.footer(name):
        resized = workspace.files.footer(workspace.resized_file(shard)) or {}
        return name if footer["resized"] == resized.get("write_id") else None
    return None


def _is_measured(workspace: Workspace, shard: Shard) -> bool:
    if late_measures(workspace, shard):
        return True
    with workspace.files.parquet(workspace.resized_file(shard)) as resized:
        return bool(resized.read(["sharpness"], group=0).num_columns)


def match_hashes(workspace: Workspace, shards: list[Shard], progress: Progress) -> None:
    """Measures the earlier shards once a later one is, so that all hashes can be compared.

    The first goes last, so it alone tells whether any is left.
    """
    resized = [shard for shard in shards if workspace.files.exists(workspace.resized_file(shard))]
    with contextlib.suppress(OSError):  # the steps report it
        if not resized or _is_measured(workspace, resized[0]):
            return
        if _is_measured(workspace, resized[-1]):
            for shard in reversed(resized):
                progress.detail(f"measuring the pictures of shard {shard.key}")
                measure_if_lacking(workspace, shard)


def measure_if_lacking(workspace: Workspace, shard: Shard) -> None:
    """Also hashes the pictures again, as such a file's hashes miss a third of rescaled copies.

    The resized file is left as it is: it may be gigabytes, and other results name it.
    """
    files = workspace.files
    if _is_measured(workspace, shard):
        return
    with files.parquet(workspace.resized_file(shard)) as resized:
        stored = (
            image and image["bytes"]
            for group in range(resized.groups)
            for image in resized.read(["image"], group)["image"].to_pylist()
        )
        cores = usable_cores()
        rows = list(prefetch(_measure, stored, threads=cores, depth=4 * cores))
        footer = {"resized": resized.footer()["write_id"]}
    workspace.store.save_spec(_AREA, resize_spec(workspace.config.resize))
    name = f"{measures_folder(workspace)}/{shard.key}.parquet"
    files.write_table(name, pa.Table.from_pylist(rows, schemas.MEASURES), footer)


def _measure(jpeg: bytes | None) -> dict[str, float | None]:
    return measure(images.decode(jpeg)) if jpeg else {}
