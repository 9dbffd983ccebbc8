"""A step and a source as another package would bring them."""

import threading
import time

import pyarrow as pa

from caption_assets import SourceImage, Step, plugins
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.sources import write_files


def install(folder, patch, group, **targets):
    """Registers entry points as pip would, for this process and its children."""
    lines = "".join(f"{name} = {target}\n" for name, target in targets.items())
    metadata = "Metadata-Version: 2.1\nName: outside\nVersion: 1\n"
    files = {"METADATA": metadata, "entry_points.txt": f"[{group}]\n{lines}"}
    write_files(folder / "outside-1.dist-info", files)
    patch.syspath_prepend(folder)
    patch.setenv("PYTHONPATH", str(folder), prepend=":")
    patch.setattr(plugins, "installed", plugins.installed.__wrapped__)


class WordCounts(Step):
    """How many words each caption has."""

    name = "word_counts"
    inputs = ("captions/echo",)

    def make(self, shard):
        captions = self.read("captions/echo", shard)
        words = [len(caption.split()) for caption in captions["caption"].to_pylist()]
        return pa.table({"image_id": captions["image_id"], "words": words})


class SlowSource:
    """`slow://400/0.01` has 400 images, and gives one every 0.01 s however many are asked for."""

    def __init__(self, location):
        count, seconds = location.split("/")
        self._count, self._seconds = int(count), float(seconds)
        self._data, self._turn = encode(picture(size=(16, 16))), threading.Lock()

    def list(self):
        return (SourceImage(f"{number:06d}") for number in range(self._count))

    def read(self, key):
        with self._turn:
            time.sleep(self._seconds)
        return self._data + key.encode()
