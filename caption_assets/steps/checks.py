"""What is checked of each shard, from the stored files themselves."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.config.schema import CaptionerSettings, Config
from caption_assets.errors import describe
from caption_assets.steps.inventory import caption_tally, resized_tally, shard_state
from caption_assets.steps.progress import Stage
from caption_assets.steps.results import failed_images
from caption_assets.steps.workspace import Workspace
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, merged_file, shard_file

Finding = tuple[bool, str]  # whether it passed, and what was found


@dataclass(frozen=True)
class Check:
    stage: Stage
    name: str
    description: str
    test: Callable[[Workspace, Shard], Finding]
    captioner: str | None = None

    def run(self, workspace: Workspace, shard: Shard) -> Finding:
        if not workspace.is_live(shard):
            return True, "it has no images"
        try:
            return self.test(workspace, shard)
        except FileNotFoundError:
            return False, "it has not been made"
        except OSError as error:
            return False, describe(error)


def shard_checks(workspace: Workspace) -> list[Check]:
    limits = workspace.config.checks
    rejected = f"At most {limits.max_rejected_rate:.1%} of the images are rejected."
    flagged = f"At most {limits.max_flagged_rate:.1%} of each captioner's captions are flagged."
    scored = f"Each captioner's mean score is at least {limits.min_mean_score:g}."
    checks = [
        Check("resize", "rows_reconcile", "Each image has one row, in order.", _resized_rows),
        Check("resize", "rejected_rate", rejected, _rejected),
        *(_failed_check(c, limits.max_failed_rate) for c in workspace.config.captioners),
        Check(
            "merge", "rows_reconcile", "Each captioner has one row for each of its images.", _merged
        ),
        Check("merge", "flagged_rate", flagged, _flagged),
    ]
    if workspace.scorer:
        checks.append(Check("merge", "mean_score", scored, _mean_score))
    return checks


def _resized_rows(workspace: Workspace, shard: Shard) -> Finding:
    names = (shard_file(shard.key), workspace.resized_file(shard))
    if workspace.files.footer(names[1]) is None:
        raise FileNotFoundError
    members, resized = (workspace.files.read_table(name, ["image_id"]) for name in names)
    return members.equals(resized), f"{len(resized):,} rows for {len(members):,} images"


def _rejected(workspace: Workspace, shard: Shard) -> Finding:
    if (tally := resized_tally(workspace, shard)) is None:
        raise FileNotFoundError
    passed = tally.bad <= workspace.config.checks.max_rejected_rate * shard.live
    return passed, f"{tally.bad:,} of {shard.live:,} images are rejected"


def _failed_check(captioner: CaptionerSettings, limit: float) -> Check:
    def test(workspace: Workspace, shard: Shard) -> Finding:
        tally = caption_tally(workspace, captioner, shard, resized_tally(workspace, shard))
        total = tally.ok + tally.bad + tally.pending
        found = f"{tally.bad:,} of {total:,} images failed, and {tally.pending:,} are pending"
        if tally.bad:
            keys = list(failed_images(workspace, captioner, shard))
            found += f". Failed: {', '.join(keys[:5])}{', ...' if keys[5:] else ''}"
        return not tally.pending and tally.bad <= limit * total, found

    description = f"Each image was tried, and at most {limit:.1%} failed."
    return Check("caption", "failed_rate", description, test, captioner.name)


def _merged(workspace: Workspace, shard: Shard) -> Finding:
    state = shard_state(workspace, shard)
    if state.resized is None or workspace.files.footer(merged_file(shard.key)) is None:
        raise FileNotFoundError
    table = workspace.files.read_table(merged_file(shard.key), ["image_id", "captioner", "status"])
    groups = table.group_by(["captioner", "status"]).aggregate([("image_id", "count_distinct")])
    found = Counter({(n, s): count for n, s, count in tuples(groups)})
    expected = Counter(
        {
            (name, status): count
            for name, tally in state.captions.items()
            for status, count in (
                ("ok", tally.ok),
                ("failed", tally.bad),
                ("pending", tally.pending),
            )
        }
    )
    images, captioners = state.resized.ok, len(state.captions)
    passed = found == expected and len(table) == expected.total()
    return passed, f"{len(table):,} rows for {images:,} images and {captioners} captioners"


def _flagged(workspace: Workspace, shard: Shard) -> Finding:
    rates = _means(
        workspace, shard, "flags", lambda flags: pc.greater(pc.list_value_length(flags), 0)
    )
    return few_flagged(workspace.config, rates)


def few_flagged(config: Config, rates: dict[str, float]) -> Finding:
    name = max(rates, key=rates.__getitem__, default=None)
    if name is None:
        return True, "it has no captions"
    passed = rates[name] <= config.checks.max_flagged_rate
    return passed, f"{rates[name]:.0%} of the captions of {name} are flagged"


def _mean_score(workspace: Workspace, shard: Shard) -> Finding:
    means = _means(workspace, shard, "score", lambda scores: scores)
    name = min(means, key=means.__getitem__, default=None)
    if name is None:
        return True, "it has no scores"
    passed = means[name] >= workspace.config.checks.min_mean_score
    return passed, f"the captions of {name} score {means[name]:.3f} on average"


def _means(
    workspace: Workspace, shard: Shard, column: str, value: Callable[[pa.Array], pa.Array]
) -> dict[str, float]:
    """By captioner, over its ok captions."""
    table = workspace.files.read_table(merged_file(shard.key), ["captioner", "status", column])
    table = table.append_column("value", value(table[column]).cast(pa.float64()))
    means = (
        table.filter(pc.field("status") == "ok")
        .group_by("captioner")
        .aggregate([("value", "mean")])
    )
    return {name: mean for name, mean in tuples(means) if mean is not None}
