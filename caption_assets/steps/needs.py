"""Which images of a shard one run should get captions for, and with what prompts."""

from typing import NamedTuple

from caption_assets import prompts
from caption_assets.config.schema import CaptionerSettings
from caption_assets.steps.inventory import caption_tally, resized_tally, usable_rows
from caption_assets.steps.workspace import Workspace
from caption_assets.store.captions import ShardCaptions
from caption_assets.store.store import Shard, shard_file


class Need(NamedTuple):
    image_id: str
    content_hash: str
    prompt: str
    attempts: int  # that have failed
    crashed: bool  # whether the latest crashed a worker


class Needs:
    """An image that has failed gets one more try in a run, unless it has had `most_attempts`."""

    def __init__(
        self, workspace: Workspace, settings: CaptionerSettings, most_attempts: int | None
    ) -> None:
        """`settings` are the effective ones."""
        self.workspace = workspace
        self.settings = settings
        self._most_attempts = most_attempts or float("inf")
        self._at_start: dict[str, dict[str, int]] = {}  # attempts, by shard and id

    def captions(self, shard: Shard) -> ShardCaptions:
        captions = self.workspace.captions(self.settings, shard)
        assert captions is not None  # the model is pinned
        return captions

    def __call__(self, shard: Shard) -> dict[int, Need]:
        """By row."""
        workspace = self.workspace
        if caption_tally(workspace, self.settings, shard, resized_tally(workspace, shard)).done:
            return {}
        stored = self.captions(shard).read().rows
        failed = {id: row["attempts"] for id, row in stored.items() if row["status"] != "ok"}
        crashed = {id for id in failed if stored[id]["crashed"]}
        at_start = self._at_start.setdefault(shard.key, failed)
        settled = (stored.keys() - failed.keys()) | workspace.decisions.excluded(shard)
        settled |= {
            id for id, n in failed.items() if n > at_start.get(id, 0) or n >= self._most_attempts
        }
        rendered = self._prompts(shard)
        return {
            row: Need(id, content, rendered[row], failed.get(id, 0), id in crashed)
            for row, (id, content) in usable_rows(workspace, shard, self.settings).items()
            if id not in settled
        }

    def _prompts(self, shard: Shard) -> list[str]:
        template, fallback = self.settings.prompt, self.settings.fallback_prompt
        columns = sorted({name.partition(".")[0] for name in prompts.placeholders(template)})
        if not columns:
            return [template] * shard.size
        values = self.workspace.files.read_table(shard_file(shard.key), columns).to_pydict()
        if "label" in values:
            names = self.workspace.labels[shard.source]
            values["label"] = [names.get(label, label) for label in values["label"]]
        rows = list(zip(*values.values(), strict=True))
        rendered = {
            row: prompts.render(template, fallback, dict(zip(values, row, strict=True)))
            for row in set(rows)
        }
        return [rendered[row] for row in rows]
