"""What the filter has stored. It has one folder, as making it anew takes no model."""

from caption_assets.store.files import Files
from caption_assets.store.fingerprints import fingerprint

FILTER = "filtered_images"
SPEC = {"step": FILTER, "version": "1"}
FOLDER = f"steps/{FILTER}/{fingerprint(SPEC)}"
PICTURES_FILE = f"{FOLDER}/pictures.parquet"  # of all shards, where duplicates are filtered


def filtered_file(key: str) -> str:
    return f"{FOLDER}/{key}.parquet"


def dropped_ids(files: Files, key: str) -> frozenset[str]:
    """The images that the filter dropped when it last ran on the shard."""
    return frozenset((files.footer(filtered_file(key)) or {}).get("dropped", ()))
