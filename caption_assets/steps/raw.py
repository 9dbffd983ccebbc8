"""The step `raw_shards`: the lists of images that scans have made."""

from collections.abc import Iterable

import pyarrow as pa

from caption_assets.steps.base import Query, States, Step, StepState, live_rows
from caption_assets.steps.progress import Outcome
from caption_assets.store.store import Shard, shard_file


class RawShards(Step):
    """The images of each shard. The scan job looks for changes in them."""

    name = "raw_shards"
    label = "raw"
    title = None
    keeps_removed_images = True
    query = Query("images", "key, label")

    def folders(self, shards: Iterable[Shard]) -> set[str]:
        return {"shards"}

    def rows(self, shard: Shard) -> pa.Table:
        columns = ["image_id", "key", "label", "source_text", "metadata"]
        return live_rows(self.files.read_table(shard_file(shard.key), columns), shard)

    def state(self, shard: Shard, earlier: States) -> StepState:
        return StepState(ok=shard.live, version=f"{shard.key}-{len(shard.retired)}", current=True)

    def describe(self, shard: Shard) -> Outcome:
        preview = self.files.read_table(shard_file(shard.key), ["key", "label"])[:5].to_pylist()
        return self.success(
            shard, shard.live, preview, source=shard.source, retired=len(shard.retired)
        )
