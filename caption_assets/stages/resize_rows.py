"""From an image to read to its resized row. Imports little, so processes start fast."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from caption_assets import images
from caption_assets.errors import UnreadableImage
from caption_assets.sources.base import Changed

Row = dict[str, Any]
Input = Callable[[], bytes] | bytes


def resize_row(source: Input, options: Mapping[str, Any]) -> Row:
    """Its columns but for the id. `options` are those of `images.resize`."""
    row: Row = {}
    try:
        data = source if isinstance(source, bytes) else source()
        row["content_hash"] = hashlib.sha256(data).hexdigest()
        resized = images.resize(data, **options)
    except Changed:
        return {"status": "pending", "error": "it changed after the scan; the next run takes it"}
    except UnreadableImage as error:
        return row | {"status": "rejected", "error": str(error)}
    image = {"bytes": resized.jpeg, "path": None}
    return row | {"status": "ok", "image": image, "width": resized.width, "height": resized.height}


def resize_ordinary(batch: list[Input], options: Mapping[str, Any]) -> list[Row]:
    """For a pool's processes. Rejects huge pictures, which their parent takes one at a time."""
    limit = min(options["max_pixels"], images.HUGE_PIXELS)
    return [resize_row(source, {**options, "max_pixels": limit}) for source in batch]
