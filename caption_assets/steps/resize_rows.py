"""From an image to read to its resized row. Imports little, so processes start fast."""

import hashlib
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from caption_assets import images
from caption_assets.errors import UnreadableImage
from caption_assets.sources.base import Changed

Row = dict[str, Any]
Input = Callable[[], bytes] | bytes
_HUGE_PIXELS = 60_000_000


def serve(parent: int) -> None:
    """Readies a pool's process. It leaves Ctrl-C to its parent, and does not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def resize_row(source: Input, options: Mapping[str, Any]) -> Row:
    """Its columns but for the id. `options` are those of `images.resize`."""
    row: Row = {}
    started = time.perf_counter()
    try:
        data = source if isinstance(source, bytes) else source()
        row["content_hash"] = hashlib.sha256(data).hexdigest()
        resized = images.resize(data, **options)
    except (UnreadableImage, Changed) as error:
        return row | unread(error) | {"huge": isinstance(error, images.TooManyPixels)}
    image = {"bytes": resized.jpeg, "path": None}
    row |= {"width": resized.width, "height": resized.height, **resized.measures}
    return row | {"status": "ok", "image": image, "seconds": time.perf_counter() - started}


def unread(error: UnreadableImage | Changed) -> Row:
    if isinstance(error, Changed):
        return {"status": "pending", "error": "it changed after the scan; the next run takes it"}
    return {"status": "rejected", "error": str(error)}


def resize_ordinary(batch: list[Input], options: Mapping[str, Any]) -> list[Row | None]:
    """None for a huge picture, which is taken alone."""
    if options["max_pixels"] <= _HUGE_PIXELS:
        return [resize_row(source, options) for source in batch]
    rows = (resize_row(source, {**options, "max_pixels": _HUGE_PIXELS}) for source in batch)
    return [None if row.get("huge") else row for row in rows]
