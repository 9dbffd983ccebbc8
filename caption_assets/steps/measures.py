"""Reads a shard's measures, and takes them from the stored JPEGs if its resized file lacks them."""

import pyarrow as pa

from caption_assets import images
from caption_assets.images.measures import measure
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


def measure_if_lacking(workspace: Workspace, shard: Shard) -> None:
    """Also hashes the pictures again, as such a file's hashes miss a third of rescaled copies.

    The resized file is left as it is: it may be gigabytes, and other results name it.
    """
    files = workspace.files
    if late_measures(workspace, shard):
        return
    with files.parquet(workspace.resized_file(shard)) as resized:
        if resized.read(["sharpness"], group=0).num_columns:
            return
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
